"""Each record once an epoch, in a new order, whatever the files, ranks, workers and point of failure."""

import copy
import json
import os
import pickle
import random
import weakref
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from records.jobs import ID, batch_ids, flat, ids, on_ranks, tokens_of, write_numbered
from torch.utils.data import ChainDataset, DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from tensorferry import TensorferryError
from tensorferry.records import FixedLen, RecordDataset, RecordError, RecordWriter, TruncatedError, VarLen
from tensorferry.records.engine import global_order
from tensorferry.records.engine.dealing import Deal
from tensorferry.records.files import gathering
from tensorferry.records.native import _core

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")

LOADERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]
EVERY = list(range(300))


@pytest.fixture
def files(tmp_path):
    return write_numbered(tmp_path, [130, 0, 161, 9])


def shuffled(files, size=10, **options):
    return RecordDataset(files, size, ID, **{"shuffle": True} | options)


def orders(files, count, **options):
    dataset = shuffled(files, **options)
    return [ids(dataset) for _ in range(count)]


def stateful(dataset, **options):
    return StatefulDataLoader(dataset, batch_size=None, **options)


@pytest.mark.parametrize("count", [1, 2, 17, 255, 256, 257, 10_000])
def test_the_permutation_is_one(count):
    assert sorted(_core.permute(np.arange(count), count, np.arange(8, dtype=np.uint64))) == list(range(count))


def test_the_permutation_is_even_and_reaches_beyond_32_bits():
    keys = np.random.default_rng(0).integers(2**64, size=(20_000, 8), dtype=np.uint64)
    pairs = np.array([_core.permute(np.arange(2), 5, row) for row in keys])
    counts = np.bincount(5 * pairs[:, 0] + pairs[:, 1])
    assert 850 < counts[counts > 0].min() <= counts.max() < 1150
    far = _core.permute(np.arange(1000), 10**11, keys[0])
    assert len(set(far)) == 1000 and 0.45 < far.mean() / 10**11 < 0.55 and far.max() < 10**11


