"""JPEG, PNG, GIF and BMP files as pixels, the very ones that TensorFlow decodes."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def decode_image(
    contents: np.ndarray,
    dtype: torch.dtype,
    device: torch.device,
    channels: int = 0,
    frames: str = "only",
    ratio: int = 1,
    fast_dct: bool = True,
    smooth_chroma: bool = True,
    window: Sequence[int] | None = None,
) -> Tensor:
    """Height, width and channels; 0 channels means those of the file. Floats lie in [0, 1].

    `frames` says what a GIF gives: its "only" frame, its "first", or "all" on a new first axis. With "always", other
    formats have that axis too. `window` is the top, left, height and width to crop a JPEG to.
    """
    image = _open_image(contents) if window is None else _open_image(contents, ["JPEG"])
    try:
        if image.format == "GIF":
            pixels = _gif_pixels(image, channels, frames)
        elif image.format == "PNG":
            pixels = _png_pixels(image, channels, wide=dtype != torch.uint8)
        elif image.format == "BMP":
            pixels = _bmp_pixels(image, channels)
        else:
            pixels = _jpeg_pixels(image, channels, ratio, fast_dct, smooth_chroma, window)
    except (OSError, SyntaxError, EOFError) as error:
        raise ValueError(f"the {image.format} image is damaged: {error}") from error
    result = torch.tensor(pixels[None] if frames == "always" and pixels.ndim == 3 else pixels)
    if dtype.is_floating_point:
        result = result.to(dtype) * (1 / np.iinfo(pixels.dtype).max)
    elif dtype != result.dtype:
        result = (result.int() << 8).to(dtype)
    return result.to(device)


def decode_image_bytes(encoded: Tensor, pixel_format: str = "RGB") -> Tensor:
    """Pillow's own pixels, as "RGB", "BGR" or "Grayscale". Bytes that are no image give an empty one."""
    from PIL import Image

    formats = ["BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM"]
    is_grey = pixel_format == "Grayscale"
    try:
        image = Image.open(io.BytesIO(encoded.cpu().numpy().tobytes()), formats=formats)
        pixels = torch.from_numpy(np.atleast_3d(np.array(image.convert("L" if is_grey else "RGB"))))
    except Image.DecompressionBombError as error:
        raise ValueError(f"the image is too large to decode: {error}") from error
    except (OSError, SyntaxError, EOFError):
        return encoded.new_empty(0, 0, 1 if is_grey else 3)
    return (pixels.flip(2) if pixel_format == "BGR" else pixels).to(encoded.device)


def jpeg_shape(contents: np.ndarray, dtype: torch.dtype, device: torch.device) -> Tensor:
    image = _open_image(contents, ["JPEG"])
    return torch.tensor([image.height, image.width, image.layers], dtype=dtype, device=device)


def _open_image(contents: np.ndarray, formats: Sequence[str] = ("JPEG", "PNG", "GIF", "BMP")) -> Any:
    from PIL import Image

    if contents.ndim:
        raise ValueError(f"an encoded image must be one string, but has shape {contents.shape}")
    try:
        return Image.open(io.BytesIO(contents.item()), formats=list(formats))
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"the string is no image that can be decoded as {' or '.join(formats)}: {error}") from error


