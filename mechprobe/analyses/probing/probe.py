"""`probe`: is the label held here? An example's score is its held-out bits."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import xarray as xr

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.analyses.capture import activation_bytes, activations_of, attention_weights
from mechprobe.analyses.erasure.erasure import Erasure
from mechprobe.analyses.patching.verdicts import patch_for_verdicts, with_verdicts
from mechprobe.analyses.probing.controls import (
    CONTROLS,
    RANDOM_WEIGHTS,
    Baselines,
    Embedding,
    add_controls,
    as_controls,
    own_baselines,
)
from mechprobe.analyses.probing.detecting import Detecting
from mechprobe.analyses.probing.estimates import Estimates
from mechprobe.analyses.probing.examples import examples_of
from mechprobe.analyses.study import Edits, Setup, Study, Twins
from mechprobe.edits.erase import Erase
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.cells import LayersLike, SitesLike
from mechprobe.locations.positions import Positions, PositionsLike
from mechprobe.locations.spans import QUESTION
from mechprobe.models.loading.from_weights import with_random_weights
from mechprobe.models.loading.load import ModelSource
from mechprobe.probes.protocols import check_protocol, estimator_name
from mechprobe.progress import stage
from mechprobe.results.activations import Activations
from mechprobe.results.schema import attribute, with_attributes, with_sentences
from mechprobe.stats.operating_point import DEFAULT_FPR
from mechprobe.tasks.task import Task


def probe(
    model: ModelSource | Activations,
    task: Task | None = None,
    sites: SitesLike = None,
    layers: LayersLike = None,
    positions: PositionsLike = None,
    *,
    protocol: str = "calibrated",
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    controls: bool | Iterable[str] = False,
    baselines: Baselines | None = None,
    patch: bool | str = False,
    max_pairs: int | None = None,
    usage: Erase | None = None,
    fpr: float = DEFAULT_FPR,
    positive: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> xr.Dataset:
    """Map how many bits of a task's label or targets each site, layer and position holds.

    Args:
        model: What `load_model` returns or takes; or activations, with no task.
        task: One task.
        protocol: `calibrated`, `paper` or `paper-code`.
        sites: As in `capture`, like `layers`, `positions`, `edits`, `template`, `drop_unmatched`,
            `batch_size` and `memory_gb`.
        controls: Add shuffled labels, a bag of tokens, prompt length, the token that is read, the
            bits beyond that bag and, given a model, random weights. Or name some, such as
            `["bag_of_tokens", "token_identity"]`.
        baselines: Your own features, by name: [example] or [example, k], or a function of one
            prompt's token ids. Each is probed alone, and the map is probed beyond them all.
        patch: Also patch each cell with its twin's activation, and give it a `verdict`: is the
            label held there, and does swapping its own direction move the answer? True screens the
            cells by gradient; `"exact"` measures them all. The default positions gain
            `twins_differ`, the place where they do.
        max_pairs: Patch at most this many pairs, spread over the groups. The default is 60.
        usage: Test whether the model uses the label, by erasing it at each of this `Erase`'s
            layers in turn. Without layers, at six.
        fpr: The share of false positives at which `recall` is measured.
        positive: The label whose `auroc` and `recall` are given. Of two, the default is the second
            in sorted order. Of more, it is the mean over all.
        seed: Fixes the splits, the controls and the placebo. An `Erase` has its own seed too.
        progress: Show progress on standard error.

    Returns:
        A dataset with `bits`, `low`, `high`, `p_value`, `accuracy`, `auroc` and `recall` for each
        cell. For numeric targets, `r2` replaces the last three. A label that is too rare to probe
        is left out, and a note counts its examples.

    Raises:
        MechprobeError: The task has too few examples, or a prompt lacks a position.

    Example:
        mp.probe(model, task, sites="resid_post", positions=["answer", "last"]).bits
    """
    analysis = Probe(
        sites,
        layers,
        positions,
        template=template,
        drop_unmatched=drop_unmatched,
        protocol=protocol,
        controls=controls,
        baselines=baselines or {},
        patch=patch,
        max_pairs=max_pairs,
        usage=usage,
        fpr=fpr,
        positive=positive,
        seed=seed,
    )
    if isinstance(model, Activations):
        given = (task, sites, layers, template, usage, patch or edits or drop_unmatched or None)
        if analysis.positions not in (None, QUESTION) or any(each is not None for each in given):
            raise MechprobeError(
                "Activations are probed as they were captured. Give the task, sites, layers, "
                "positions, edits and template to capture; patch and usage need a model."
            )
        runtime = Runtime(batch_size, memory_gb, progress)
        return analysis.of_activations(Estimates(model, analysis.seed, runtime, analysis.point))
    if task is None:
        raise MechprobeError("probe needs a task: probe(model, task), or else probe(activations).")
    return analysis(model, task, edits, batch_size, memory_gb, progress)


@dataclass(frozen=True, kw_only=True)
class Probe(Detecting):
    """`probe` as a value, with that function's options."""

    protocol: str = "calibrated"
    controls: bool | Iterable[str] = False
    baselines: Baselines = dataclasses.field(default_factory=dict)
    patch: bool | str = False
    max_pairs: int | None = None
    usage: Erase | None = None

    reads_activations: ClassVar[bool] = True
    fits_probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_protocol(self.protocol)
        vars(self).update(controls=as_controls(self.controls))
        if not hasattr(self.baselines, "items") or set(self.baselines) & set(CONTROLS):
            raise MechprobeError(
                "baselines go by names of your own. Give {name: a value per example}."
            )
        if not isinstance(self.patch, str):
            vars(self).update(patch="screened" if self.patch else "")
        if self.max_pairs is not None and self._patching is None:
            raise MechprobeError("max_pairs is for patching. Ask for that too, or leave it out.")
        if self.usage is not None and not isinstance(self.usage, Erase):
            raise MechprobeError(f"usage can't be {self.usage!r}. Give an Erase.")

    @property
    def name(self) -> str:
        return self.protocol

    @property
    def reads_next_token(self) -> bool:
        return bool(self.patch) or self.usage is not None

    @property
    def _patching(self) -> Analysis | None:
        if not self.patch:
            return None
        patching = patch_for_verdicts(self.seed, str(self.patch), self.max_pairs)
        return dataclasses.replace(patching, positions=self.positions)

    @property
    def twins(self) -> Twins | None:
        return patching.twins if (patching := self._patching) else None

    def positions_used(self) -> list[Positions]:
        return [*super().positions_used(), self.usage.positions if self.usage else None]

    def check_model(self, cfg: Any) -> None:
        super().check_model(cfg)
        if self.usage is not None:
            self.usage.check(cfg)

    def check(self, setup: Setup) -> None:
        super().check(setup)
        check_protocol(self.protocol, bool(setup.targets))
        examples_of(setup).check(self.point)
        own_baselines(self.baselines, setup.prompts.input_ids)
        if patching := self._patching:
            patching.check(setup)
        if self.usage is not None:
            Erasure(erase=self.usage).check(setup)

    def cost(self, setup: Setup) -> Cost:
        disk = super().cost(setup).disk + attention_weights(setup)
        tokens, copies = (
            sum(setup.prompts.lengths),
            int(RANDOM_WEIGHTS in as_controls(self.controls)),
        )
        erased = 0 if self.usage is None else tokens  # Every prompt runs at least once more.
        patched = patching.cost(setup) if (patching := self._patching) else Cost()
        memory = copies * activation_bytes(setup) + patched.memory
        return Cost(erased + patched.tokens, memory, disk, copies, copies * tokens)

    def inputs(self, setup: Setup) -> dict[str, Any]:
        values = own_baselines(self.baselines, setup.prompts.input_ids)
        inputs = Analysis.inputs(dataclasses.replace(self, baselines=values), setup)
        return inputs | {"estimator": estimator_name(self.protocol)}

    def run(self, study: Study) -> xr.Dataset:
        untrained, embedding = partial(self._untrained, study), study.model.hooked.W_E
        result = self.of_activations(self._estimates(study), untrained, embedding)
        if self.patch:
            result = with_verdicts(result, study, self.seed, str(self.patch), self.max_pairs)
        return result if self.usage is None else self._with_usage(result, study, self.usage)

    def of_activations(
        self,
        own: Estimates,
        random: Callable[[], Estimates] | None = None,
        embedding: Embedding | None = None,
    ) -> xr.Dataset:
        """The map of activations that are at hand. `random` gives those of random weights."""
        baselines = own_baselines(self.baselines, own.acts.input_ids)
        result = own.result(self.protocol)
        return add_controls(
            result, own, self.protocol, as_controls(self.controls), baselines, random, embedding
        )

    def _estimates(self, study: Study) -> Estimates:
        return study.once(
            ("estimates", self.seed, self.point),
            lambda: Estimates(activations_of(study), self.seed, study.runtime, self.point),
        )

    def _untrained(self, study: Study) -> Estimates:
        name = (RANDOM_WEIGHTS, self.seed)
        if name not in study.of_model:  # Drawn once, for all the tasks of a sweep.
            study.of_model[name] = with_random_weights(study.model, self.seed)
        make = partial(Study, study.of_model[name], study.task, study.edits, self, study.runtime)
        return self._estimates(study.once(name, make))

    def _with_usage(self, result: xr.Dataset, study: Study, erase: Erase) -> xr.Dataset:
        """Add an erasure test's variables, along its axis."""
        with stage("Erasure test"):
            erasure = Erasure(erase=erase, seed=self.seed)
            erased = study.once(("usage", erase, self.seed), partial(erasure.run, study))
        own = (
            erased.drop_dims("example")
            .drop_vars("p_value")
            .rename(low="used_low", high="used_high")
        )
        result = with_attributes(result.assign(own), erasure=attribute(erased, "erasure"))
        return with_sentences(result, warnings=attribute(erased, "warnings"))
