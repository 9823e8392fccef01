"""`lens`: what would the model say from here? An example's score is read off the activation."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
import xarray as xr

from mechprobe.analyses.analysis import Analysis
from mechprobe.analyses.attention import with_patterns
from mechprobe.analyses.lens.reading import LensReading, Wanted
from mechprobe.analyses.patching.pairs import never_part
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.engine.metrics import LogitDiff
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST, PositionsLike
from mechprobe.locations.sites import STREAM
from mechprobe.models.loading.load import ModelSource
from mechprobe.prompts.answers import alias_ids, answer_ids, contrast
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
    definition="The log-probability of the answer's first token, if the model stopped there.",
)
LOGIT = Measure(
    "logit",
    "nats",
    "Direct contribution to the answer",
    two_sided=True,
    definition="What a component adds directly to the answer's logit, less the mean of all logits.",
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
        _wanted(setup)

    def run(self, study: Study) -> xr.Dataset:
        wanted = _wanted(study)
        read = LensReading(study, wanted)
        score = LOGIT_DIFF if wanted.metric else LOG_PROB if read.ranks is not None else LOGIT
        result = self.result(study, score, read.scores, notes=_notes(study, wanted, read))
        by_position = ("example", "position")
        result["total"] = by_position, read.total.double().numpy()
        if read.ranks is None:
            result["embedding"] = by_position, read.embedding.double().numpy()
            result["bias"] = "example", read.bias.double().numpy()
        else:
            result["p_value"] = result.p_value * np.nan  # Zero is no chance level here.
            result["rank"] = result.low.dims, np.median(read.ranks.double().numpy(), 0)
            result["pointwise_rank"] = result.pointwise.dims, read.ranks.int().numpy()
        return with_patterns(result, study, study.located, range(len(study.task)))


def _wanted(setup: Setup) -> Wanted:
    """The tokens to read, for each example."""
    task, tokenizer = setup.task, setup.tokenizer
    answers = answer_ids(setup.prompts, tokenizer, setup.cfg)
    if not any(task.rivals or ()):
        if STREAM in setup.sites and len(setup.sites) > 1:
            raise MechprobeError(
                f'Task "{task.name}" has no rivals, so resid_post gives a log-probability, which '
                "the other sites have no part of. Ask for them in a run of their own, or name the "
                "column of competing answers with --rival (rival=)."
            )
        # A bare space, as before digits, would say nothing of the answer.
        blank = [int(len(ids) > 1 and not tokenizer.decode(ids[:1]).strip()) for ids in answers]
        both = list(zip(answers, blank, strict=True))
        tokens = torch.tensor([[ids[skipped]] for ids, skipped in both])
        return Wanted([tuple(ids[:skipped]) for ids, skipped in both], tokens)
    rivals = alias_ids(setup.prompts, task.rivals, tokenizer, setup.cfg)
    if lacking := [example for example, ids in enumerate(rivals) if not ids]:
        raise MechprobeError(
            f"{task.where_all(lacking)}: the example has no rival, and others do. Give every "
            "example one, or none."
        )
    contrasts = list(map(contrast, answers, rivals))
    if bad := [example for example, each in enumerate(contrasts) if each is None]:
        reason = never_part(setup, answers[bad[0]], rivals[bad[0]])
        raise MechprobeError(f"{task.where_all(bad)}: {reason}")
    metric = LogitDiff(list(filter(None, contrasts)))
    return Wanted(metric.appended, metric.tokens, metric)


def _notes(study: Study, wanted: Wanted, read: LensReading) -> list[str]:
    notes = []
    if later := sum(map(bool, wanted.shared)):
        what = "the answer and its rival begin alike" if wanted.metric else "a space comes first"
        notes.append(
            f"In {later:,} of {len(study.task):,} examples {what}. That token is appended, and "
            "stands in for the prompt's last."
        )
    if read.scores.isnan().any():
        notes.append(
            "Heads and neurons have no score where an edit changes the output that they would add "
            "up to."
        )
    if study.sites != [STREAM] and study.model.caps_logits:
        notes.append("This model caps its logits. Contributions add up to the logits before that.")
    return notes
