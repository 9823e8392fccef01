"""The analyses' commands. A new option is one more field, and a new analysis one more class."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from tyro.conf import FlagConversionOff, OmitArgPrefixes

import mechprobe as mp
from mechprobe.arguments import several
from mechprobe.cli.command import Command, warn_of
from mechprobe.cli.flags import Where, flag, given_flags, read_metric
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST
from mechprobe.locations.spans import QUESTION
from mechprobe.probes.protocols import check_protocol
from mechprobe.stats.operating_point import DEFAULT_FPR

if TYPE_CHECKING:
    from mechprobe.sweeps.outcome import Sweep

# Flags of probe that reach the analysis in another form, or not at all.
_OWN = ("only_controls", "false_answer", "patch_method", "test", "erase", "keep_activations")
_WITHOUT_MODEL = {"tasks", "out", "protocol", "seed", "controls", "only_controls", "memory_gb"}
_WITHOUT_MODEL |= {"fpr", "positive"}


@dataclass(frozen=True, kw_only=True)
class Probe(Command):
    """Map the bits of each task's label by site, layer and token. Does only what is missing.

    In place of tasks it takes kept activations (.safetensors), and probes them with no model.
    """

    name = "probe"
    where: OmitArgPrefixes[Where] = Where()
    # Any of calibrated, paper and paper-code. One capture serves them all.
    protocol: tuple[str, ...] = ("calibrated",)
    # Add shuffled labels, random weights, a bag of tokens, prompt length and the token itself.
    controls: bool = False
    # Add just these: shuffled_labels, random_weights, beyond_tokens, bag_of_tokens, prompt_length,
    # token_identity.
    only_controls: tuple[str, ...] = ()
    # One for each task. Also map the task with this in place of its true answer. If that reads the
    # same, the map shows which word was named, and not whether it is true.
    false_answer: tuple[str, ...] = ()
    patch: bool = False  # Also patch each cell with its twin's activation, and say if it is used.
    # screened, the default, measures the cells that a gradient says could matter; exact, all.
    patch_method: Literal["screened", "exact"] | None = None
    max_pairs: int | None = None  # Patch at most this many pairs. The default is 60.
    test: tuple[str, ...] = ()  # Also test the frozen probes on these files, read in the same way.
    erase: bool = False  # Test whether the model uses the label, by erasing it at six layers.
    erase_layers: str | None = None  # Erase at these layers instead, such as 4,8,12.
    erase_onward: bool = False  # Erase from each layer to the last.
    # The tokens to erase at, as in --positions. The default is the question, or the last token
    # where there is none. all takes in the evidence and the answer.
    erase_positions: str | None = None
    fpr: float = DEFAULT_FPR  # The share of false positives at which recall is measured.
    # The label whose AUROC and recall are given. Of two, the default is the second in sorted order.
    # Of more, it is the mean over all.
    positive: str | None = None
    keep_activations: bool = False  # Save each capture in the output folder.

    def read(self) -> "list[mp.ProbeTask]":
        tasks, answers = super().read(), self.false_answer
        if answers and len(answers) != len(tasks):
            raise MechprobeError(
                f"--false-answer takes one answer for each task, and got {len(answers)} for "
                f"{len(tasks)}. Give them in the tasks' order, or pick tasks with --task."
            )
        return [*tasks, *map(mp.tasks.with_false_answer, tasks, answers)]

    def analyses(self, tasks: "Sequence[mp.ProbeTask]") -> "list[mp.Analysis]":
        """A probe for each protocol, and a transfer to each tested task."""
        from mechprobe.analyses.study import Scope
        from mechprobe.analyses.transfer.fit import PROTOCOL

        options = {name: v for name, v in self.options().items() if not name.startswith(_OWN)}
        options["controls"] = self.only_controls or self.controls
        options["patch"] = self.patch_method or self.patch or self.max_pairs is not None
        layers, at, onward = self.erase_layers, self.erase_positions, self.erase_onward
        if self.erase or onward or layers is not None or at not in (None, QUESTION):
            at = at or (LAST if any(task.prompts for task in tasks) else QUESTION)
            options["usage"] = mp.Erase(layers=layers, positions=at, onward=onward, seed=self.seed)
        protocols = several("--protocol", self.protocol)
        analyses = [mp.Probe(**options | {"protocol": name}) for name in protocols]

        if self.test and PROTOCOL not in protocols:
            raise MechprobeError(f"--test needs --protocol {PROTOCOL}.")
        warn_of(tested := [task for source in self.test for task in self.reading.read(source)])
        shared = {f.name: options[f.name] for f in dataclasses.fields(Scope) if f.name in options}
        shared |= {"seed": self.seed, "fpr": self.fpr, "positive": self.positive}
        return [*analyses, *(mp.Transfer(**shared, test=task) for task in tested)]

    def run(self) -> int:
        for name in self.protocol:
            check_protocol(name)
        if not any(kept := [name.endswith(".safetensors") for name in self.tasks]):
            return super().run()
        if not all(kept):
            raise MechprobeError("Give task files or kept activations, not both in one command.")
        for name, value in given_flags(self).items():
            if name not in _WITHOUT_MODEL and (name, value) != ("positions", QUESTION):
                raise MechprobeError(
                    f"Kept activations are probed as they were captured, so {flag(name)} doesn't "
                    "apply. They take --protocol, --seed, --controls, --fpr, --positive "
                    "and --memory-gb."
                )

        from mechprobe.cli.output import print_warnings
        from mechprobe.sweeps.saved_activations import probe_saved

        files, memory_gb = list(map(Path, self.tasks)), self.sweeping.memory_gb
        done = probe_saved(files, self.out, self.analyses(()), memory_gb, self.line())
        print_warnings(done)
        return self.show(done)


@dataclass(frozen=True, kw_only=True)
class Patch(Command):
    """Map how much the answer depends on each site, layer and token, by swapping in a twin's."""

    name = "patch"
    where: OmitArgPrefixes[Where] = Where()
    # screened estimates every cell by gradient, and measures those that could matter.
    method: Literal["exact", "screened"] = "exact"
    # Such as 0:1,1:0, each a donor and a recipient by example number from 0. By default, examples
    # of one group with different answers are paired, in both directions.
    pairs: str | None = None
    max_pairs: int | None = None  # Take at most this many pairs, spread over the groups.
    # logit_diff, prob_diff, log_prob, kl, or a function of yours as FILE.py:NAME. The default is
    # logit_diff, or log_prob where the answer has no rival.
    metric: str | None = None
    mode: Literal["denoising", "noising"] = "denoising"  # noising makes --corrupted the donor.
    # Swap only a subspace: any of mean, probe, learned and random, and a .npy file of vectors.
    along: tuple[str, ...] = ()
    together: bool = False  # Patch all positions at once. With --positions all: every token.
    # Spans, question or last. At each, a head sees the donor's keys and values there alone.
    sources: tuple[str, ...] = ()
    window: int = 1  # Patch this many layers at once, centred on each.
    # A span. In place of pairs, each prompt is the donor for itself with noise on those tokens.
    noise: str | None = None
    draws: int = 10  # Average over this many draws of the noise.

    def options(self) -> dict[str, Any]:
        pairs = None if self.pairs is None else _pairs(self.pairs)
        along = [_direction(name) for name in self.along]
        read = {"pairs": pairs, "metric": read_metric(self.metric)}
        return super().options() | read | {"along": along if along[1:] else (along or [None])[0]}


