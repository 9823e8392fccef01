"""The `paper` and `paper-code` protocols of Ju et al. (2024), for many cells in one Adam."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.optim.adam import adam

from mechprobe.probes.features import Chunk
from mechprobe.probes.splits import holdout
from mechprobe.stats.groups import Codes
from mechprobe.stats.seeds import generator

EPOCHS = 15
BATCH = 4
LEARNING_RATE = 1e-4
# Added to a probability before its logarithm is taken.
SMOOTHING = 0.01


@dataclass(frozen=True)
class Schedule:
    """What all cells share: the split, the order of training and the initial weights.

    The last column of `weights` is the bias. `softmax_twice` takes the cross-entropy of
    probabilities rather than of logits, as the authors' code does.
    """

    labels: Int[Tensor, " example"]
    test: Int[Tensor, " test"]
    epochs: Int[Tensor, "epoch train"]
    weights: Float[Tensor, "label d_plus_1"]
    softmax_twice: bool


def make_schedule(
    labels: Codes,
    groups: Codes,
    d: int,
    seed: int,
    softmax_twice: bool,
    device: torch.device,
    mask: Bool[np.ndarray, " example"] | None = None,
) -> Schedule:
    """Draw the split, each epoch's order, and weights as `torch.nn.Linear` draws them.

    `mask` marks the test rows, in place of a drawn split.
    """
    if mask is None:
        train, test = holdout(labels, groups, seed)
    else:
        train, test = (torch.from_numpy(np.flatnonzero(rows)) for rows in (~mask, mask))
    random = generator(seed, "training")
    epochs = np.stack([random.permutation(train.numpy()) for _ in range(EPOCHS)])
    weights = random.uniform(-1, 1, (labels.max() + 1, d + 1)) / math.sqrt(d)
    return Schedule(
        labels=torch.as_tensor(labels, device=device),
        test=test.to(device),
        epochs=torch.as_tensor(epochs, device=device),
        weights=torch.as_tensor(weights, dtype=torch.float32, device=device),
        softmax_twice=softmax_twice,
    )


def bytes_per_cell(schedule: Schedule, d: int) -> int:
    """About how much memory `predict` takes for each cell."""
    return 4 * (d + 1) * (2 * len(schedule.labels) + 4 * len(schedule.weights))


def predict(schedule: Schedule, x: Chunk) -> Float[Tensor, "cell test label"]:
    """Train a probe per cell, and give its probabilities for the held-out examples."""
    cells, examples, d = x.shape
    rows = schedule.weights.new_ones(examples, cells, d + 1)
    rows[..., :d] = x.transpose(0, 1)
    targets = torch.nn.functional.one_hot(schedule.labels).float()
    weights = schedule.weights.repeat(cells, 1, 1)
    gradient, first, second = (torch.zeros_like(weights) for _ in range(3))
    steps = weights.new_zeros(())
    for epoch in schedule.epochs:
        for batch, wanted in zip(epoch.split(BATCH), targets[epoch].T.split(BATCH, 1), strict=True):
            inputs = rows.index_select(0, batch).transpose(0, 1)
            p = torch.bmm(weights, inputs.mT).softmax(1)
            if schedule.softmax_twice:
                outer = p.softmax(1) - wanted
                error = p * (outer - (outer * p).sum(1, keepdim=True))
            else:
                error = p - wanted
            torch.bmm(error / len(batch), inputs, out=gradient)
            adam(
                [weights], [gradient], [first], [second], [], [steps],
                fused=True, amsgrad=False, maximize=False,
                lr=LEARNING_RATE, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.0,
            )  # fmt: skip
    return (rows[schedule.test].transpose(0, 1) @ weights.mT).softmax(-1)
