"""The V1 checkpoint format, of `Saver(write_version=1)`: sorted tables that hold the values themselves."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry.errors import FormatError, UnsupportedError
from tensorferry.formats.checkpoint_bundle import DAMAGED
from tensorferry.formats.checkpoint_slices import Region, region_shape, slice_key, slice_regions
from tensorferry.formats.dtypes import dtype_name, numpy_dtype
from tensorferry.formats.file_kinds import FETCH_AGAIN, is_sorted_table, refuse_known_kind, unreadable
from tensorferry.formats.locate import v1_files
from tensorferry.formats.schemas import parse_entry
from tensorferry.formats.sorted_table import Table
from tensorferry.formats.tensor_proto import decode_tensor, located, stored_shape

_FORMAT_VERSION = 1


class _Listing(NamedTuple):
    """What one file says that it holds of a tensor."""

    file: Path
    table: Table
    meta: Any


class SliceTables:
    def __init__(self, index: Path) -> None:
        self.path = index
        self.names: dict[str, list[_Listing]] = {}
        for file in v1_files(index):
            if not file.is_file():
                raise FormatError(f"{file} is missing, and {index.name} needs it. Copy all of the checkpoint's files.")
            table, contents = _read_contents(file)
            for meta in contents.tensor:
                self.names.setdefault(meta.name, []).append(_Listing(file.absolute(), table, meta))
        self.names = dict(sorted(self.names.items()))

    def info(self, name: str) -> tuple[str, tuple[int, ...]]:
        listings = self.names[name]
        with located(f"{self.path}: tensor {name!r}", DAMAGED):
            found = {(dtype_name(listing.meta.type), stored_shape(listing.meta.shape)) for listing in listings}
            if len(found) > 1:
                raise FormatError("its shards disagree on its dtype or shape")
        return found.pop()

    def read(self, name: str) -> NDArray[Any]:
        dtype, shape = self.info(name)
        stored = [(listing, extents) for listing in self.names[name] for extents in listing.meta.slice]
        with located(f"{self.path}: tensor {name!r}", DAMAGED):
            regions = slice_regions([extents for _, extents in stored], shape)
            pieces = [_read_slice(*place, region) for place, region in zip(stored, regions, strict=True)]
            if len(pieces) == 1:
                return pieces[0]
            array = np.empty(shape, numpy_dtype(dtype))
        for region, piece in zip(regions, pieces, strict=True):
            array[region] = piece
        return array

    def check_shards(self) -> None:
        """Opening has read the end of every file."""


def _read_contents(file: Path) -> tuple[Table, Any]:
    if not is_sorted_table(file):
        refuse_known_kind(file)
    with _opened(file) as stream, located(f"{file} is not a whole V1 checkpoint", FETCH_AGAIN):
        table = Table(stream)
        contents = _parse(table.get(stream, b""))
        if not contents.HasField("meta"):
            raise FormatError("it has no list of tensors. If it is a checkpoint's index, its name must end in .index")
    if (needed := contents.meta.versions.min_consumer) > _FORMAT_VERSION:
        raise UnsupportedError(
            f"{file} needs version {needed} of the V1 checkpoint format, and tensorferry reads {_FORMAT_VERSION}."
        )
    return table, contents.meta


def _read_slice(listing: _Listing, extents: Any, region: Region) -> NDArray[Any]:
    with _opened(listing.file) as stream:
        tensor = _parse(listing.table.get(stream, slice_key(listing.meta.name.encode(), extents))).data.data
    shape = region_shape(region)
    # The tensor is only a list of values. Elsewhere a short list repeats its last value; here it is damage.
    lists = [value for field, value in tensor.ListFields() if field.name.endswith("_val")]
    needed = math.prod(shape) * (2 if dtype_name(listing.meta.type).startswith("complex") else 1)
    if (found := max(map(len, lists), default=0)) != needed:
        raise FormatError(f"a slice in {listing.file.name} has {found:,} of its {needed:,} values")
    tensor.dtype = listing.meta.type
    tensor.ClearField("tensor_shape")
    for size in shape:
        tensor.tensor_shape.dim.add(size=size)
    return decode_tensor(tensor)


def _parse(value: bytes | None) -> Any:
    if value is None:
        raise FormatError("an entry is missing")
    return parse_entry("SavedTensorSlices", value)


@contextmanager
def _opened(file: Path) -> Iterator[BinaryIO]:
    try:
        with file.open("rb") as stream:
            yield stream
    except OSError as error:
        raise unreadable(file, error) from error
