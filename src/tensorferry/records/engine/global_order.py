"""The plan for plain local files: any record is fetched by its offset, so the order can be any permutation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.decode.parts import Part
from tensorferry.records.engine.corpus import Corpus
from tensorferry.records.engine.dealing import Turns
from tensorferry.records.engine.line import Line, Piece, batches_in, cut_of, whole_spans
from tensorferry.records.engine.pipeline import JOB_BYTES, Cut, Job
from tensorferry.records.engine.sharding import random_for
from tensorferry.records.files.blocks import Block, joined_rows
from tensorferry.records.files.gathering import ROW_COST, Gathering, gathering_of
from tensorferry.records.files.streams import FRAME_OVERHEAD, LocalFile
from tensorferry.records.native import _core

Items = NDArray[np.int64]

_PLACES_AT_ONCE = 1 << 14
_PLANNED_AT_ONCE = 4  # jobs
_JOINED_WITHIN = 32 << 10  # If a gathering's records lie further apart than this, few of its reads can be joined.
_SPARSE_BYTES = 8 << 20
_SAFELY = 0.8  # A reader's bytes are estimated from the mean record.


class _Located(NamedTuple):
    """The records of one job."""

    cuts: list[Cut]
    items: Items
    rows: NDArray[np.void]


class _Planned(NamedTuple):
    """A job, once its rows have gone to a gathering."""

    cuts: list[Cut]
    records: int
    fused: Callable[[], list[Part] | None] | None


class GlobalOrder:
    def __init__(
        self, corpus: Corpus, decoder: BatchDecoder, epoch: int, shuffle_bytes: int, windows: _core.Pool
    ) -> None:
        self._corpus, self._decoder, self._offsets = corpus, decoder, corpus.offsets
        for file in range(len(corpus.paths)):
            corpus.require_unchanged(file)
        self._kept = corpus.census.kept
        self._count = len(self._offsets if self._kept is None else self._kept)
        random = random_for(corpus.recipe.seed, epoch)
        self._keys = random.randint(2**64, size=8, dtype=np.uint64) if shuffle_bytes else None
        self._record_bytes = self._offsets.total_bytes // max(len(self._offsets), 1) + 1
        self._shuffle_bytes, self._windows = shuffle_bytes, windows

    def jobs(self, deal: Turns, turns: range, done: int, batch_size: int, threads: int) -> Iterator[Job]:
        """For these turns of a deal, which begins after `done` rows."""
        turn_bytes = deal.size * self._count * self._record_bytes // max(self._corpus.rows, 1)
        at_once = max(min(self._decoder.batches_at_once(deal.size), JOB_BYTES // max(turn_bytes, 1)), 1)
        groups = filter(deal.total, (turns[start : start + at_once] for start in range(0, len(turns), at_once)))
        choose = self._by_tokens if self._corpus.recipe.packing else self._by_records
        gatherings = self._gatherings(choose(deal, groups, done, batch_size), self._room(len(turns) * turn_bytes))
        following = next(filter(None, gatherings), None)
        while following:
            (gathering, jobs), following = following, None
            # The next gathering is prepared once none of the one before can still be under way. Planning holds up
            # every thread, so it goes in small steps. The remaining jobs then read a share each.
            waits, start = min(2 * threads, len(jobs) - 1), 0
            for index, (cuts, count, fused) in enumerate(jobs):
                if index >= waits and not following:
                    steps = islice(gatherings, _PLANNED_AT_ONCE if index < len(jobs) - 1 else None)
                    following, waits = next(filter(None, steps), None), index
                share = (index + 1 - waits) / (len(jobs) - waits)
                ahead = partial(following[0].read, share) if following and len(following[1]) > 1 else None
                yield Job(cuts, partial(_fetch, gathering, start, start + count, ahead), is_screened=False, fused=fused)
                start += count

    def _room(self, own_bytes: int) -> int:
        """For one gathering. Two are held at once, unless one has all that is left to read."""
        cost = (self._record_bytes + ROW_COST) / self._record_bytes
        room = self._shuffle_bytes if own_bytes * cost < _SAFELY * self._shuffle_bytes else self._shuffle_bytes // 2
        is_dense = self._offsets.total_bytes * (self._record_bytes + ROW_COST) <= room * _JOINED_WITHIN
        return room if is_dense else min(room, _SPARSE_BYTES)

    def _items_at(self, places: Items) -> Items:
        chosen = places if self._keys is None else _core.permute(places, self._count, self._keys)
        return chosen if self._kept is None else self._kept[chosen].astype(np.int64)

    def _by_records(self, deal: Turns, groups: Iterator[range], done: int, batch_size: int) -> Iterator[_Located]:
        for group in groups:
            sizes = np.array(list(map(deal.rows_in, group)))
            shifts = done + deal.starts(np.array(group)) - (np.cumsum(sizes) - sizes)
            cuts = [Cut(slip.rows, tag=slip) for size in sizes.tolist() for slip in batches_in(size, batch_size)]
            items = self._items_at(np.arange(sizes.sum()) + shifts.repeat(sizes))
            yield _Located(cuts, items, self._offsets.locate(items))

    def _by_tokens(self, deal: Turns, groups: Iterator[range], done: int, batch_size: int) -> Iterator[_Located]:
        """Each reader adds up the lengths of all records, to find those that its own rows fall in."""
        starts = range(0, self._count, _PLACES_AT_ONCE)
        runs = (self._items_at(np.arange(start, min(start + _PLACES_AT_ONCE, self._count))) for start in starts)
        line = Line(Piece(items, whole_spans(self._corpus.census.weights_of(items))) for items in runs)
        length, row = self._corpus.recipe.units_in_row, 0
        for group in groups:
            cuts, taken = [], []
            for turn, start in zip(group, (done + deal.starts(np.array(group))).tolist(), strict=True):
                line.skip((start - row) * length)
                row = start + deal.rows_in(turn)
                for slip in batches_in(deal.rows_in(turn), batch_size):
                    pieces = list(line.take(slip.rows * length))
                    cuts.append(cut_of(pieces, slip))
                    taken += [piece.records for piece in pieces]
            items = np.concatenate(taken)
            yield _Located(cuts, items, self._offsets.locate(items))

    def _gatherings(self, located: Iterator[_Located], room: int) -> Iterator[tuple[Gathering, list[_Planned]] | None]:
        """Runs of jobs that fit the room, and at least one. None is a chance to pause."""
        run: list[_Located] = []
        size = 0
        for job in located:
            cost = int(job.rows["size"].sum()) + len(job.rows) * (FRAME_OVERHEAD + ROW_COST)
            if run and size + cost > room:
                yield self._gathering(run, room)
                size = 0
            run.append(job)
            size += cost
            yield None
        if run:
            yield self._gathering(run, room)

    def _gathering(self, run: list[_Located], room: int) -> tuple[Gathering, list[_Planned]]:
        """Empties `run`, whose rows are then held only once."""
        items, rows = np.concatenate([job.items for job in run]), joined_rows([job.rows for job in run])
        jobs = [_Planned(job.cuts, len(job.items), self._fused(job)) for job in run]
        run.clear()
        pool = self._windows if room > _SPARSE_BYTES else self._decoder.source.pool
        return gathering_of(self._offsets, items, rows, pool, room), jobs

    def _fused(self, job: _Located) -> Callable[[], list[Part] | None] | None:
        first, last = job.rows[0], job.rows[-1]
        is_stretch = first["file"] == last["file"] and last["number"] - first["number"] == len(job.rows) - 1
        if self._keys is not None or not is_stretch or not self._decoder.is_dense_floats or self._offsets.in_containers:
            return None
        stop = int(last["offset"] + last["size"]) + FRAME_OVERHEAD
        return partial(self._parse_stretch, int(first["file"]), int(first["offset"]), stop, job.cuts)

    def _parse_stretch(self, file: int, start: int, stop: int, cuts: Sequence[Cut]) -> list[Part] | None:
        edges = [0, *accumulate(cut.records for cut in cuts)]
        with closing(LocalFile(self._corpus.paths[file], None)) as opened:
            *found, flats = self._decoder.parse_stretch(opened.descriptor, start, stop, edges[-1])
        return self._decoder.cut(flats, edges[-1], edges) if found == [start, stop, edges[-1]] else None


def _fetch(gathering: Gathering, start: int, stop: int, read_ahead: Callable[[], None] | None) -> list[Block]:
    block = gathering.block(start, stop)
    if read_ahead:
        read_ahead()
    return [block]
