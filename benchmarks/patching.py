"""Patching against `transformer_lens.patching`, on the same model, pairs and cells.

    python benchmarks/patching.py

Times are CPU seconds on one thread. TransformerLens runs a whole pass for each cell, and every
pass costs the same, so its time is scaled up from a random sample of the cells. Ours is the whole
call, with its statistics. Needs TransformerLens 3.9.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import tyro
import xarray as xr
from forward import Clock, input_ids
from transformer_lens import patching

import mechprobe as mp
from mechprobe.models.model import Model
from mechprobe.prompts.answers import encode_answers
from mechprobe.prompts.encode import encode

# Twins, each of 14 tokens for GPT-2.
INDIRECT_OBJECTS = Path(__file__).parents[1] / "experiments" / "indirect_objects.csv"


@torch.no_grad()
def theirs(model: Model, task: mp.ProbeTask, ours: xr.Dataset, cells: int) -> tuple[float, float]:
    """Their seconds for our whole map, and how far their sample is from our measured cells."""
    hooked, clock, random = model.hooked, Clock(), np.random.default_rng(0)
    prompts = encode(task, model.tokenizer, model.cfg)
    ids, answers = prompts.input_ids, encode_answers(prompts, model.tokenizer, model.cfg).own
    sides = ours.donor.values, ours.recipient.values
    donors, recipients = (torch.tensor([ids[i] for i in side]) for side in sides)
    rivals = torch.tensor([[answers[i][0][0] for i in side] for side in sides]).T

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, rivals).diff().mean()

    with clock.timing("once"):
        _, cache = hooked.run_with_cache(donors)
        before = metric(hooked(recipients))
    table = ours.logit_diff.to_dataframe().reset_index()
    table = table.iloc[random.choice(len(table), cells, replace=False)]
    by_head, errors = "head" in table, []
    setter = patching.layer_head_vector_patch_setter if by_head else patching.layer_pos_patch_setter
    for site, rows in table.groupby("site"):
        second = rows["head"] if by_head else rows.position - ours.sizes["position"]
        index = pd.DataFrame({"layer": rows.layer, "second": second})
        with clock.timing("cells"):
            after = patching.generic_activation_patch(
                hooked, recipients, cache, metric, setter, "z" if by_head else site, index_df=index
            )
        errors += abs((after - before).numpy() - rows.logit_diff).tolist()
    return clock["once"] + clock["cells"] * ours.logit_diff.size / cells, max(errors)


def race(name: str, model: Model, task: mp.ProbeTask, cells: int, **options: object) -> None:
    clock, methods = Clock(), ("exact", "screened") if name == "passwords" else ("exact",)
    results = {}
    for method in methods:
        with clock.timing(method):
            results[method] = mp.patch(model, task, method=method, **options)
    exact = results["exact"]
    seconds, error = theirs(model, task, exact, cells)
    print(f"{name}: {exact.sizes['pair']} pairs, {exact.logit_diff.size:,} cells")
    print(f"  TransformerLens {seconds:.1f} s, from {cells} cells; they agree to {error:.0e} nats")
    for method in methods:
        print(f"  {method} {clock[method]:.2f} s: {seconds / clock[method]:.1f}x", flush=True)


def equally_long(model: Model, task: mp.ProbeTask, groups: int) -> list[tuple[int, int]]:
    """From each of the first groups, two twins of one length, as TransformerLens needs."""
    lengths, pairs = list(map(len, input_ids(model, task))), []
    for group in list(dict.fromkeys(task.groups))[:groups]:
        own = [i for i, name in enumerate(task.groups) if name == group]
        pairs.append(next((a, b) for a in own for b in own if a < b and lengths[a] == lengths[b]))
    return pairs


def main(works: Sequence[str] = ("stream", "heads", "passwords"), cells: int = 12) -> None:
    """Print each ratio.

    Args:
        works: Which to run.
        cells: How many cells TransformerLens runs, for each.
    """
    torch.set_num_threads(1)
    if {"stream", "heads"} & set(works):
        gpt2, (task,) = mp.load_model("gpt2", device="cpu"), mp.read_tasks(INDIRECT_OBJECTS)
        options = {"positions": "all", "pairs": [(i, i + 1) for i in range(0, 16, 2)]}
        mp.patch(gpt2, task, "resid_post", 11, "last", [(0, 1)])  # Imports are not timed.
        if "stream" in works:
            race("stream", gpt2, task, cells, sites="resid_post", **options)
        if "heads" in works:
            race("heads", gpt2, task, cells, sites="head_out", together=True, **options)
    if "passwords" in works:
        smol, (task,) = mp.load_model(device="cpu"), mp.read_tasks("passwords")
        ((one, other),) = equally_long(smol, task, 1)
        pairs = [(one, other), (other, one)]
        race("passwords", smol, task, cells, positions="question", pairs=pairs)


if __name__ == "__main__":
    tyro.cli(main)