def test_a_deal_gives_all_rows_in_equal_steps_wherever_that_can_be():
    for rows, ranks, size in np.ndindex(40, 5, 5):
        deal = Deal(rows, ranks + 1, size + 1, drops=False, may_lend=True)
        sizes = list(map(deal.rows_in, range(deal.turns)))
        assert sum(sizes) == rows and all(0 < count <= size + 1 for count in sizes)
        assert deal.starts(np.arange(deal.turns + 1)).tolist() == np.cumsum([0, *sizes]).tolist()
        steps = -(-rows // ((ranks + 1) * (size + 1)))
        assert (deal.turns % (ranks + 1) == 0) == (steps * (ranks + 1) <= rows)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_any_job_that_fails_anywhere_finds_each_record_once(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(gathering, "_PORTION_BYTES", 500)
    counts = [draw.choice([0, 1, 13, 40, 77]) for _ in range(draw.randint(1, 12))] + [30]
    suffix, shuffle = draw.choice(["", "", ".gz"]), draw.choice([False, True, True, "window"])
    files, size = write_numbered(tmp_path, counts, suffix), draw.randint(2, 9)
    options = {"shuffle": shuffle, "seed": seed, "shuffle_bytes": draw.choice([3000, 30_000, 10**8])}
    options["threads"] = draw.choice([0, 1, 3])
    wanted = list(range(sum(counts)))
    if draw.random() < 0.3:
        options["filter"], wanted = (lambda record: record["id"] % 3), [n for n in wanted if n % 3]
    key = "id"
    if draw.random() < 0.3:
        options["pack"], key, wanted = {"tokens": draw.randint(3, 12)}, "tokens", flat(map(tokens_of, wanted))

    def run(ranks, workers, state, steps):
        """Returns what all ranks trained on, and rank 0's state."""
        shares, states = [], []
        for rank in range(ranks):
            dataset = RecordDataset(
                files, size, ID | {"tokens": VarLen("int64")}, rank=rank, world_size=ranks, **options
            )
            loader = stateful(dataset, num_workers=workers) if workers else dataset
            if state:
                (loader if workers == state[0] else dataset).load_state_dict(state[1])
            shares.append([batch[key].flatten().tolist() for batch in islice(loader, steps)])
            states.append(
                json.loads(json.dumps(loader.state_dict(), default=repr)) if not workers else loader.state_dict()
            )
        assert max(map(len, shares)) - min(map(len, shares)) <= (state is not None)
        return [value for share in shares for value in flat(share) if value or key == "id"], (workers, states[0])

    def layout():
        return draw.randint(1, 3), draw.choice([0, 0, 2, 3]) if seed % 2 else 0

    readers, seen, state = layout(), [], None
    for steps in (draw.randint(0, 12), draw.randint(1, 6), None):
        trained, state = run(*readers, state, steps)
        seen += trained
        if len(seen) >= len(wanted):
            break
        if not suffix and shuffle != "window":
            readers = layout()
    assert sorted(seen) == wanted


def test_the_order_of_a_job_does_not_depend_on_its_ranks_or_workers(files):
    (whole,) = orders(files, 1)
    assert ids(DataLoader(shuffled(files), batch_size=None, num_workers=3)) == whole
    ranks = [batch_ids(shuffled(files, rank=rank, world_size=3)) for rank in range(3)]
    assert flat(flat(zip(*ranks, strict=True))) == whole
    assert ids(DataLoader(RecordDataset(files, 7, ID), batch_size=None, num_workers=2)) == EVERY


@pytest.mark.parametrize("options", [*LOADERS, {"num_workers": 1, "multiprocessing_context": "spawn"}])
def test_each_pass_has_a_new_order_and_a_look_uses_up_none(files, options):
    expected = orders(files, 5)
    assert len(set(map(tuple, expected))) == 5 and sorted(expected[4]) == EVERY
    dataset = shuffled(files)
    loader = DataLoader(dataset, batch_size=None, **options)
    if "multiprocessing_context" in options:  # Each such worker imports torch.
        assert [ids(loader), ids(dataset)] == expected[:2]
        return
    assert next(iter(loader))["id"].tolist() == expected[0][:10]
    assert ids(loader) == expected[0]
    assert ids(islice(loader, 2)) == expected[1][:20]
    iter(loader)
    assert ids(loader) == expected[2]
    dataset.set_epoch(0)
    assert [ids(loader), ids(loader)] == expected[:2]


@pytest.mark.parametrize("options", LOADERS)
def test_set_epoch_during_a_pass_changes_only_the_next(files, options):
    expected, dataset = orders(files, 5), shuffled(files)
    loader = DataLoader(dataset, batch_size=None, **options)
    for called, epoch in ((0, 0), (4, 1), (4, 4)):
        seen = []
        for batch in loader:
            dataset.set_epoch(called)
            seen += batch["id"].tolist()
        assert seen == expected[epoch]
    assert ids(loader) not in expected


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda dataset: pickle.loads(pickle.dumps(dataset))])
def test_a_copy_goes_on_by_itself(files, duplicate):
    expected, dataset = orders(files, 3), shuffled(files)
    list(dataset)
    loader = DataLoader(duplicate(dataset), batch_size=None, **LOADERS[2])
    assert [ids(loader), ids(loader), ids(dataset)] == [expected[1], expected[2], expected[1]]


@pytest.mark.parametrize("options", LOADERS)
@pytest.mark.parametrize("make", [DataLoader, StatefulDataLoader])
def test_a_look_keeps_a_loaded_position(files, make, options):
    expected, first = orders(files, 2), shuffled(files)
    loader = make(first, batch_size=None, **options)
    batches = iter(loader)
    list(islice(batches, 7))
    state = (first if make is DataLoader else loader).state_dict()
    dataset = shuffled(files)
    loader = make(dataset, batch_size=None, **options)
    (dataset if make is DataLoader else loader).load_state_dict(state)
    next(iter(loader))
    assert [ids(loader), ids(loader)] == [expected[0][70:], expected[1]]


