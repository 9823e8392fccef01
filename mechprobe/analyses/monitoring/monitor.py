"""`monitor`: a kept probe's score at every token."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechprobe.analyses.analysis import Cost, result_bytes
from mechprobe.analyses.probing.detecting import Detecting
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.analyses.transfer.frozen import KeptProbe, Probes
from mechprobe.analyses.transfer.matching import (
    LEFT_OUT,
    NEW,
    Folds,
    check_width,
    folds_of_prompts,
    other_model,
)
from mechprobe.edits.edit import held_out
from mechprobe.engine.batches import make_batch
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import LayersLike, SitesLike
from mechprobe.locations.positions import ALL, LAST, PositionsLike, as_positions, spans_in
from mechprobe.locations.sites import by_cell, hook_name, site_shape
from mechprobe.models.loading.load import ModelSource
from mechprobe.prompts.positions import Located, locate
from mechprobe.results.measures import Measure
from mechprobe.results.schema import NAMED_ROLES, Axis, as_column, with_attributes, with_sentences
from mechprobe.stats.groups import encode_groups
from mechprobe.stats.operating_point import DEFAULT_FPR
from mechprobe.stats.rates import Ranking, log_odds, mean_rate, named
from mechprobe.tasks.task import Task, check_is_task
from mechprobe.text import visible

Outputs = Float[Tensor, "token label"]


def monitor(
    probe: KeptProbe | Probes,
    model: ModelSource,
    task: Task,
    sites: SitesLike = None,
    layers: LayersLike = None,
    positions: PositionsLike = None,
    *,
    positive: str | None = None,
    fpr: float | None = None,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Score every token of every example with one kept probe.

    An example that the probe was fitted on, or that shares a group with one, is scored by a probe
    that was fitted without that group.

    Args:
        probe: What `probes.at` returns; or probes, of which `sites`, `layers` and `positions` then
            choose one.
        task: One task. It needs no labels. With the probe's, the result has rates too.
        positions: The one position that gives each example its score. The default is the probe's
            own, or the last token where the task lacks that.
        positive: The label or target that is scored. Of two labels, the default is the second.
        fpr: As in `transfer`. The other options are as in `capture`.

    Returns:
        A result, whose report colours the best and worst transcripts. `token_score` and
        `token_text` are [example, token_index], and past an example's end NaN and empty.
        `example_score` is at `positions`. A score is the log odds of `positive`, or its prediction.

    Raises:
        MechprobeError: The probe is no kept one, or is of another width than the model.

    Example:
        probes = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last")
        scores = mp.monitor(probes.at(), model, task, positive=probes.labels[0])
        print(scores.token_score[0].dropna("token_index"))
    """
    check_is_task(task)
    analysis = Monitor(
        sites,
        layers,
        positions,
        probe=probe,
        positive=positive,
        fpr=fpr,
        template=template,
        drop_unmatched=drop_unmatched,
    )
    result = analysis.suited_to([task])(model, task, edits, batch_size, progress=progress)
    for warning in other_model(analysis.probe.source.attributes, result.attrs):
        logging.getLogger(__name__).warning("Warning: %s", warning)
    return result


