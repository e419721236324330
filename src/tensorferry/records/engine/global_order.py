"""The plan for plain local files: any record is fetched by its offset, so the order can be any permutation."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import accumulate, islice, pairwise, starmap
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorferry.records.decode.batches import BatchDecoder
from tensorferry.records.decode.parts import Part
from tensorferry.records.decode.rows import pooled_array
from tensorferry.records.engine.corpus import Corpus
from tensorferry.records.engine.dealing import Turns
from tensorferry.records.engine.line import Line, Piece, batches_in, cut_of, whole_spans
from tensorferry.records.engine.pipeline import JOB_BYTES, Cut, Job
from tensorferry.records.engine.sharding import random_for
from tensorferry.records.files.blocks import Block, frame_bytes_of
from tensorferry.records.files.gathering import ROW_COST, Gathering, Shelf, gathering_type
from tensorferry.records.files.streams import FRAME_OVERHEAD, LocalFile
from tensorferry.records.native import _core

Items = NDArray[np.int64]

_PLACES_AT_ONCE = 1 << 14
_PLANNED_AT_ONCE = 4  # jobs
_JOINED_WITHIN = 32 << 10  # If a gathering's records lie further apart than this, few of its reads can be joined.
_SPARSE_BYTES = 8 << 20
_SHELVES = 4
_SAFELY = 0.8  # A reader's bytes are estimated from the mean record.


class _Chosen(NamedTuple):
    """The records of one job."""

    cuts: list[Cut]
    items: Items
    frame_bytes: int


class _Planned(NamedTuple):
    """A job, once its rows have gone to a gathering."""

    cuts: list[Cut]
    span: slice
    fused: Callable[[], list[Part] | None] | None


class _Run(NamedTuple):
    """A gathering, and the jobs on each of its shelves."""

    gathering: Gathering
    shelves: list[list[_Planned]]

    def reading_ahead(self, share: float) -> Callable[[], None] | None:
        """A lone job is left to read its own."""
        return partial(self.gathering.read, share) if share > 0 and sum(map(len, self.shelves)) > 1 else None


class _Shelving(NamedTuple):
    """The room on a shelf, and how many the first gathering fills, and each later one."""

    room: int
    first: int
    later: int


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
        runs = self._runs(choose(deal, groups, done, batch_size), self._shelving(readers=turns.step))
        following = next(filter(None, runs), None)
        while following:
            (gathering, shelves), following = following, None
            jobs = [job for shelf in shelves for job in shelf]
            # The next gathering is planned when two shelves are left, and read when one is: each time, once no job of
            # the shelf before can still be under way. Planning holds up every thread, so it goes in small steps.
            plans_from, reads_from = (
                min(sum(map(len, shelves[:-left])) + 2 * threads, len(jobs) - 1) for left in (2, 1)
            )
            for index, (cuts, span, fused) in enumerate(jobs):
                if index >= plans_from and not following:
                    steps = islice(runs, _PLANNED_AT_ONCE if index < len(jobs) - 1 else None)
                    following, reads_from = next(filter(None, steps), None), max(reads_from, index)
                share = (index + 1 - reads_from) / (len(jobs) - reads_from)
                ahead = following.reading_ahead(share) if following else None
                yield Job(cuts, partial(_fetch, gathering, span, ahead), is_screened=False, fused=fused)

    def _shelving(self, readers: int) -> _Shelving:
        """Where reads are joined, a gathering costs a scan of all the files, so it is as large as it can be.

        A resumed pass has the shelves of a whole one, since buffers of another size would stay beside those.
        """
        record_cost = self._record_bytes + ROW_COST
        if self._count * record_cost < _SAFELY * self._shuffle_bytes * readers:
            shelving = _Shelving(self._shuffle_bytes, 1, 1)
        else:  # The jobs under way would hold on to shelves that are hardly larger than they.
            count = _SHELVES if self._shuffle_bytes > _SHELVES * 2 * JOB_BYTES else 2
            shelving = _Shelving(self._shuffle_bytes // count, count, count - 1)
        if self._offsets.total_bytes * record_cost <= shelving.room * shelving.later * _JOINED_WITHIN:
            return shelving
        return _Shelving(min(self._shuffle_bytes // 2, _SPARSE_BYTES), 1, 1)

    def _items_at(self, places: Items) -> Items:
        chosen = places if self._keys is None else _core.permute(places, self._count, self._keys)
        return chosen if self._kept is None else self._kept[chosen].astype(np.int64)

    def _by_records(self, deal: Turns, groups: Iterator[range], done: int, batch_size: int) -> Iterator[_Chosen]:
        for group in groups:
            sizes = np.array(list(map(deal.rows_in, group)))
            shifts = done + deal.starts(np.array(group)) - (np.cumsum(sizes) - sizes)
            cuts = [Cut(slip.rows, tag=slip) for size in sizes.tolist() for slip in batches_in(size, batch_size)]
            items = self._items_at(np.arange(sizes.sum()) + shifts.repeat(sizes))
            yield self._chosen(cuts, items)

    def _by_tokens(self, deal: Turns, groups: Iterator[range], done: int, batch_size: int) -> Iterator[_Chosen]:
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
            yield self._chosen(cuts, items)

    def _runs(self, chosen: Iterator[_Chosen], shelving: _Shelving) -> Iterator[_Run | None]:
        """As many jobs as fit the shelves, and at least one. None is a chance to pause."""
        filled: list[list[_Chosen]] = []
        free, on_shelf, in_all = shelving.first, 0, 0
        for job in chosen:
            cost = job.frame_bytes + len(job.items) * ROW_COST
            if not filled or on_shelf + cost > shelving.room:
                if filled and (len(filled) == free or in_all + cost > free * shelving.room):
                    yield self._run(filled, shelving.room)
                    free, in_all = shelving.later, 0
                filled.append([])
                on_shelf = 0
            filled[-1].append(job)
            on_shelf, in_all = on_shelf + cost, in_all + cost
            yield None
        if filled:
            yield self._run(filled, shelving.room)

    def _run(self, filled: list[list[_Chosen]], room: int) -> _Run:
        """Empties `filled`. The arrays are pooled, since any thread may plan, and glibc keeps what each frees apart."""
        pool, parts = self._decoder.source.pool, [job.items for jobs in filled for job in jobs]
        items = np.concatenate(parts, out=pooled_array(pool, [sum(map(len, parts))], parts[0].dtype))
        rows = self._offsets.locate(items, pool)
        shelves = [Shelf(sum(len(job.items) for job in jobs), sum(job.frame_bytes for job in jobs)) for jobs in filled]
        spans = starmap(slice, pairwise([0, *accumulate(map(len, parts))]))
        planned = [[self._planned(job.cuts, next(spans), rows) for job in jobs] for jobs in filled]
        filled.clear()
        shelf_pool = self._windows if room > _SPARSE_BYTES else pool
        return _Run(gathering_type(self._offsets)(self._offsets, items, rows, shelf_pool, shelves, room), planned)

    def _chosen(self, cuts: list[Cut], items: Items) -> _Chosen:
        """The rows are found again for the whole run, since keeping those of each job would double their memory."""
        return _Chosen(cuts, items, frame_bytes_of(self._offsets.locate(items)))

    def _planned(self, cuts: list[Cut], span: slice, rows: NDArray[np.void]) -> _Planned:
        is_fusable = self._keys is None and self._decoder.is_dense_floats and not self._offsets.in_containers
        return _Planned(cuts, span, self._fused(cuts, rows[span]) if is_fusable else None)

    def _fused(self, cuts: list[Cut], rows: NDArray[np.void]) -> Callable[[], list[Part] | None] | None:
        first, last = rows[0], rows[-1]
        if first["file"] != last["file"] or last["number"] - first["number"] != len(rows) - 1:
            return None
        stop = int(last["offset"] + last["size"]) + FRAME_OVERHEAD
        return partial(self._parse_stretch, int(first["file"]), int(first["offset"]), stop, cuts)

    def _parse_stretch(self, file: int, start: int, stop: int, cuts: Sequence[Cut]) -> list[Part] | None:
        edges = [0, *accumulate(cut.records for cut in cuts)]
        with closing(LocalFile(self._corpus.paths[file], None)) as opened:
            *found, flats = self._decoder.parse_stretch(opened.descriptor, start, stop, edges[-1])
        return self._decoder.cut(flats, edges[-1], edges) if found == [start, stop, edges[-1]] else None


def _fetch(gathering: Gathering, span: slice, read_ahead: Callable[[], None] | None) -> list[Block]:
    block = gathering.block(span.start, span.stop)
    if read_ahead:
        read_ahead()
    return [block]