@pytest.mark.slow
@pytest.mark.parametrize("options", LOADERS)
@pytest.mark.parametrize("shuffle", [True, "window"])
def test_a_state_from_the_end_of_an_epoch_loses_nothing(files, options, shuffle):
    loader = stateful(shuffled(files, shuffle=shuffle), **options)
    at_last_batch = [loader.state_dict() for _ in loader][-1]
    after_loop, following = loader.state_dict(), ids(loader)
    for state, epoch, expected in (
        (at_last_batch, None, [[], following]),
        (at_last_batch, 1, [following]),
        (after_loop, None, [following]),
        (after_loop, 0, [[], following]),
    ):
        dataset = shuffled(files, shuffle=shuffle)
        loader = stateful(dataset, **options)
        loader.load_state_dict(state)
        if epoch is not None:
            dataset.set_epoch(epoch)
        assert [ids(loader) for _ in expected] == expected


class Wrapper(IterableDataset):
    def __init__(self, inner, rounds=1):
        self.inner, self.rounds = inner, rounds

    def __iter__(self):
        for _ in range(self.rounds):
            yield from self.inner

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


@pytest.mark.parametrize("options", LOADERS)
def test_inside_another_data_set(files, options):
    expected, bystander = orders(files, 5), shuffled(files)
    for outer, rounds in ((ChainDataset([shuffled(files)]), 1), (Wrapper(shuffled(files), 2), 2)):
        loader = DataLoader(outer, batch_size=None, **options)
        assert ids(loader) + ids(loader) == flat(expected[: 2 * rounds])
    assert ids(bystander) == expected[0]

    loader = stateful(Wrapper(shuffled(files), 2), **options)
    for steps, state in [(steps, loader.state_dict()) for steps, _ in enumerate(loader, 1) if steps in (7, 31)]:
        resumed = stateful(Wrapper(shuffled(files), 2), **options)
        resumed.load_state_dict(state)
        assert ids(islice(resumed, 20)) == flat(expected)[10 * steps :][:200]


def test_set_epoch_holds_when_a_worker_calls_it(files):
    def choose(_):
        get_worker_info().dataset.set_epoch(3)

    assert (
        ids(DataLoader(shuffled(files), batch_size=None, num_workers=2, worker_init_fn=choose)) == orders(files, 4)[3]
    )


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_single_records_for_a_loader_that_makes_the_batches(tmp_path, workers, suffix):
    files, seen = write_numbered(tmp_path, [100, 3], suffix), []
    for rank in range(2):
        dataset = RecordDataset(files, None, ID, shuffle=True, rank=rank, world_size=2)
        loader = DataLoader(dataset, batch_size=8, num_workers=workers)
        batches = batch_ids(loader)
        assert list(map(len, batches)) == [8] * 6 + [4 - rank] and len(loader) == 7
        seen += flat(batches)
    assert sorted(seen) == list(range(103))


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_equal_batches_drops_other_records_each_epoch_even_of_one_file(tmp_path, suffix):
    dataset = shuffled(write_numbered(tmp_path, [110], suffix), 25, equal_batches=True)
    assert len({number for _ in range(6) for number in ids(dataset)}) == 110


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_ranks_in_a_process_group_keep_step_and_resume_from_rank_0(tmp_path, suffix):
    files = write_numbered(tmp_path, [200, 7, 50], suffix)
    made_before = shuffled(files, 16)  # as under Lightning, or in a notebook

    def train(rank):
        loader, first, state = stateful(made_before, num_workers=2), [], [None]
        if rank == 0:
            next(iter(loader))
        for batch in loader:
            dist.all_reduce(torch.ones(1))
            first.append(batch["id"].tolist())
            state = [loader.state_dict()] if len(first) == 3 else state
        dist.broadcast_object_list(state)
        resumed = stateful(shuffled(files, 16), num_workers=2)
        resumed.load_state_dict(state[0])
        assert batch_ids(resumed) == first[3:]
        with pytest.raises(TensorferryError, match=r"wait for ever.*equal_steps=False"):
            iter(DataLoader(shuffled(files, 1), batch_size=None, num_workers=1))
        return first, batch_ids(loader), ids(shuffled(files, 1, equal_steps=False))

    first, second, uneven = zip(*on_ranks(2, train), strict=True)
    assert list(map(len, first + second)) == [9] * 4 and first != second
    assert sorted(flat(flat(first))) == sorted(flat(flat(second))) == sorted(flat(uneven)) == list(range(257))


