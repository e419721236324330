"""The ranks of the distributed test. The first phase reads an epoch and saves a state midway; the second resumes."""

import json
import os
import sys
from pathlib import Path

import torch
from torchdata.stateful_dataloader import StatefulDataLoader

from tensorferry.records import RecordDataset

MODES = {
    "ordered": {},
    "shuffled": {"shuffle": True, "shuffle_bytes": 10_000},
    "equal": {"shuffle": True, "shuffle_bytes": 10_000, "equal_batches": True},
}


def read(phase, options, files, checkpoint, start_method):
    dataset = RecordDataset(files, 8, **options)
    dataset.set_epoch(2)
    loader = StatefulDataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context=start_method)
    if phase == "second":
        loader.load_state_dict(torch.load(checkpoint))
        return {"after": [batch["id"].tolist() for batch in loader]}
    batches = []
    for batch in loader:
        batches.append(batch["id"].tolist())
        if len(batches) == 11:
            torch.save(loader.state_dict(), checkpoint)
    return {"before": batches[:11], "whole": batches}


def run_rank(rank, phase, folder, files):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/{phase}.store", rank=rank, world_size=2)
    results = {}
    for mode, options in MODES.items():
        # A spawned worker has no process group of its own to ask for its rank. It is slow to start, so only once.
        start_method = "spawn" if (phase, mode, rank) == ("second", "shuffled", 1) else "fork"
        results[mode] = read(phase, options, files, Path(folder, f"{mode}{rank}.pt"), start_method)
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, results)
    if rank == 0:
        Path(folder, f"{phase}.json").write_text(json.dumps(gathered))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    # Each phase has new processes. They are forked, so that torch is imported only once.
    folder, *files = sys.argv[1:]
    for phase in ("first", "second"):
        torch.multiprocessing.start_processes(run_rank, (phase, folder, files), nprocs=2, start_method="fork")
