"""The plan for one pass through files in their order. It needs to know nothing of them, so it also serves pipes."""

import os
import secrets
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TypeVar

from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.decode.inference import infer_spec
from tensorferry.records.decode.parts import Stage
from tensorferry.records.decode.rows import Batch
from tensorferry.records.engine.pipeline import Cut, Job, deliver, deliver_batches, job_of
from tensorferry.records.engine.stretches import Stretches, in_batches
from tensorferry.records.files.blocks import Block, in_whole_batches
from tensorferry.records.files.scanning import Source
from tensorferry.records.files.selection import Selection
from tensorferry.records.native import _core
from tensorferry.records.threads import choose_threads

Parsed = TypeVar("Parsed")


def intact_blocks(source: Source, selection: Selection | None = None) -> Iterator[Block]:
    """Verified blocks. Other threads read and check ahead of the caller."""
    with _closed_after(selection.blocks(source) if selection else source.blocks()) as blocks:
        yield from deliver(source, blocks, Block.intact_part, min(choose_threads(None), 2))


def parse_each(
    source: Source, parse: Callable[[bytes], Parsed], selection: Selection | None = None
) -> Generator[Parsed, None, None]:
    for block in intact_blocks(source, selection):
        for index, record in enumerate(_core.payloads(block)):
            try:
                parsed = parse(record)
            except _core.MalformedError:
                source.meet_malformed(block, index)
                source.damage.report()
            else:
                yield parsed


def batches_in_order(
    source: Source, batch_size: int, decoder: BatchDecoder | None, threads: int
) -> Generator[Batch, None, None]:
    """Without a decoder, a spec is inferred."""
    with _closed_after(source.blocks()) as scan:
        yield from _batches_of(scan, source, batch_size, decoder, source.inflate_apart(threads))


def _batches_of(
    scan: Generator[Block, None, None], source: Source, batch_size: int, decoder: BatchDecoder | None, threads: int
) -> Generator[Batch, None, None]:
    blocks: Iterator[Block] = scan
    if decoder is None:
        spec, blocks = infer_spec(source, blocks)
        decoder = BatchDecoder(source, spec, inferred=True)
    stretches = Stretches(decoder)

    def from_blocks(blocks: Iterator[Block]) -> Generator[Batch, None, None]:
        groups = in_whole_batches(decoder.without_damage(blocks), batch_size, decoder.batches_at_once(batch_size))
        # A generator would hold its last group, whose buffers are best used again while they are in the cache.
        jobs = map(partial(_job_in_batches, batch_size), groups)
        # Such a pass has no seed, so nothing is gained by keeping a function to one thread.
        keys = [secrets.randbits(64)]
        stages = [
            Stage(stage.run) for stage in decoder.decoding(keys) + decoder.after_map(keys, ()) + decoder.padding()
        ]
        with closing(deliver_batches(decoder, jobs, stages, threads)) as batches:
            yield from (part.values for part, _ in batches if part.size)

    def from_stretches() -> Generator[Batch, None, None]:
        yield from stretches.batches(threads)
        with _closed_after(stretches.rest()) as rest:
            yield from from_blocks(rest)

    # The sample for the spec is read again, which a pipe does not allow.
    if stretches.pays(batch_size) and (not decoder.inferred or all(map(os.path.isfile, source.paths))):
        del blocks
        scan.close()
        with closing(stretches), closing(from_stretches()) as pieces:
            yield from in_batches(pieces, batch_size)
    else:
        yield from from_blocks(blocks)


@contextmanager
def _closed_after(blocks: Generator[Block, None, None]) -> Iterator[Generator[Block, None, None]]:
    """An error's traceback would keep the file open, and Windows could then neither remove nor replace it."""
    try:
        yield blocks
    finally:
        with suppress(ValueError):  # A thread that waits for a pipe is still inside it.
            blocks.close()


def _job_in_batches(batch_size: int, blocks: list[Block]) -> Job:
    records = sum(map(len, blocks))
    return job_of(blocks, [Cut(min(batch_size, records - start)) for start in range(0, records, batch_size)])
