"""Freeze the `calibrated` protocol's probes as weights and biases on raw activations."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.probes.calibrated import fitting
from mechprobe.probes.calibrated.folds import CrossValidation, cross_validation
from mechprobe.probes.calibrated.readout import log_density
from mechprobe.probes.calibrated.standardise import Limit, clip_outliers, standardise
from mechprobe.probes.features import Chunk, as_features, choose_device, map_cells
from mechprobe.probes.targets import read_numbers, read_targets
from mechprobe.stats.groups import encode
from mechprobe.stats.operating_point import DEFAULT_FPR, in_order
from mechprobe.stats.rates import highest, log_odds

_FIELDS = ("weight", "bias", "constant", "doubt", "centre", "metric", "reach", "outlier_doubt")


@dataclass(frozen=True, eq=False)
class LinearProbe:
    """`x @ weight.T + bias` gives each label's logit, or predicts each numeric target.

    Its tensors may have leading axes of cells. It then reads `[example, *cell, d_model]`, and
    indexing picks cells. Where nothing beat a constant on held-out examples, `weight` is 0.

    Attributes:
        labels: The classes, sorted, or the names of the targets.
        constant: What is predicted with no features: the labels' shares, or the targets' means.
        doubt: The weight that `bits` gives to `constant`, which bounds a mistake's cost.
        centre: A row is an outlier if `(x - centre) * metric` is longer than `reach`. `bits` then
            clips it, and its doubt is `outlier_doubt`.
        means: For classes, each label's mean activation.
        threshold: For classes, the `log_odds` above which each label is flagged. Held-out training
            examples set it, for the false-positive rate that the probe was fitted with.
        covariance: For numbers, that of the probe's held-out errors.
        constant_covariance: For numbers, that of the constant's errors.
    """

    labels: tuple[Any, ...]
    weight: Float[Tensor, "*cell label d_model"]
    bias: Float[Tensor, "*cell label"]
    constant: Float[Tensor, "*cell label"]
    doubt: Float[Tensor, "*cell"]
    centre: Float[Tensor, "*cell d_model"]
    metric: Float[Tensor, "*cell d_model"]
    reach: Float[Tensor, "*cell"]
    outlier_doubt: Float[Tensor, "*cell"]
    means: Float[Tensor, "*cell label d_model"] | None = None
    covariance: Float[Tensor, "*cell label label"] | None = None
    constant_covariance: Float[Tensor, "*cell label label"] | None = None
    threshold: Float[Tensor, "*cell label"] | None = None

    @property
    def numeric(self) -> bool:
        """Whether it predicts numbers rather than classes."""
        return self.covariance is not None

    def tensors(self) -> dict[str, Tensor]:
        """All but the labels, so that `LinearProbe(labels, **tensors)` rebuilds the probe."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __getitem__(self, cell: Any) -> "LinearProbe":
        flat = torch.arange(self.doubt.numel()).view(self.doubt.shape)[cell]
        picked: dict[str, Any] = {
            name: value.reshape(-1, *value.shape[self.doubt.ndim :])[flat]
            for name, value in self.tensors().items()
        }
        return replace(self, **picked)

    def decision_function(self, x: Any) -> Float[Tensor, "*example label"]:
        """`x @ weight.T + bias`, on the CPU."""
        return self._linear(self._read(x)).float()

    def predict_proba(self, x: Any) -> Float[Tensor, "*example label"]:
        """The probability of each of `labels`."""
        if self.numeric:
            raise MechprobeError("This probe predicts numbers, so it has no classes. Use predict.")
        return self._linear(self._read(x)).softmax(-1).float()

    def log_odds(self, x: Any) -> Float[Tensor, "*example label"]:
        """Those of each label against the rest. Unlike probabilities, they never round to a tie."""
        return log_odds(self._linear(self._read(x)))

    def predict(self, x: Any) -> Any:
        """An array of the likeliest labels, or a tensor with a last axis of targets."""
        values = self.decision_function(x)
        if self.numeric:
            return values
        labels = np.fromiter(self.labels, dtype=object)
        if len({type(label) for label in self.labels}) == 1 and np.isscalar(self.labels[0]):
            labels = np.array(self.labels)
        return labels[values.argmax(-1).numpy()]

    def direction(self, source: Any, target: Any) -> Float[Tensor, "*cell d_model"]:
        """The unit vector along which the odds of `target` against `source` rise fastest."""
        difference = self._between(self.weight, source, target)
        length = difference.norm(dim=-1, keepdim=True)
        if not length.all():
            raise MechprobeError(
                "This probe has no direction, because nothing beat a constant on held-out "
                "examples. Use mean_difference, or another cell."
            )
        return difference / length

    def mean_difference(self, source: Any, target: Any) -> Float[Tensor, "*cell d_model"]:
        """The mean activation of the label `target`, less that of `source`."""
        return self._between(self.means, source, target)

    def bits(self, x: Any, y: Any) -> Float[Tensor, "example *cell"]:
        """Each example's bits against `constant`, as the map scores them. Labels match by name."""
        limit = Limit(self.centre, self.metric, self.reach[..., None])
        x, outlier = clip_outliers(self._read(x), limit)
        outputs, truth = self._linear(x), self._truth(y)
        if outputs.ndim != self.bias.ndim + 1 or len(outputs) != len(truth):
            raise MechprobeError(f"y has {len(truth)} values. Give x one example for each.")
        truth = truth.view(len(truth), *[1] * self.doubt.ndim, -1)
        constant, doubt = (
            self.constant.double(),
            self.outlier_doubt.where(outlier, self.doubt).double(),
        )
        if self.covariance is None or self.constant_covariance is None:
            ratio = outputs.softmax(-1).lerp(constant, doubt[..., None]) / constant
            return (ratio * truth).sum(-1).log2().float()
        null = (truth - constant).movedim(0, -1), self.constant_covariance.double()
        probe = (truth - outputs).movedim(0, -1), self.covariance.double()
        gain = log_density(*probe, *null, doubt.movedim(0, -1))
        gain -= log_density(*null, *null, self.doubt[..., None])
        return (gain.movedim(-1, 0) / math.log(2)).float()

    def _between(
        self, rows: Float[Tensor, "*cell label d_model"] | None, source: Any, target: Any
    ) -> Float[Tensor, "*cell d_model"]:
        if self.numeric or rows is None:
            raise MechprobeError(
                "This probe keeps no classes to go between. For a number, use its row of weight."
            )
        start, end = self._column(source), self._column(target)
        if start == end:
            raise MechprobeError(f"Both labels are {source!r}. Give two of {list(self.labels)}.")
        return rows[..., end, :] - rows[..., start, :]

    def _column(self, label: Any) -> int:
        """Labels that were read from a file are text, so 1 finds "1" too."""
        for name in (label, str(label)):
            if name in self.labels:
                return self.labels.index(name)
        raise MechprobeError(
            f"This probe doesn't know the label {label!r}. Its labels are {list(self.labels)}: "
            "use one of those."
        )

    def _read(self, x: Any) -> Float[Tensor, "*example d_model"]:
        x = (x.detach().cpu() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))).double()
        shape = (*self.doubt.shape, self.weight.shape[-1])
        if x.shape[-len(shape) :] != shape:
            raise MechprobeError(
                f"x has the shape {tuple(x.shape)}, but this probe reads activations whose shape "
                f"ends in {shape}. Give it those of a model as wide as the one it was fitted on."
            )
        return x

    def _linear(self, x: Float[Tensor, "*example d_model"]) -> Float[Tensor, "*example label"]:
        return torch.einsum("...d,...ld->...l", x, self.weight.double()) + self.bias

    def _truth(self, y: Any) -> Float[Tensor, "example label"]:
        if self.numeric:
            values = read_numbers(y)
            if values.shape[1] != len(self.labels):
                raise MechprobeError(
                    f"y has {values.shape[1]} targets, but this probe predicts {len(self.labels)}. "
                    f"Give a column for each of {list(self.labels)}."
                )
            return torch.from_numpy(values)
        codes, names = encode("y", y)
        columns = torch.tensor([self._column(name) for name in names], dtype=torch.int64)
        return torch.eye(len(self.labels), dtype=torch.float64)[columns[codes]]


