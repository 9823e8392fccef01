"""`lens`: what would the model say from here? An example's score is read off the activation."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from mechprobe.analyses.analysis import Analysis
from mechprobe.analyses.attention import with_patterns
from mechprobe.analyses.lens.reading import LensReading
from mechprobe.analyses.scoring import make_metric, opening_notes
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.engine.metrics import LogitDiff, LogProb
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST, PositionsLike
from mechprobe.locations.sites import STREAM
from mechprobe.models.loading.load import ModelSource
from mechprobe.prompts.answers import Contrast, Ids
from mechprobe.results.measures import Measure
from mechprobe.tasks.task import Task

LOGIT_DIFF = Measure(
    "logit_diff",
    "nats",
    "Logit difference",
    two_sided=True,
    definition="The answer's logit less its rival's. For resid_post it is what the model would say "
    "if it stopped there. For any other site it is what that adds directly to the final logits.",
)
LOG_PROB = Measure(
    "log_prob",
    "nats",
    "Log-probability of the answer",
    maximum=0,
    definition="The log-probability of the whole answer, if the model stopped at that layer. "
    "Before the prompt's last token, it is that of the answer's first token.",
)
LOGIT = Measure(
    "logit",
    "nats",
    "Direct contribution to the answer",
    two_sided=True,
    definition="What a component adds directly to the logits of the answer's tokens, less the "
    "mean of all logits.",
)


def lens(
    model: ModelSource,
    task: Task,
    sites: str | Iterable[str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    positions: PositionsLike = None,
    *,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Read the answer off each layer, or find what each component adds to it directly.

    `resid_post` goes through the final norm and the unembedding: the logit lens. Any other site
    gives its direct contribution, under the final norm's scale from the real run.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task, with answers, and with rivals for a logit difference.
        sites: As in `capture`, like `layers`, `edits`, `template`, `drop_unmatched`, `batch_size`,
            `memory_gb` and `progress`. The default is `resid_post`.
        positions: As in `capture`. The default is the last token.
        seed: Fixes the whole-map test.

    Returns:
        A dataset with `logit_diff`, `low`, `high` and `p_value` for each cell. For each example,
        `total` is the model's own logit difference: the sum of `embedding`, `bias`, and the
        contributions of `attn_out` and `mlp_out` in all layers. With no rivals, `resid_post` gives
        the answer's `log_prob` and median `rank`, and the other sites their part of its `logit`.

    Raises:
        MechprobeError: An example has no answer, or its rival equals or starts its answer.

    Example:
        mp.lens(model, task).log_prob
    """
    analysis = Lens(
        sites, layers, positions, template=template, drop_unmatched=drop_unmatched, seed=seed
    )
    return analysis(model, task, edits, batch_size, memory_gb, progress)


@dataclass(frozen=True, kw_only=True)
class Lens(Analysis):
    """`lens` as a value, with that function's options."""

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(sites=self.sites or (STREAM,), positions=self.positions or LAST)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        _metric(setup)

    def run(self, study: Study) -> xr.Dataset:
        metric, ends = _metric(study), torch.tensor(study.prompts.lengths)[:, None]
        # Appended tokens follow the last token alone. Elsewhere, one token stands for an answer.
        whole = (study.located.ranges[..., 0] == ends - 1).all(0) | (not any(metric.appended))
        parts = [(metric, whole), (_single_tokens(metric, study), ~whole)]
        reads = [LensReading(study, m, at.nonzero()[:, 0].tolist()) for m, at in parts if at.any()]
        order = (~whole).int().argsort(stable=True).argsort()

        def joined(name: str, dim: int) -> Tensor:
            found = [getattr(read, name) for read in reads]
            return torch.cat(found, dim).index_select(dim, order) if found[1:] else found[0]

        scores, ranked = joined("scores", 3), reads[0].ranks is not None
        score = LOG_PROB if ranked else LOGIT if isinstance(metric, LogProb) else LOGIT_DIFF
        notes = _notes(study, metric, scores)
        result = self.result(study, score, scores, notes=notes, join=study.answers.join)
        by_position = ("example", "position")
        result["total"] = by_position, joined("total", 1).double().numpy()
        if ranked:
            ranks = joined("ranks", 3)
            result["p_value"] = result.p_value * np.nan  # Zero is no chance level here.
            result["rank"] = result.low.dims, np.median(ranks.double().numpy(), 0)
            result["pointwise_rank"] = result.pointwise.dims, ranks.int().numpy()
        else:
            result["embedding"] = by_position, joined("embedding", 1).double().numpy()
            bias = joined("bias", 1).double().numpy()
            varies = not np.allclose(bias, bias[:, :1], atol=1e-6)
            result["bias"] = (by_position, bias) if varies else ("example", bias[:, 0])
        return with_patterns(result, study, study.located, range(len(study.task)))


def _metric(setup: Setup) -> LogitDiff:
    task, answers = setup.task, setup.answers
    metric = make_metric(None, setup, range(len(task)), answers.own, answers.rivals)
    if isinstance(metric, LogProb) and STREAM in setup.sites and len(setup.sites) > 1:
        raise MechprobeError(
            f'Task "{task.name}" has no rivals, so resid_post gives a log-probability, which '
            "the other sites have no part of. Ask for them in a run of their own, or name the "
            "column of competing answers with --rival (rival=)."
        )
    return cast(LogitDiff, metric)


def _single_tokens(metric: LogitDiff, setup: Setup) -> LogitDiff:
    """Of each alias: the token at which it parts from the rival, or its first that isn't blank."""

    def telling(alias: Ids) -> int:
        if not isinstance(metric, LogProb):
            return alias[-1]
        return next((t for t in alias[:-1] if setup.tokenizer.decode([t]).strip()), alias[-1])

    sides = [
        [tuple({(telling(alias),): 0 for alias in side}) for side in (each.answers, each.rivals)]
        for each in metric.contrasts
    ]
    if isinstance(metric, LogProb):
        return LogProb([answers for answers, _ in sides])
    return LogitDiff([Contrast((), *both) for both in sides])


def _notes(study: Study, metric: LogitDiff, scores: Tensor) -> list[str]:
    notes = [*study.answers.notes, *opening_notes(metric, "examples")]
    if scores.isnan().any():
        notes.append(
            "Heads and neurons have no score where an edit changes the output that they would add "
            "up to."
        )
    if study.sites != [STREAM] and study.model.caps_logits:
        notes.append("This model caps its logits. Contributions add up to the logits before that.")
    return notes
