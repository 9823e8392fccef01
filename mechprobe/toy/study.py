"""Where do a toy's facts lie? Accuracy with each component skipped, and what to compare it with."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechprobe.analyses.behaviour.accuracy import accuracy
from mechprobe.analyses.capture import capture
from mechprobe.edits.adapter import Adapter, adapt, initial_weights
from mechprobe.edits.skip import Skip
from mechprobe.errors import MechprobeError
from mechprobe.probes import splits
from mechprobe.progress import progress_bar
from mechprobe.stats.student import mean_interval
from mechprobe.toy.recipe import Weights, whole_number
from mechprobe.toy.stacked import VECTOR, stack, unembed
from mechprobe.toy.train import UNSCORED, fit_stack
from mechprobe.toy.trained import Toy, build_toy

CONDITIONS = {
    "full": "The whole model",
    "no_ff": "Without the feed-forward layer (FF)",
    "no_attention": "Without attention",
    "neither": "Without both",
    "adapter": "Without FF, with an adapter",
}
_CONTROLS = {
    "mean_ff": "FF replaced by its mean",
    "mean_attention": "Attention replaced by its mean",
    "adapter_random_attention": "Adapter on random attention",
    "adapter_neither": "Adapter on neither component",
    "adapter_new_facts": "Adapter on facts new to the model",
    "adapter_held_out": "Adapter on facts held out from it",
}
_CHANCE = {
    "chance_uniform": "Chance: a uniform guess",
    "chance_commonest": "Chance: the commonest answer",
    "chance_from_j": "Chance: the best guess from j alone",
}
LABELS = CONDITIONS | _CONTROLS | _CHANCE

_HOLDOUT = 0.2
_ADAPTER_WIDTH, _ADAPTER_RATE = 2, 0.01
_ADAPTER_WEIGHTS = ("w_in", "b_in", "w_out", "b_out")


class Repair(NamedTuple):
    """A toy under edits, and the share of its facts that its adapter is scored on but not shown."""

    toy: Toy
    edits: Sequence[Skip]
    holdout: float = 0

    def scored(self) -> list[int]:
        """The facts to score."""
        task = self.toy.task
        if not self.holdout:
            return list(range(len(task)))
        return splits.holdout(task.labels, task.groups, self.toy.seed, self.holdout)[1].tolist()

    def accuracy(self, adapter: Adapter) -> float:
        """The share of the scored facts that the toy recalls with `adapter`."""
        task = self.toy.task.select(self.scored())
        return float(accuracy(self.toy.model, task, [*self.edits, adapter]))


def ablate(
    toys: Iterable[Toy],
    *,
    controls: bool = False,
    adapter_steps: int = 1500,
    progress: bool = False,
) -> pd.DataFrame:
    """The share of facts recalled, with a row per seed and a column per condition.

    `LABELS` describes the columns. Components are skipped in every layer. A toy with no FF has
    nothing to skip or repair: `no_ff` equals `full`, and the adapter's columns are NaN.

    Args:
        toys: What one call of `train_toy` returns.
        controls: Add mean ablations and four controls for the adapter.
        adapter_steps: Adam steps for each adapter.
        progress: Show progress on standard error.

    Returns:
        That table.

    Example:
        mp.toy.ablate(mp.train_toy(n=8, steps=50), adapter_steps=20)
    """
    listed = list(toys) if isinstance(toys, Iterable) else [toys]
    if not all(isinstance(toy, Toy) for toy in listed) or len({t.recipe for t in listed}) != 1:
        raise MechprobeError("ablate takes toys of one recipe. Give the list from one train_toy.")
    if len({toy.seed for toy in listed}) < len(listed):
        raise MechprobeError("Two of the toys have the same seed. Give each toy once.")
    steps = whole_number("adapter_steps", adapter_steps, 1)
    rows = {toy.seed: _skipped(toy, controls) | _chance(toy) for toy in listed}
    if listed[0].recipe.d_mlp:
        repairs = {
            (toy.seed, name): repair
            for toy in listed
            for name, repair in _repairs(toy, controls).items()
        }
        adapters = fit_adapters(list(repairs.values()), steps, progress)
        for ((seed, name), repair), adapter in zip(repairs.items(), adapters, strict=True):
            rows[seed][name] = repair.accuracy(adapter)
    columns = list(LABELS if controls else CONDITIONS | _CHANCE)
    return pd.DataFrame(list(rows.values()), pd.Index(rows, name="seed"), columns, dtype=float)


def summarize(table: pd.DataFrame) -> pd.DataFrame:
    """For each column, the `mean` over seeds and its 95% t interval, from `low` to `high`.

    The interval of a single seed is NaN.

    Returns:
        A table with a row per condition.

    Example:
        toys = mp.train_toy(n=8, steps=50, seeds=range(2))
        mp.toy.summarize(mp.toy.ablate(toys, adapter_steps=20))
    """
    return pd.DataFrame([mean_interval(table[name]) for name in table], index=table.columns)


def _skipped(toy: Toy, controls: bool) -> dict[str, float]:
    ff = ["mlp_out"] if toy.recipe.d_mlp else []
    sites = {"full": [], "no_ff": ff, "no_attention": ["attn_out"], "neither": ["attn_out", *ff]}
    edits = {name: [Skip(site) for site in skipped] for name, skipped in sites.items()}
    if controls:
        edits["mean_ff"] = [Skip(site, replace="mean") for site in ff]
        edits["mean_attention"] = [Skip("attn_out", replace="mean")]
    return {name: float(accuracy(toy.model, toy.task, under)) for name, under in edits.items()}


def _chance(toy: Toy) -> dict[str, float]:
    """Without attention a model sees only j, so the best guess from j is the most it can score."""
    n = toy.recipe.n
    by_j = torch.stack([column.bincount(minlength=n) for column in toy.facts.T])
    return {
        "chance_uniform": 1 / n,
        "chance_commonest": int(by_j.sum(0).max()) / n**2,
        "chance_from_j": int(by_j.amax(1).sum()) / n**2,
    }


def _repairs(toy: Toy, controls: bool) -> dict[str, Repair]:
    no_ff = [Skip("mlp_out")]
    repairs = {"adapter": Repair(toy, no_ff)}
    if not controls:
        return repairs
    recipe, seed = toy.recipe, toy.seed
    other_seed = int(splits.generator(seed, "toy controls").integers(2**32))
    generator = torch.Generator().manual_seed(other_seed)
    new_facts, untrained = recipe.draw_facts(generator), recipe.draw_weights(generator)
    scrambled = toy.weights() | {k: weight for k, weight in untrained.items() if ".attn." in k}
    return repairs | {
        "adapter_random_attention": Repair(build_toy(recipe, seed, toy.facts, scrambled), no_ff),
        "adapter_neither": Repair(toy, [Skip("attn_out"), *no_ff]),
        "adapter_new_facts": Repair(build_toy(recipe, seed, new_facts, toy.weights()), no_ff),
        "adapter_held_out": Repair(toy, no_ff, _HOLDOUT),
    }


@torch.inference_mode(False)
@torch.enable_grad()
def fit_adapters(repairs: Sequence[Repair], steps: int, progress: bool = False) -> list[Adapter]:
    """`fit_adapter` after each toy's last layer, with the toy's seed, trained as one stack."""
    recipe = repairs[0].toy.recipe
    frozen = stack([repair.toy.weights() for repair in repairs])
    streams = torch.stack([_last_stream(repair) for repair in repairs])
    streams = pad(streams, (0, 0, 0, -streams.shape[1] % VECTOR))

    def forward(weights: Weights) -> Float[Tensor, "seed d_vocab token"]:
        w_in, b_in, w_out, b_out = weights.values()
        adapted = adapt(streams, w_in, b_in.unsqueeze(1), w_out, b_out.unsqueeze(1))
        turned = rearrange(adapted, "seed token feature -> seed feature token")
        return unembed(frozen, turned.contiguous())

    drawn = [initial_weights(recipe.d_model, _ADAPTER_WIDTH, each.toy.seed) for each in repairs]
    starts = [dict(zip(_ADAPTER_WEIGHTS, weights, strict=True)) for weights in drawn]
    answers = torch.stack([_training_answers(repair) for repair in repairs])
    with progress_bar("Training adapters", len(repairs) * steps, progress) as advance:
        trained = fit_stack(forward, starts, answers, repeat(_ADAPTER_RATE, steps), advance)
    return [Adapter(recipe.layers - 1, *weights.values()) for weights in trained]


def _last_stream(repair: Repair) -> Float[Tensor, "fact d_model"]:
    toy = repair.toy
    seen = capture(toy.model, toy.task, "resid_post", [toy.recipe.layers - 1], "last", repair.edits)
    return seen.values[:, 0, 0, 0].float()


def _training_answers(repair: Repair) -> Int[Tensor, " fact"]:
    answers = torch.tensor(repair.toy.task.answer_ids)
    if repair.holdout:
        answers[repair.scored()] = UNSCORED
    return answers