@dataclass(frozen=True, eq=False)
class FittedProbes:
    """`probe` was fitted on every example.

    `by_fold` holds the probes that `v_information` scores. `by_fold[folds[i]]` never saw the group
    of example `i`.
    """

    probe: LinearProbe
    by_fold: tuple[LinearProbe, ...]
    folds: Int[Tensor, " example"]


def fit_linear_probes(
    x: Any,
    y: Any,
    groups: Any = None,
    seed: int = 0,
    *,
    numeric: bool = False,
    by_fold: bool = False,
    fpr: float = DEFAULT_FPR,
    device: str | torch.device | None = None,
    progress: bool = False,
) -> FittedProbes:
    """Fit a probe for each cell of `x`. The arguments are those of `v_information`.

    Each fold's probes are kept too if `by_fold`, which about doubles the time.
    """
    targets = read_targets(y, groups, numeric)
    features = as_features("x", x, len(targets.codes))
    place = choose_device(device, features)
    cv = cross_validation(targets, seed, place, by_fold, final=True)
    size = fitting.bytes_per_cell(cv, features.shape[-1])
    parts = map_cells(partial(_frozen_tensors, cv, fpr), features, size, place, progress)
    extra = ("covariance", "constant_covariance") if numeric else ("means", "threshold")
    tensors, labels = dict(zip((*_FIELDS, *extra), parts, strict=True)), targets.names
    if not numeric:
        labels = tuple(in_order(labels))
        order = list(map(targets.names.index, labels))
        tensors |= {n: tensors[n][:, :, order] for n in ("weight", "bias", "constant", *extra)}
    *others, probe = (
        LinearProbe(
            labels,
            **{
                name: values[:, p].reshape(features.shape[1:-1] + values.shape[2:]).contiguous()
                for name, values in tensors.items()
            },
        )
        for p in range(len(cv.tune))
    )
    sizes = torch.tensor([fold.stop - fold.start for fold in cv.folds])
    return FittedProbes(
        probe, tuple(others), torch.repeat_interleave(sizes)[cv.order.cpu().argsort()]
    )


