"""Time the whole job, from file to report, against the bare forward pass and the usual script.

python benchmarks/job.py TASK_FILE [--model M] [--examples 16] [--cells 8]
"""

import os
import resource
import subprocess
import sys
import tempfile

import numpy as np
import torch
import tyro
from estimators import nested_logistic, plain_loop
from forward import Clock, bare, best_batch_size, halves, input_ids, load_both, spread, token_count

import mechprobe as mp
from mechprobe.models import DEFAULT_MODEL
from mechprobe.probes import paper
from mechprobe.stats.groups import encode, encode_groups


def main(tasks: str, /, model: str = DEFAULT_MODEL, examples: int = 16, cells: int = 8) -> None:
    """The command runs in a process of its own, between two halves of the bare forward pass.

    Args:
        tasks: A file of one task.
        model: A hub id or a folder.
        examples: The usual script's `run_with_cache` is timed on this many, and scaled by tokens.
        cells: Its probes are timed on this many, drawn at random, and scaled to the whole map.
    """
    (task,), clock = mp.read_tasks(tasks), Clock()
    ours, theirs = load_both(model)
    size, (shorter, longer) = best_batch_size(ours, theirs, task), halves(ours, task)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "mechprobe", "probe", tasks, "--model", model]
        command += ["--device", "cpu", "--dtype", "float32", "--out", out, "--keep-activations"]
        bare(ours, theirs, shorter, clock, size)
        with clock.timing("job"):
            subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, check=True)
        bare(ours, theirs, longer, clock, size)
        (file,) = (entry.path for entry in os.scandir(out) if entry.name.endswith(".safetensors"))
        values = mp.load_activations(file).values.flatten(1, -2)
        sample = values[:, np.random.default_rng(0).choice(values.shape[1], cells)].clone()

    some = spread(task, examples)
    with clock.timing("run_with_cache"), torch.no_grad():
        for ids in input_ids(ours, some):
            ours.hooked.run_with_cache(torch.tensor([ids]))
    labels, groups = encode("y", task.labels)[0], encode_groups(task.groups, len(task))
    schedule = paper.make_schedule(labels, groups, sample.shape[-1], 0, False, torch.device("cpu"))
    plain_loop(sample[:, 0].contiguous(), torch.from_numpy(labels), schedule, twice=False)
    for cell in sample.unbind(1):
        with clock.timing("the paper's loop"):
            plain_loop(cell.contiguous(), torch.from_numpy(labels), schedule, twice=False)
        with clock.timing("scikit-learn"):
            nested_logistic(cell.double().numpy(), labels, groups)

    tokens, job = token_count(ours, task), clock["job"]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    print(f"\n{model}: {len(task)} examples, {tokens} tokens, {values.shape[1]} cells")
    print(f"the whole job: {job:.0f} s, with a peak of {peak:.2f} GB")
    floor = clock["Hugging Face"]
    print(f"the bare pass, in batches of {size}: {floor:.0f} s; the job takes {job / floor:.2f}×")
    caching = clock["run_with_cache"] * tokens / token_count(ours, some)
    for probes in ("the paper's loop", "scikit-learn"):
        probing = clock[probes] * values.shape[1] / cells
        print(
            f"run_with_cache, then {probes}: {caching:.0f} + {probing:.0f} s, scaled from "
            f"{len(some)} prompts and {cells} cells; {(caching + probing) / job:.1f}× the job"
        )


if __name__ == "__main__":
    tyro.cli(main)
