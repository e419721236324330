"""Images with the dtype and channels that their feature declares, or as an `Image` of the user's makes them."""

import math
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import TensorferryError
from tensorferry.records.decode.decoders import Image
from tensorferry.records.decode.image_decoding import CHANNELS, FORMATS, MODES, decode_frames, decode_pixels
from tensorferry.records.decode.rows import pooled_array
from tensorferry.records.native import _core
from tensorferry.records.tfds.features import Leaf
from tensorferry.runtime.common.image_pixels import opened_image

_FEWEST_POOLED_BYTES = 256 << 10
_SMALLEST_BUFFER, _LARGEST_BUFFER = 64 << 10, 4 << 20


def decoded_by(leaf: Leaf, image: Image) -> Leaf:
    """The feature as `image` gives it, which by default keeps its channels and depth."""
    if leaf.dtype == np.float32 or len(leaf.shape) != 3 or image.mode not in (None, *CHANNELS):
        raise TensorferryError(
            f"decode_images cannot read {leaf.name!r}, an {leaf.describe()}, with {image}. It takes still images of "
            f"whole numbers, and the modes {', '.join(CHANNELS)}. Give True for this feature."
        )
    if not image.mode and leaf.dtype == np.uint8:
        image = replace(image, mode=MODES.get(leaf.shape[2] or 0))
    shape = (*(image.size or leaf.shape[:2]), CHANNELS[image.mode] if image.mode else leaf.shape[2])
    return replace(leaf, decoder=image, shape=shape, dtype=np.dtype(np.uint8) if image.mode else leaf.dtype)


def decode_image(
    data: bytes, leaf: Leaf, rng: np.random.Generator | None = None, out: NDArray[Any] | None = None
) -> NDArray[Any]:
    """The result may be read-only, and may be `out`. Raises ValueError."""
    if leaf.decoder:
        pixels = leaf.decoder(data, rng)
        if pixels.dtype != leaf.dtype:
            raise ValueError(f"it has {pixels.dtype} pixels, where features.json gives {leaf.dtype}")
        return pixels
    if leaf.dtype == np.float32:  # Each pixel's four bytes are those of one float.
        if not data.startswith(b"\x89PNG"):
            raise ValueError("its feature is float32, and it is not a PNG image, which TFDS stores floats in")
        return np.ascontiguousarray(decode_pixels(data, 4, np.dtype(np.uint8))).view("<f4")
    if len(leaf.shape) == 4:
        return decode_frames(data)
    return decode_pixels(data, leaf.shape[-1] or 0, leaf.dtype, any_png=True, out=out)


class StoredImage:
    """An image of an episode, until its steps are in batches. `bytes(image)` is its file."""

    __slots__ = ("_kept", "_lock", "data", "leaf", "uses")

    def __init__(self, data: bytes, leaf: Leaf) -> None:
        self.data: bytes | memoryview = data
        self.leaf = leaf
        self.uses = 0
        self._kept: NDArray[Any] | None = None
        self._lock = threading.Lock()

    def __bytes__(self) -> bytes:
        return bytes(self.data)

    def __repr__(self) -> str:
        return f"<{self.leaf.name}, {len(self.data):,} bytes that are not decoded yet>"

    def __deepcopy__(self, _: object) -> "StoredImage":
        return self

    def use(self, rng: np.random.Generator | None, pool: _core.Pool, out: NDArray[Any] | None) -> NDArray[Any]:
        """The pixels, which are kept from the first of `uses` to the last. They may have been decoded into `out`.

        They are kept in the pool, as malloc would hold on to the most that each thread has ever had.
        """
        with self._lock:
            pixels, self.uses = self._kept, self.uses - 1
            if pixels is None:
                pixels = decode_image(bytes(self), self.leaf, rng, out)
            if self.uses <= 0:
                self._kept = None
            elif self._kept is None:
                kept = pooled_array(pool, pixels.shape, pixels.dtype)
                _core.copy_arrays([kept], [np.ascontiguousarray(pixels)])
                self._kept = kept
            return pixels

    def use_if_kept(self, like: Leaf) -> NDArray[Any] | None:
        """As `use`, if the pixels are there already and have this feature's shape and dtype."""
        with self._lock:
            pixels = self._kept
            if pixels is None or pixels.shape != like.shape or pixels.dtype != like.dtype:
                return None
            self.uses -= 1
            self._kept = pixels if self.uses > 0 else None
            return pixels

    def decoded_bytes(self) -> int:
        """From the file's header, if the feature leaves a size open."""
        height, width, channels = self.leaf.shape[-3:]
        if not (height and width):
            with suppress(ValueError), opened_image(bytes(self), FORMATS) as image:
                width, height = image.size
        return math.prod([height or 0, width or 0, channels or 3]) * self.leaf.dtype.itemsize


def move_to_pool(images: Collection[StoredImage], pool: _core.Pool) -> None:
    """Their files wait long, and malloc would hold on to the most that each thread has ever had.

    The pool rounds up to a power of two, so they go into several buffers that are each such a power, and full.
    """
    left, free = sum(len(image.data) for image in images), memoryview(b"")
    for image in images if left >= _FEWEST_POOLED_BYTES else ():
        if (size := len(image.data)) > len(free):
            fillable = min(1 << left.bit_length() - 1, _LARGEST_BUFFER)
            free = pool.take(max(size, fillable, _SMALLEST_BUFFER)).data
        own, free, left = free[:size], free[size:], left - size
        own[:], image.data = image.data, own