def _frozen_tensors(cv: CrossValidation, fpr: float, x: Chunk) -> list[Tensor]:
    """A `LinearProbe`'s tensors, each shaped [cell, probe, ...]."""
    null, scaled = fitting.constant_null(cv), standardise(cv, x)
    scores = fitting.candidate_scores(cv, scaled.values)
    fit, useful = fitting.calibrate(cv, null, scores, scaled.doubt)
    assert fit.readout is not None
    candidates = [fitting.candidate_weights(cv, scaled.values, p) for p in range(len(cv.tune))]
    weight = fit.readout.apply(torch.stack(candidates, 2)) * useful[..., None, None]
    # A candidate scores an example's distance from the mean of those that it was fitted on.
    middle = cv.tune / cv.tune.sum(1, keepdim=True) @ scaled.values
    constant = null.fit.expected[..., 0].expand_as(fit.readout.bias)
    bias = fit.readout.bias.where(useful[..., None], constant if cv.numeric else constant.log())
    bias = bias - (weight @ middle[..., None])[..., 0]
    weight = weight * scaled.scale[:, None]
    if cv.numeric:
        weight = weight * cv.scale[:, None]
        bias, constant = (values * cv.scale + cv.offset for values in (bias, constant))
        assert fit.covariance is not None and null.fit.covariance is not None
        own = fit.covariance.where(useful[..., None, None], null.fit.covariance)
        both = torch.broadcast_tensors(own, null.fit.covariance)
        extra = [covariance * cv.scale.outer(cv.scale) for covariance in both]
    else:
        # Adding one value to every label's logit changes no probability, so centre them.
        weight, bias = (values - values.mean(2, keepdim=True) for values in (weight, bias))
        members = cv.targets.T * cv.tune[:, None]
        members = members / members.sum(2, keepdim=True)
        logits = fit.readout.apply(scores) + fit.readout.bias[..., None]
        threshold = _threshold(cv, logits, fpr).where(useful[..., None], torch.inf)
        extra = [(members @ x[:, None, cv.order].double()).float(), threshold]
    # The bias makes up for the rounded weights, which matters where activations lie far from 0.
    weight = weight.float()
    bias = bias - (weight.double() @ scaled.mean[..., None])[..., 0]
    centre, metric, reach = (part.expand(-1, len(cv.tune), -1) for part in scaled.limit)
    doubt = bias.new_full(bias.shape[:2], 0.5 / cv.units)
    outlier_doubt = scaled.outlier_doubt[:, 0].expand_as(doubt)
    limit = [centre.float(), metric.float(), reach[..., 0], outlier_doubt]
    return [weight, bias.float(), constant, doubt, *limit, *extra]


def _threshold(
    cv: CrossValidation, logits: Float[Tensor, "cell probe label example"], fpr: float
) -> Float[Tensor, "cell probe label"]:
    """The log odds that a new negative exceeds with a chance of `fpr`, or else the highest seen."""
    negatives = (cv.tune[:, None] * (1 - cv.targets.T)).bool()
    place = (fpr * (negatives.sum(-1) + 1).double()).long().clamp(min=1)
    return highest(log_odds(logits.mT).mT, negatives, place)[..., 0]