@dataclass(frozen=True, kw_only=True)
class Monitor(Detecting):
    """`monitor` as a value, with that function's options."""

    probe: Any
    fpr: Any = None
    positive: Any = None

    def __post_init__(self) -> None:
        if own_rate := self.fpr is None:
            vars(self).update(fpr=DEFAULT_FPR)
        super().__post_init__()
        probe = self._chosen(self.probe) if isinstance(self.probe, Probes) else self.probe
        if not isinstance(probe, KeptProbe):
            raise MechprobeError(
                f"monitor takes a kept probe first, not a {type(probe).__name__}. Give what "
                "fit_probes or load_probes returns, or one probe from its at()."
            )
        site, layer = probe.site, probe.layer
        if [*(self.sites or [site]), *(self.layers or [layer])] != [site, layer]:
            raise MechprobeError(
                f"This probe reads {site} in layer {layer}. Leave sites and layers out."
            )
        fpr = probe.source.attributes.get("fpr", self.fpr) if own_rate else self.fpr
        vars(self).update(probe=probe, sites=(site,), layers=(layer,), fpr=fpr)
        if self.positive is None and len(probe.labels) != (1 if probe.numeric else 2):
            raise MechprobeError(
                f"Name the one to score with --positive (positive=): {list(probe.labels)[:12]}."
            )
        vars(self).update(positive=self.point.positives(probe.labels)[0])

    @property
    def reads_next_token(self) -> bool:
        return False

    def suited_to(self, tasks: Sequence[Task]) -> "Monitor":
        """The same, with the probe's template if these tasks take one and none was given."""
        own = self.probe.source.attributes["template"] if all(t.evidence for t in tasks) else None
        return replace(self, template=self.template or own or None)

    def options(self) -> dict[str, Any]:
        probes, digest = self.probe.source, hashlib.sha256()
        for each in (probes.stacked, *probes.training.by_fold):
            for tensor in each[self.probe.cell].tensors().values():
                digest.update(tensor.numpy().tobytes())
        own = {"probe": [digest.hexdigest(), probes.attributes["task_digest"]]}
        return super().options() | own | {"asked": self.positions}

    def check_model(self, cfg: Any) -> None:
        (site,), _ = self.of_model(cfg)
        shape = by_cell(site, np.empty(site_shape(site, cfg))).shape
        check_width(self.probe.source, cfg.model_name, shape)

    def check(self, setup: Setup) -> None:
        self._located(setup)

    def cost(self, setup: Setup) -> Cost:
        tokens = sum(setup.prompts.lengths)
        return Cost(tokens, 0, result_bytes(1, len(setup.task)) + 64 * tokens)

    def run(self, study: Study) -> xr.Dataset:
        """The first `subset` is all the examples, and each of the others is a label."""
        probe, task, located = self.probe, study.task, self._located(study)
        about = probe.source.attributes
        folds = folds_of_prompts(probe.source, study.prompts, held_out(task, study.edits))
        outputs, column = _outputs(study, probe, folds), probe.labels.index(self.positive)
        ranges = located.ranges[:, 0]
        # The probe is linear, so this is what it gives for the span's mean activation.
        pooled = torch.stack([x[a:b].mean(0) for x, (a, b) in zip(outputs, ranges, strict=True)])
        scores, *by_token = (
            (x if probe.numeric else log_odds(x))[:, column] for x in (pooled, *outputs)
        )

        names = list(dict.fromkeys(task.labels))
        within = np.array([[True, *(label == n for n in names)] for label in task.labels or [""]])
        kind = "Prediction" if probe.numeric else "Log odds"
        name, title = kind.lower().replace(" ", "_"), f'{kind} of "{self.positive}"'
        centre = float(probe.constant[column]) if probe.numeric else 0
        result = self.result(
            study,
            Measure(name, "", title, two_sided=True, centre=centre),
            torch.tensor(np.where(within, scores[:, None].numpy(), np.nan)),
            [Axis("subset", ["(all)", *names], "Label")],
            values={"p_value": np.full(1 + len(names), np.nan)},  # There is no chance level.
            positive=self.positive,
            positions=located.tokens[0],
            probe=f"{probe.site} layer {probe.layer}",
            fitted_on=about["task"],
            fitted_at=probe.source.tokens[probe.cell[2]],
            notes=_overlap(folds, about["task"]),
        )
        result = with_sentences(result, warnings=other_model(about, result.attrs))
        texts = np.full((len(task), max(study.prompts.lengths)), "", object)
        for row, pieces in zip(texts, study.prompts.pieces, strict=True):
            row[: len(pieces)] = as_column(pieces)
        dims = ("example", "token_index")
        result = result.assign(
            example_score=("example", scores.numpy()),
            token_score=(dims, pad_sequence(by_token, True, torch.nan).float().numpy()),
            token_text=(dims, texts),
        ).assign_coords(out_of_fold=("example", folds >= 0))
        if probe.numeric and self.positive in task.targets:
            result["example_target"] = ("example", list(task.targets[self.positive]))
        as_fitted = located.tokens == [result.fitted_at] or located.numbers == [self._own(study)]
        return self._with_rates(result, study, folds, as_fitted)

    def _chosen(self, probes: Probes) -> KeptProbe:
        """Where they have one position, `positions` only says where to read."""
        asked = self.sites, self.layers, self.positions if len(probes.tokens) > 1 else None
        ones: list[Any] = [(own,) if isinstance(own, str) else own or (None,) for own in asked]
        if any(own[1:] for own in ones):
            raise MechprobeError("A monitor is one probe. Give one site, layer and position.")
        return probes.at(*(own[0] for own in ones))

    def _own(self, setup: Setup) -> str | int | None:
        """The probe's position, if this task has it."""
        probes, place, prompts = self.probe.source, self.probe.cell[2], setup.prompts
        if probes.roles[place] in NAMED_ROLES:
            name = probes.tokens[place]
            numbered = name.lstrip("-").isdigit()
            has = numbered or all(all(prompts.spans.get(span, [None])) for span in spans_in(name))
            return name if has else None
        same = prompts.question and setup.task.shared_question == probes.attributes["question"]
        return probes.positions[place] if same and probes.attributes["positions"] != ALL else None

    def _located(self, setup: Setup) -> Located:
        own = self._own(setup)
        located = locate(
            setup.prompts, self.positions or as_positions(LAST if own is None else own)
        )
        if len(located.numbers) != 1:
            raise MechprobeError(
                "A monitor scores every token, and each example at one position. Give one, such as "
                "last or a span, or leave positions out."
            )
        return located

    def _with_rates(
        self, result: xr.Dataset, study: Study, folds: Folds, as_fitted: bool
    ) -> xr.Dataset:
        """AUROC and recall; and at the probe's own position, the rates at its threshold."""
        probe, labels, rows = self.probe, np.array(study.task.labels), folds != LEFT_OUT
        if probe.numeric or not len(labels) or not set(labels) <= set(probe.labels):
            return result
        members = torch.from_numpy(labels == self.positive)[None, rows]
        if members.all() or not members.any():
            return result
        groups = encode_groups(study.groups, len(rows))[rows]
        scores = torch.from_numpy(result.example_score.values)[None, rows]
        ranking = Ranking(members, groups, torch.from_numpy(folds[rows]), self.fpr)
        widening = 1 + float((folds[rows] != NEW).mean())
        rates = {
            "auroc": ranking.auroc(scores, widening),
            "recall": ranking.recall(scores, widening),
        }
        if as_fitted and probe.threshold is not None:
            column = probe.labels.index(self.positive)
            limits = [probe.without(fold).threshold[column] for fold in folds[rows]]
            flagged = scores > torch.stack(limits)
            for name, among in (("fixed_recall", members), ("fixed_fpr", ~members)):
                rates[name] = mean_rate(flagged, among, groups)
        found = {n: float(v) for name, rate in rates.items() for n, v in named(name, rate).items()}
        notes = self.point.shortage(int((~members).sum()), "to measure recall")
        return with_sentences(with_attributes(result.assign(found), fpr=self.fpr), notes=notes)


