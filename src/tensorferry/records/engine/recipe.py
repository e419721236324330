"""What a data set makes of its records."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.decode.functions import Function, filtering, mapping
from tensorferry.records.decode.packing import Packing
from tensorferry.records.decode.parts import Stage
from tensorferry.records.files.blocks import Block
from tensorferry.records.files.scanning import Source


class Splitter(Protocol):
    """Cuts records that are episodes into records of one step each."""

    def without_damage(self, blocks: Iterator[Block]) -> Iterator[Block]: ...

    def count(self, episode: Block) -> int: ...

    def steps(self, episode: Block) -> Block: ...

    def kept(self, steps: Block) -> Block:
        """Call this once for an episode, with those of its steps that will be given."""


@dataclass(frozen=True)
class Recipe:
    """An item is a record, or with a splitter a step. Items are filtered, decoded, mapped and packed, in this order."""

    decoder: Callable[[Source], BatchDecoder]
    splitter: Callable[[Source, Sequence[int]], Splitter] | None = None
    """It takes the `keys` of the epoch."""
    sequence: str = ""
    """The name of the sequence whose steps the splitter gives."""
    changes_episodes: bool = False
    """Whether a function of the user's has a say in the steps."""
    row_bytes: int = 0
    """Of a row in a batch, if the batches under way count against the bytes of the shuffle."""
    largest_record: int = 0
    """The bytes of the largest that a sample has shown."""
    seed: int = 0
    filter: Function | None = None
    map: Function | None = None
    packing: Packing | None = None

    @property
    def units_in_row(self) -> int:
        return self.packing.length if self.packing else 1

    def keys(self, epoch: int) -> tuple[int, int]:
        return self.seed % 2**64, epoch

    def stages(self, decoder: BatchDecoder, epoch: int) -> list[Stage]:
        stages = self._for_records(decoder, epoch)
        if self.packing:
            return [*stages, Stage(partial(self.packing.pack, decoder.source.damage))]
        return stages + decoder.padding()

    def weighings(self, decoder: BatchDecoder) -> list[list[Stage]]:
        """Each list of stages turns a batch into a number for each item. An item that gets 0 is left out."""
        weighings = []
        if self.filter:
            verdicts = filtering(self.filter, self.keys(0), decoder.source.damage)
            weighings.append([*decoder.decoding(self.keys(0), images=False), verdicts])
        if self.packing:
            lengths = Stage(partial(self.packing.measure, decoder.source.damage))
            weighings.append([*self._for_records(decoder, 0), lengths])
        return weighings

    def _for_records(self, decoder: BatchDecoder, epoch: int) -> list[Stage]:
        stages = decoder.decoding(self.keys(epoch))
        packed = self.packing.features if self.packing else ()
        if self.map:
            stages.append(mapping(self.map, self.keys(epoch), decoder.source.damage, [*packed, *decoder.of_any_length]))
        return stages + decoder.after_map(self.keys(epoch), packed)