def test_ranks_that_are_not_in_step_each_load_their_own_state(tmp_path):
    files = write_numbered(tmp_path, [90, 30], ".gz")
    first, second = (shuffled(files, rank=rank, world_size=2, equal_steps=False) for rank in range(2))
    list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    with pytest.raises(TensorferryError, match="each loads its own"):
        iter(second)


@pytest.mark.parametrize(("suffix", "shuffle"), [("", True), ("", "window"), (".gz", True)])
def test_shards_of_one_class_each_are_mixed(tmp_path, suffix, shuffle):
    for label in range(60):
        with RecordWriter(tmp_path / f"{label}{suffix}") as writer:
            for _ in range(40):
                writer.write_example({"id": label, "padding": bytes(40_000)})
    classes = [len(set(batch)) for batch in batch_ids(shuffled(tmp_path, 60, shuffle=shuffle, shuffle_bytes=80 << 20))]
    assert np.mean(classes) > 0.9 * 60 * (1 - (59 / 60) ** 60)


def test_remote_shards_are_mixed_and_counted_only_for_ranks_that_wait(tmp_path):
    folder = f"memory://{tmp_path.name}"
    for label in range(30):
        with RecordWriter(f"{folder}/{label}") as writer:
            for _ in range(20):
                writer.write_example({"id": label, "padding": bytes(50_000)})
    first, *_ = batches = batch_ids(shuffled(folder, 100, shuffle_bytes=40 << 20))
    assert len(set(first)) > 25 and sorted(flat(batches)) == sorted([*range(30)] * 20)
    with pytest.raises(TypeError, match="equal_steps=True"):
        len(shuffled(folder, rank=0, world_size=7))
    ranks = [batch_ids(shuffled(folder, rank=rank, world_size=7, equal_steps=True)) for rank in range(7)]
    assert set(map(len, ranks)) == {9} and sorted(flat(flat(ranks))) == sorted(flat(batches))


@pytest.mark.parametrize("threads", [0, 2])
def test_a_scan_of_the_files_fills_most_of_the_bytes_and_no_more(tmp_path, monkeypatch, threads):
    files, budget = write_numbered(tmp_path, [9000, 11_000]), 1 << 20
    expected, buffers, held = ids(shuffled(files)), [], []
    prepare = gathering.Gathering._prepare

    def watched(self):
        order = prepare(self)
        buffers.extend(map(weakref.ref, self._buffers))
        held.append(sum(len(buffer) for reference in buffers if (buffer := reference()) is not None))
        return order

    monkeypatch.setattr(gathering.Gathering, "_prepare", watched)
    monkeypatch.setattr(global_order, "JOB_BYTES", 4096)
    assert ids(shuffled(files, shuffle_bytes=budget, threads=threads)) == expected
    cost = sum(path.stat().st_size for path in files) + len(expected) * gathering.ROW_COST
    assert 2 < len(held) <= cost / (0.6 * budget) + 1 and max(held) <= budget


def test_a_resumed_pass_takes_buffers_that_later_ones_can_use(tmp_path, monkeypatch):
    dataset = shuffled(write_numbered(tmp_path, [3000]), shuffle_bytes=400_000)
    list(islice(dataset, 290))
    dataset.load_state_dict(dataset.state_dict())
    rooms, make = set(), gathering.Gathering.__init__
    monkeypatch.setattr(gathering.Gathering, "__init__", lambda *given: rooms.add(given[-1]) or make(*given))
    assert [len(ids(dataset)) for _ in range(2)] == [100, 3000] and len(rooms) == 1