@torch.no_grad()
def _outputs(study: Study, probe: KeptProbe, folds: Folds) -> list[Outputs]:
    """Each example's logits or predictions, by its fold's probe. No activation is kept."""
    site, layer, executor = probe.site, probe.layer, study.executor
    by_fold = {fold: probe.without(fold) for fold in set(folds.tolist())}
    outputs: dict[int, Outputs] = {}

    def work(examples: list[int]) -> None:
        batch = make_batch(study.prompts, examples)

        def read(x: Float[Tensor, "batch token *feature"], hook: Any) -> None:
            x = by_cell(site, x)[(slice(None), slice(None), *probe.cell[3:])].cpu()
            for example, own, real in zip(examples, x, batch.mask, strict=True):
                outputs[example] = by_fold[folds[example]].decision_function(own[real]).double()
                if not outputs[example].isfinite().all():
                    raise MechprobeError(
                        f"{study.task.where(example)}: {hook.name} is not finite. Check the edits, "
                        "or set a wider dtype."
                    )

        executor.run(batch, [(hook_name(site, layer), read)], stop=layer + 1)

    executor.each_batch("Monitoring", work)
    return [outputs[example] for example in range(len(study.task))]


def _overlap(folds: Folds, source: str) -> list[str]:
    said = {
        f'overlap with "{visible(source)}", and were scored out of fold': folds >= 0,
        "count in no rate, since every probe or an edit was fitted on them": folds == LEFT_OUT,
    }
    return [
        f"{some.sum():,} of {len(folds):,} examples {what}."
        for what, some in said.items()
        if some.any()
    ]