def _jpeg_pixels(
    image: Any, channels: int, ratio: int, fast_dct: bool, smooth_chroma: bool, window: Sequence[int] | None
) -> np.ndarray:
    """TensorFlow's default is the fast DCT with smooth chroma. Pillow has only one or the other, so we smooth."""
    channels = channels or min(image.layers, 3)
    steps = [(image.layer[0][2] // tall, image.layer[0][1] // wide) for _, wide, tall, _ in image.layer]
    # When it scales down, libjpeg enlarges chroma within the DCT as far as it can.
    shrink = [min(ratio, *step) if min(step) in (2, 4) and max(step) % 2 == 0 else 1 for step in steps]
    steps = [(tall // factor, wide // factor) for (tall, wide), factor in zip(steps, shrink, strict=True)]
    smooths = fast_dct and smooth_chroma and channels == 3 and ratio < 8 and set(steps) != {(1, 1)}
    is_unusual = (image.mode == "CMYK" and (smooths or channels == 1)) or min(map(min, steps)) == 0
    if channels not in (1, 3) or min(image.size) < ratio or is_unusual:
        raise ValueError(f"this {image.mode} JPEG cannot be decoded to {channels} channels at a ratio of {ratio}")
    size = (image.width // ratio, image.height // ratio)
    image.draft("L" if channels == 1 else "YCbCr" if smooths else None, size)
    image.decoderconfig = (ratio, int(fast_dct))
    pixels = np.atleast_3d(np.asarray(image)).astype(np.int32)
    top, left, height, width = window or (0, 0, *pixels.shape[:2])
    if not (0 <= top < top + height <= pixels.shape[0] and 0 <= left < left + width <= pixels.shape[1]):
        raise ValueError(f"crop window {window} does not lie within an image of shape {pixels.shape}")
    # libjpeg smooths only the columns that it decodes, from the start of the window's first block.
    margin = left % (8 * image.layer[0][1] // ratio)
    pixels = pixels[:, left - margin : left + width]
    if image.mode == "CMYK":
        inks = 255 - pixels if "adobe" in image.info else pixels
        pixels = inks[..., :3] * inks[..., 3:] // 255
    elif smooths:
        luma = pixels[..., 0]
        blue, red = (_smoothed_chroma(pixels[..., band], *steps[band]) - 128 for band in (1, 2))
        shifts = (91881 * red, -22554 * blue - 46802 * red, 116130 * blue)  # JFIF's factors, times 65536
        pixels = np.stack([luma + (shift + 32768 >> 16) for shift in shifts], -1).clip(0, 255)
    return np.broadcast_to(pixels[top : top + height, margin:], (height, width, channels)).astype(np.uint8)


def _smoothed_chroma(repeated: np.ndarray, tall: int, wide: int) -> np.ndarray:
    """libjpeg's triangle filter, in its own rounding, for a band whose samples were only repeated."""
    band = repeated[::tall, ::wide]
    if (tall, wide) not in ((1, 2), (2, 1), (2, 2)) or (wide == 2 and band.shape[1] <= 2):
        return repeated
    for axis in [0] * (tall == 2) + [1] * (wide == 2):
        positions = np.arange(repeated.shape[axis])
        neighbours = (positions // 2 + positions % 2 * 2 - 1).clip(0, band.shape[axis] - 1)
        band = 3 * band.take(positions // 2, axis) + band.take(neighbours, axis)
    odd = np.indices(band.shape, sparse=True)[wide - 1] % 2
    return np.asarray((band + 8 - odd) >> 4 if tall == wide else (band + 1 + odd) >> 2)


def _png_pixels(image: Any, channels: int, wide: bool) -> np.ndarray:
    """With `wide`, as uint16."""
    stored = str(image.tile[0][3])
    is_colour = stored.startswith(("RGB", "P"))
    if not channels:
        channels = 3 + ("transparency" in image.info) if image.mode == "P" else len(stored.partition(";")[0])
    needs_all_bits = wide or (is_colour and channels < 3) or ("transparency" in image.info and channels in (2, 4))
    if "16" in stored and needs_all_bits and (image.mode != "I;16" or channels == 4):
        raise ValueError("Pillow keeps only 8 bits of this 16-bit PNG, and the model takes more")
    if image.mode == "I;16":
        grey = np.asarray(image)
        pixels = np.stack([grey] * 3 + [np.full_like(grey, 65535)], -1)
        pixels = pixels if wide else (pixels >> 8).astype(np.uint8)
    else:
        pixels = np.array(image.convert("RGBA"))
        if stored[-1] in "124" and "transparency" not in image.info:
            pixels[..., 3] = 2 ** int(stored[-1]) - 1  # TensorFlow's opaque is the largest number of the file's depth
        if is_colour and channels < 3:
            pixels[..., 0] = _png_grey(pixels[..., :3], 0.45455 if "srgb" in image.info else image.info.get("gamma", 1))
        pixels = pixels.astype(np.uint16) * 257 if wide else pixels
    return pixels[..., [0, 3]] if channels == 2 else pixels[..., :channels]


def _png_grey(colours: np.ndarray, gamma: float) -> np.ndarray:
    """libpng mixes in linear light if the file states a gamma."""
    weights = np.array([9797, 19234, 3737])  # BT.601's, times 32768
    if abs(gamma - 1) <= 0.05:
        return np.asarray(colours @ weights >> 15)
    to_linear, from_linear = (np.floor(255 * np.linspace(0, 1, 256) ** p + 0.5).astype(int) for p in (1 / gamma, gamma))
    mixed = from_linear[(to_linear[colours] @ weights + 16384) >> 15]
    return np.where((colours == colours[..., :1]).all(-1), colours[..., 0], mixed)


def _gif_pixels(image: Any, channels: int, frames: str) -> np.ndarray:
    if channels not in (0, 3) or (frames == "only" and image.n_frames > 1):
        raise ValueError(f"the model cannot take a GIF of {image.n_frames} frames and 3 channels")
    pictures = []
    for number in range(1 if frames == "first" else image.n_frames):
        if number and image.disposal_method > 1:
            raise ValueError("this GIF clears its frames, which TensorFlow and Pillow draw differently")
        image.seek(number)
        pixels = np.asarray(image.convert("RGBA"))
        pictures.append(pixels[..., :3] * (pixels[..., 3:] > 0))
    return pictures[0] if frames in ("only", "first") else np.stack(pictures)


def _bmp_pixels(image: Any, channels: int) -> np.ndarray:
    """TensorFlow takes the stored bytes as they are: it reads no palette, and a fourth byte is alpha."""
    tile = image.tile[0]
    stored = {"L": 1, "P": 1, "BGR": 3, "BGRX": 4, "BGRA": 4}.get(tile[3][0]) if tile[0] == "raw" else None
    channels = channels or stored or 0
    if stored is None or (channels == 1 and stored != 1):
        raise ValueError(f"this BMP cannot be decoded to {channels} channels")
    _, stride, direction = tile[3]
    rows = np.frombuffer(image.fp.getvalue(), np.uint8, stride * image.height, tile[2]).reshape(-1, stride)
    pixels = rows[::direction, : image.width * stored].reshape(image.height, image.width, stored)
    alpha = pixels[..., 3:] if stored == 4 else np.full_like(pixels[..., :1], 255)
    return np.concatenate([pixels[..., [0, 0, 0] if stored == 1 else [2, 1, 0]], alpha], -1)[..., :channels]