def test_offsets_are_remembered_until_the_file_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path,) = write_numbered(tmp_path, [50])
    expected = ids(shuffled(path))
    with monkeypatch.context() as patch:
        patch.delattr(_core, "frame_ends")
        assert ids(shuffled(path)) == expected

    (entry,) = (tmp_path / "cache").rglob("*.npz")
    entry.write_bytes(entry.read_bytes()[:-30])
    assert ids(shuffled(path)) == expected

    before = path.stat()
    with RecordWriter(path, force=True) as writer:  # of the same size, with other offsets
        for number in reversed(range(50)):
            writer.write_example({"id": number, "tokens": tokens_of(number)})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ids(RecordDataset(path, 10, ID)) == list(range(49, -1, -1))

    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # No folder can be made in a file.
    assert sorted(ids(shuffled(path))) == list(range(50))


@pytest.mark.parametrize("place", [3, 9, 20])  # the length, its checksum, the payload
@pytest.mark.parametrize("is_known", [False, True])
def test_damage_under_a_global_shuffle_is_named_or_skipped(tmp_path, place, is_known):
    (path,) = write_numbered(tmp_path, [50])
    skipped = []
    options = [{}, {"on_damage": skipped.append}]
    made = [] if is_known else [shuffled(path, **option) for option in options]
    content = bytearray(path.read_bytes())
    content[16 + int.from_bytes(content[:8], "little") + place] ^= 1
    path.write_bytes(content)
    with pytest.raises(RecordError, match="record 1 at"):
        list(made[0] if made else shuffled(path))
    assert sorted(ids(made[1] if made else shuffled(path, **options[1]))) == [0, *range(2, 50)]
    assert [error.record for error in skipped] == [1]


def test_a_cut_file_gives_its_good_records_in_order_and_is_refused_for_a_shuffle(tmp_path):
    (path,) = write_numbered(tmp_path, [50])
    batches = iter(shuffled(path, 1, shuffle_bytes=1, threads=0, shuffle=False))
    os.truncate(path, path.stat().st_size - 5)
    with pytest.raises(TensorferryError, match="when the data set was made"):
        list(batches)
    with pytest.raises(TruncatedError, match="record 49"):
        shuffled(path)
    seen = []
    with pytest.raises(TruncatedError, match="record 49"):
        seen.extend(number for batch in RecordDataset(path, 8, ID) for number in batch["id"].tolist())
    assert seen == list(range(49))


def test_dense_floats_in_order_are_decoded_as_they_are_read(tmp_path, monkeypatch):
    with RecordWriter(tmp_path / "floats") as writer:
        for number in range(100):
            writer.write_example({"x": np.arange(300, dtype=np.float32) + number})
    monkeypatch.delattr(_core, "gather")
    batches = list(RecordDataset(tmp_path / "floats", 8, {"x": FixedLen(300, "float32")}))
    assert torch.equal(torch.cat([batch["x"] for batch in batches]), torch.arange(100.0)[:, None] + torch.arange(300))


def test_batches_from_workers_are_ordinary_and_stay_as_they_came(files, tmp_path):
    spec = ID | {"tokens": VarLen("int64")}
    options = {"map_batch": lambda batch: batch | {"half": batch["id"].bfloat16(), "total": batch["id"].sum()}}
    opened = len(os.listdir("/dev/fd"))
    batches = list(DataLoader(RecordDataset(files, 1, spec, **options), batch_size=None, num_workers=2))
    assert len(os.listdir("/dev/fd")) < opened + 40
    assert {type(batch) for batch in batches} == {dict}
    assert [batch["tokens"].values.tolist() for batch in batches] == list(map(tokens_of, EVERY))
    assert torch.equal(torch.cat([batch["half"] for batch in batches]), torch.arange(300).bfloat16())
    assert [batch["total"].item() for batch in batches] == EVERY
    torch.save(batches[5], Path(tmp_path, "batch.pt"))