@dataclass(frozen=True, kw_only=True)
class Knockout(Command):
    """Block attention from a position to a span, layer by layer, and map what the answer loses."""

    name = "knockout"
    layers: str | None = None  # Such as 0-9,20. The default is all.
    positions: str | None = None  # The tokens that attend, as in patch. The default is last.
    # The tokens that they can't attend to: spans, question or last. The default is each span.
    sources: tuple[str, ...] = ()
    window: int = 1  # Block this many layers at once, centred on each.
    metric: str | None = None  # As in patch.

    def options(self) -> dict[str, Any]:
        return super().options() | {"metric": read_metric(self.metric)}


@dataclass(frozen=True, kw_only=True)
class Circuit(Command):
    """Find the edges between heads and MLPs that are enough for the answer, and test them."""

    name = "circuit"
    # Edges in each circuit: by default 50 100 200 500. mib gives that benchmark's ten sizes.
    sizes: tuple[str, ...] = ()
    # learned fits a mask. eap-ig and eap take the edges of the largest attribution.
    method: Literal["learned", "eap-ig", "eap"] = "learned"
    # Score this circuit on all pairs: names in quotes, such as 'm0->a5.h5<q>', or a circuit.json.
    edges: tuple[str, ...] = ()
    # False leaves out the test of each edge of the smallest faithful circuit.
    test_edges: FlagConversionOff[bool] = True
    metric: str | None = None  # As in patch: logit_diff, prob_diff, log_prob, kl or your own.
    pairs: str | None = None  # As in patch, with the clean prompt first: 0:1,1:0.
    max_pairs: int | None = None  # Take at most this many pairs, spread over the groups.

    def options(self) -> dict[str, Any]:
        pairs = None if self.pairs is None else _pairs(self.pairs)
        read = {"pairs": pairs, "metric": read_metric(self.metric)}
        return super().options() | read | {"sizes": ",".join(self.sizes) or None}


