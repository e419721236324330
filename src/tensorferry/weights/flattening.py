"""A Linear behind a flattened image. TensorFlow flattens pixel by pixel, and torch channel by channel."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from torch import nn
from torch.nn.modules.conv import _ConvNd

from tensorferry.errors import TensorferryError
from tensorferry.weights.matching import Matching
from tensorferry.weights.slots.listing import Target
from tensorferry.weights.slots.plans import Array, Slot, Write
from tensorferry.weights.source.layers import comes_before, sort_layers


def check_flattened(flattened: Mapping[str, int | None], target: Target) -> None:
    for name, channels in flattened.items():
        size = _input_size(target.modules.get(name))
        if size is None:
            raise TensorferryError(f"flattened has the key {name!r}, which is not a Linear or a norm of the module.")
        if channels is not None and (type(channels) is not int or channels < 1 or size % channels):
            raise TensorferryError(
                f"flattened[{name!r}] is {channels!r}. Give the image's number of channels, which must divide {size}."
            )


def with_channels_first(slot: Slot, write: Write, channels: int | None) -> Write:
    if channels is None or (slot.kind == "linear" and write.parameter == "bias"):
        return write

    def compute(*arrays: Array) -> Array:
        array = write.compute(*arrays)
        return array.reshape(*array.shape[:-1], -1, channels).swapaxes(-1, -2).reshape(array.shape)

    return replace(write, compute=compute, change=f"{write.change}, inputs reordered for {channels} channels")


def flattening_cautions(
    flattened: Mapping[str, int | None], target: Target, matching: Matching
) -> Iterator[tuple[str, str]]:
    """Each submodule that seems to take a flattened image or to make one, with what to do about it."""
    slots = [s for s in target.slots if s in matching.matches and s.kind in ("linear", "convolution", "recurrent")]
    layers = sort_layers([matching.matches[slot].layer for slot in slots])
    if all(comes_before(a, b) for a, b in pairwise(layers) if a is not b):
        slots.sort(key=lambda slot: layers.index(matching.matches[slot].layer))
    modules = {slot.owner: target.modules[slot.owner] for slot in slots}
    widths = [module.out_channels for module in modules.values() if isinstance(module, _ConvNd)]
    previous: nn.Module | None = None
    previous_name, channels = "", 0
    for name, module in modules.items():
        if isinstance(module, nn.Linear) and name not in flattened:
            is_explained = any(module.in_features in _output_sizes(m) for m in modules.values() if m is not module)
            suspects = (
                [channels] if isinstance(previous, _ConvNd) else [] if is_explained else [channels, *widths[::-1]]
            )
            if found := next((width for width in suspects if _is_image(module.in_features, width)), 0):
                yield name, _advice(name, found, module.in_features, target)
        if isinstance(module, _ConvNd):
            if isinstance(previous, nn.Linear) and _is_image(previous.out_features, module.in_channels):
                yield (
                    previous_name,
                    (
                        "Its outputs seem to become an image. They are in TensorFlow's order: "
                        "reshape them with the channels last, and then permute"
                    ),
                )
            channels = module.out_channels
        previous, previous_name = module, name


def _advice(name: str, channels: int, size: int, target: Target) -> str:
    norms = [path for path, m in target.modules.items() if not isinstance(m, nn.Linear) and _input_size(m) == size]
    also = f" So does {norms[0]!r}, if it lies between the two." if norms else ""
    return (
        f"It seems to follow a flattened image of {channels} channels. If forward() flattens with the channels first, "
        f"its rows need a permutation: pass flattened={{{name!r}: {channels}}}.{also} "
        f"If it permutes them last first, as TensorFlow has them, pass flattened={{{name!r}: None}}"
    )


def _is_image(size: int, channels: int) -> bool:
    return 1 < channels < size and size % channels == 0


def _input_size(module: nn.Module | None) -> int | None:
    if isinstance(module, nn.Linear):
        return module.in_features
    if isinstance(module, nn.BatchNorm1d):
        return module.num_features
    if isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1:
        return module.normalized_shape[0]
    return None


def _output_sizes(module: nn.Module) -> list[int]:
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return [module.hidden_size, 2 * module.hidden_size]
    return [getattr(module, key) for key in ("out_features", "embed_dim") if hasattr(module, key)]
