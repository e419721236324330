"""One feature of a spec: what the core is asked for, and how its flat arrays become batches."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry.records.decode.decoders import Image, RawBytes, SerializedTensor
from tensorferry.records.decode.encoding import encode_feature
from tensorferry.records.decode.parts import Failure, Part, Purpose, takes_rng, undecodable
from tensorferry.records.decode.ragged import Ragged
from tensorferry.records.decode.rows import Owners, UnlikeError, changed, pooled_array, slice_rows, stacked
from tensorferry.records.decode.spec import FeatureList, FixedLen, VarLen, default_values
from tensorferry.records.files.scanning import Source

_NO_DRAWS = np.empty(0)


class Flat(NamedTuple):
    """A feature of many records. A cell is a record's values, or one step's in a feature list."""

    values: NDArray[Any]
    cell_offsets: Any = None
    """Where each cell begins in `values`. None for FixedLen."""
    row_offsets: Any = None
    """Where each record begins among the cells. None unless it is a feature list."""


class Column:
    def __init__(self, key: str, feature: FixedLen | VarLen | FeatureList) -> None:
        self.key = key
        self.is_list = isinstance(feature, FeatureList)
        self.name = (feature.name or key) if isinstance(feature, FeatureList) else key
        self.cell = feature.step if isinstance(feature, FeatureList) else feature
        self.count = math.prod(self.cell.shape) if isinstance(self.cell, FixedLen) else None
        self.shape = self.cell.shape if isinstance(self.cell, FixedLen) else ()
        width = self.cell.pad_to if isinstance(self.cell, VarLen) else self.count
        self.row_bytes = (width or 1) * (4 if self.cell.dtype == "float32" else 8)
        self.label = f"feature {'list ' if self.is_list else ''}{self.name!r}"
        self.pads = isinstance(self.cell, VarLen) and self.cell.pads
        decode = self.cell.decode
        self.is_random = decode.draws > 0 if isinstance(decode, Image) else bool(decode and takes_rng(decode))
        self.decodes_on_any_thread = self.is_random or isinstance(decode, Image | RawBytes | SerializedTensor)

    def layout(self) -> tuple[bytes, str, int | None, bool, bytes]:
        fallback = b""
        if isinstance(self.cell, FixedLen) and self.cell.default is not None:
            fallback = encode_feature(self.name, default_values(self.cell))
        return self.name.encode("utf-8", "surrogateescape"), self.cell.dtype, self.count, self.is_list, fallback

    def batches(self, flat: Flat, records: int, edges: Sequence[int]) -> list[Any]:
        """The values as they are stored, cut at these records."""
        whole: Any
        if self.count is None:
            whole = Ragged(flat.values, flat.cell_offsets)
        else:
            whole = flat.values.reshape(flat.row_offsets[-1] if self.is_list else records, *self.shape)
        if self.is_list:
            whole = Ragged(whole, flat.row_offsets)
        if isinstance(whole, Ragged):
            return [slice_rows(whole, start, stop) for start, stop in pairwise(edges)]
        return [whole[start:stop] for start, stop in pairwise(edges)]

    def decode(self, source: Source, keys: Sequence[int], part: Part) -> None:
        """Turn each bytes value into what the spec's `decode` makes of it."""
        decode, failures = self.cell.decode, dict[int, Failure]()
        assert decode
        known = decode.shape_and_dtype if isinstance(decode, Image) and self.cell.stack else None

        def decode_all(values: NDArray[Any], owners: Owners) -> NDArray[Any]:
            records = owners.tolist()
            # All at once, since each image would drive this code out of the processor's cache.
            rngs = [part.rng(keys, Purpose.DECODE, record) if self.is_random else None for record in records]
            if known and isinstance(decode, Image):
                results = pooled_array(source.pool, (len(values), *known[0]), known[1])
                draws = [rng.random(decode.draws) if rng else _NO_DRAWS for rng in rngs]
            else:
                results = np.empty(len(values), object)
            for index, (data, record, rng) in enumerate(zip(values, records, rngs, strict=True)):
                try:
                    if known and isinstance(decode, Image):
                        decode.decode_into(data, results[index], draws[index])
                    else:
                        results[index] = decode(data, rng=rng) if rng else decode(data)
                except MemoryError:
                    raise
                except Exception as error:
                    failures.setdefault(record, undecodable(f"a value in {self.label}", error))
                    if not source.damage.skips:
                        break
            return results

        part.values[self.key] = self._with_values(part, decode_all)
        part.drop(failures, source.damage)
        if self.cell.stack and not known:
            self._stack(source, part)

    def pad(self, source: Source, part: Part) -> None:
        """A user's function may have taken the feature away, or made it an array already."""
        assert isinstance(self.cell, VarLen)
        value = part.values.get(self.key)
        cells = value.values if self.is_list and isinstance(value, Ragged) else value
        if not isinstance(cells, Ragged):
            return
        if self.cell.pad_to is not None and (too_long := np.flatnonzero(cells.lengths > self.cell.pad_to)).size:
            cell = int(too_long[0])
            record = int(value.offsets.searchsorted(cell, side="right")) - 1 if self.is_list else cell
            problem = f"has {cells.lengths[cell]} values in {self.label}, more than pad_to={self.cell.pad_to}"
            advice = "Raise pad_to, or leave it out to pad to the longest row."
            part.drop({record: Failure(problem, advice)}, source.damage)
            self.pad(source, part)
            return
        padded = cells.padded(self.cell.pad_value, self.cell.pad_to)
        part.values[self.key] = Ragged(padded, value.offsets) if self.is_list else padded

    def _stack(self, source: Source, part: Part) -> None:
        def stack(values: NDArray[Any], owners: Owners) -> NDArray[Any]:
            try:
                return stacked(values.tolist())
            except UnlikeError as unlike:
                unlike.index = int(owners[unlike.index])
                raise

        try:
            part.values[self.key] = self._with_values(part, stack)
        except UnlikeError as unlike:
            problem = f"has a value in {self.label} that decodes to {unlike}"
            advice = "Pass stack=False in its spec to keep them apart, or a decode function that makes them alike."
            part.drop({unlike.index: Failure(problem, advice)}, source.damage)
            self._stack(source, part)

    def _with_values(self, part: Part, change: Callable[[NDArray[Any], Owners], NDArray[Any]]) -> Any:
        return changed(part.values[self.key], np.arange(part.size), change)