@dataclass(frozen=True, kw_only=True)
class Lens(Command):
    """Read the answer off each layer, or find what each component adds to it directly.

    By default it reads resid_post at the last token. Other --sites give direct contributions.
    """

    name = "lens"
    where: OmitArgPrefixes[Where] = Where()


@dataclass(frozen=True, kw_only=True)
class Accuracy(Command):
    """Score greedy replies: how often they give the answer, its rival, and the truth."""

    name = "accuracy"
    out: Path = Path("runs/accuracy")  # Gets a folder per run, with replies.csv and accuracy.csv.
    closed_book: bool = False  # Leave the evidence out, to see whether the model knew the fact.
    max_new_tokens: int = 40  # A reply also ends with its first line.
    max_thinking_tokens: int = 1024  # The room for a model's reasoning, beside those.

    def show(self, done: "Sweep") -> int:
        from mechprobe.cli.output import print_pooled_scores

        status = super().show(done)
        print_pooled_scores(done)
        return status


@dataclass(frozen=True, kw_only=True)
class DoseResponse(Command):
    """Try --steer at several strengths, beside random vectors: its effect, damage and replies.

    The effect is on the logit difference of --answer and --rival, or else the KL divergence.
    """

    name = "dose_response"
    strengths: tuple[float, ...] = ()  # Multiples of the vector. The default is -2 to 2.
    metric: str | None = None  # As for patch.
    random: int = 5  # How many random vectors of the same norm to try.
    unrelated: str | None = None  # A file of prompts to leave alone, read in the same way.
    replies: int = 3  # For how many examples the report shows a reply at each strength.
    max_new_tokens: int = 32  # Where those replies are cut off.

    def analyses(self, tasks: "Sequence[mp.ProbeTask]") -> "list[mp.Analysis]":
        if self.editing.steer is None or self.editing.strength:
            raise MechprobeError("Give a probes file with --steer, and any --strengths to try.")
        options = self.options() | {"metric": read_metric(self.metric)}
        steer = mp.Steer(**self.editing.along(self.editing.steer))
        aside = self.reading.read(self.unrelated) if self.unrelated else [None]
        options.pop("unrelated", None)
        return [mp.DoseResponse(**options, unrelated=task, steer=steer) for task in aside]

    def edit_sets(self) -> "list[list[mp.Edit]]":
        """The analysis itself steers."""
        sets = (tuple(e for e in own if not isinstance(e, mp.Steer)) for own in super().edit_sets())
        return list(map(list, dict.fromkeys(sets)))


@dataclass(frozen=True, kw_only=True)
class Monitor(Command):
    """Score every token with a kept probe, and colour the best and worst transcripts."""

    name = "monitor"
    probe: Path  # A probes file, as fit-probes writes it. --probe-at chooses one of several.
    # The one position that gives each example its score. The default is the probe's own.
    positions: str | None = None
    positive: str | None = None  # The label to score. Of two, the default is the second.
    # The share of false positives at which recall is measured. The default is the probe's own.
    fpr: float | None = None

    def analyses(self, tasks: "Sequence[mp.ProbeTask]") -> "list[mp.Analysis]":
        options: dict[str, Any] = self.options() | {"probe": self.editing.probe(self.probe)}
        return [mp.Monitor(**options).suited_to(tasks)]

    def edit_sets(self) -> "list[list[mp.Edit]]":
        edits = self.editing.steer or self.editing.project
        at = self.editing.probe_at if edits else None
        return dataclasses.replace(self.editing, probe_at=at).edit_sets()


def _direction(name: str) -> Any:
    """A direction's name as it is, and a .npy file as its array."""
    if not name.endswith(".npy"):
        return name
    import numpy as np

    try:
        return np.load(name)
    except (OSError, ValueError, EOFError):
        raise MechprobeError(
            f"--along: {name} can't be read. Give a vector or an array [k, d], from numpy.save."
        ) from None


def _pairs(text: str) -> list[tuple[int, int]]:
    found = [re.fullmatch(r"\s*(\d{1,9}):(\d{1,9})\s*", part) for part in text.split(",")]
    if not all(found):
        raise MechprobeError(
            f"--pairs can't be {text!r}. Give DONOR:RECIPIENT as example numbers from 0, joined "
            "by commas: 0:1,1:0."
        )
    return [(int(pair[1]), int(pair[2])) for pair in found if pair]
