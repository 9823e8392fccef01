"""`fit_adapter`'s training, for many toys as one stack."""

from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from mechprobe.analyses.behaviour.accuracy import accuracy
from mechprobe.analyses.capture import capture
from mechprobe.edits.adapter import Adapter, adapt, initial_weights
from mechprobe.edits.skip import Skip
from mechprobe.probes import splits
from mechprobe.progress import progress_bar
from mechprobe.toy.fit import UNSCORED, fit_stack
from mechprobe.toy.recipe import Weights
from mechprobe.toy.stacked import VECTOR, stack, unembed
from mechprobe.toy.trained import Toy

_HIDDEN = 2
_LEARNING_RATE = 0.01
_NAMES = ("w_in", "b_in", "w_out", "b_out")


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


@torch.inference_mode(False)
@torch.enable_grad()
def fit_adapters(repairs: Sequence[Repair], steps: int, progress: bool = False) -> list[Adapter]:
    """An adapter after each toy's last layer, seeded by the toy's seed."""
    recipe = repairs[0].toy.recipe
    frozen = stack([repair.toy.weights() for repair in repairs])
    streams = torch.stack([_last_stream(repair) for repair in repairs])
    streams = pad(streams, (0, 0, 0, -streams.shape[1] % VECTOR))

    def forward(weights: Weights) -> Float[Tensor, "seed d_vocab token"]:
        w_in, b_in, w_out, b_out = weights.values()
        adapted = adapt(streams, w_in, b_in.unsqueeze(1), w_out, b_out.unsqueeze(1))
        turned = rearrange(adapted, "seed token feature -> seed feature token")
        return unembed(frozen, turned.contiguous())

    starts = [
        dict(zip(_NAMES, initial_weights(recipe.d_model, _HIDDEN, repair.toy.seed), strict=True))
        for repair in repairs
    ]
    answers = torch.stack([_shown(repair) for repair in repairs])
    with progress_bar("Training adapters", len(repairs) * steps, progress) as advance:
        trained = fit_stack(forward, starts, answers, repeat(_LEARNING_RATE, steps), advance)
    return [Adapter(recipe.layers - 1, *weights.values()) for weights in trained]


def _last_stream(repair: Repair) -> Float[Tensor, "fact d_model"]:
    toy = repair.toy
    seen = capture(
        toy.model,
        toy.task,
        sites=["resid_post"],
        layers=[toy.recipe.layers - 1],
        positions="last",
        edits=repair.edits,
    )
    return seen.values[:, 0, 0, 0].float()


def _shown(repair: Repair) -> Int[Tensor, " fact"]:
    answers = torch.tensor(repair.toy.task.answer_ids)
    if repair.holdout:
        answers[repair.scored()] = UNSCORED
    return answers
