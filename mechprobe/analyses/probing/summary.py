"""What a probe's map says: is it held, is it more than the text, and is it used?"""

from dataclasses import replace
from functools import cached_property

import numpy as np
import xarray as xr

from mechprobe.analyses.erasure.summary import erasure_charts, used_by_erasure
from mechprobe.analyses.patching.summary import PatchSummary
from mechprobe.results.cells import Cell, last_index, ranked
from mechprobe.results.measures import LABEL_SHARE, VERDICT, WHY_UNCLEAR
from mechprobe.results.reading import (
    Column,
    columns,
    control_map,
    controls,
    measure_of,
    part,
    passing,
)
from mechprobe.results.schema import attribute
from mechprobe.summaries.figures import Charts, Maps, Scatter
from mechprobe.summaries.phrases import TEST, along, count_passing, estimate, fit, interval, region
from mechprobe.summaries.summary import NOT_SHOWN, NOT_TESTED, UNCLEAR, USED, YES, Answer, Summary
from mechprobe.text import joined, plural, visible

HELD, MORE = "Is it held?", "Is it more than the text?"
_BASELINES = {
    "bag_of_tokens": "a bag of tokens",
    "prompt_length": "the prompt's length",
    "token_identity": "the token that is read",
}
BEYOND = {"beyond_tokens": "the bag of tokens", "beyond_baselines": "the baselines"}
_CONTROLS = {
    "shuffled_labels": "shuffled labels",
    "random_weights": "random weights",
    "beyond_tokens": "bits beyond the bag of tokens",
    "token_identity": "the token that is read",
}
# From this many cells that tie, the answer names their region and no winner.
_REGION = 4
_MOST_SCATTERS = 8
_RATES = ("auroc", "recall", "fixed_recall", "fixed_fpr")


class ProbeSummary(Summary):
    analysis = "probe"

    def ask(self) -> list[Answer]:
        """Where patching has tested use, that answer comes first."""
        result = self.result
        found = [_held(result), _more_than_text(result)]
        erased = [used_by_erasure(result)] if "erased_layer" in result.dims else []
        if self.patching is None:
            text = "A probe can read what the model ignores. --patch (patch=True) tests it."
            return found + (erased or [Answer(USED, NOT_TESTED, text)])
        used = self._used(*self.patching.ask())
        more = [line for answer in erased for line in (answer.text, *answer.details)]
        return [replace(used, details=[*used.details, *self._verdicts(), *more]), *found]

    def figures(self) -> dict[str, Maps | Charts]:
        result, found = self.result, super().figures()
        if self.patching is not None:
            used = "share" if self.patching.distinguishes else self.patching.score.name
            maps = {"Held": "bits", "Used": f"patch_{used}", "Verdict": "verdict"}
            found = {"held_and_used": Maps("Held beside used", maps)} | found
        if "erased_layer" in result.dims:
            found["usage"] = erasure_charts(result)
        return found | prediction_figures(result, self.leading_cell)

    def curves(self) -> Charts:
        own = super().curves()
        patched = self.patching.curves().panels if self.patching else []
        return replace(own, panels=[*own.panels, *patched])

    def marks(self, column: str) -> tuple[xr.DataArray, str] | None:
        if self.patching and column == "patch_share":
            return self.patching.marks("share")
        return super().marks(column)

    def untested(self) -> list[str]:
        """With no control at all, an answer says so."""
        result, found = self.result, super().untested()
        done = {*controls(result), *(result.baseline.values if "baseline" in result.dims else ())}
        done |= {"beyond_tokens"} if "beyond_baselines" in done else set()
        if done and (left := [title for name, title in _CONTROLS.items() if name not in done]):
            found.append(f"{joined(left)} (--controls)")
        return found

    def approximations(self) -> list[str]:
        return self.patching.approximations() if self.patching else []

    def method(self) -> str:
        return ""

    def extras(self) -> list[str]:
        result, found = self.result, super().extras()
        found += ["controls"] if controls(result) or "baseline" in result.dims else []
        found += ["patching"] if self.patching else []
        if "erased_layer" in result.dims:
            onward = attribute(result, "erasure")["onward"]
            found.append("erasure test, onward" if onward else "erasure test")
        return found

    @property
    def caveat(self) -> str:
        doubts = [answer for answer in self.answers if answer.verdict != YES]
        main = next((answer for answer in doubts if answer.verdict != NOT_TESTED), None)
        return " ".join(str(answer) if answer is main else answer.brief for answer in doubts)

    @cached_property
    def patching(self) -> PatchSummary | None:
        """The summary of the patching that was done beside the probes, if any was."""
        if "patch_share" not in self.result:
            return None
        measures = (column.measure for column in columns(self.result).values())
        score = next(measure for measure in measures if measure.interval == "patch_")
        score = replace(score, name=score.name.removeprefix("patch_"))
        return PatchSummary(part(self.result, "patch_", score))

    @cached_property
    def columns(self) -> dict[str, Column]:
        found = columns(self.result)
        if self.patching and not self.patching.distinguishes:
            return {n: found[n] for n in found if not n.startswith(("patch_share", "verdict"))}
        if not self.result.attrs.get("labels_differ", True):
            del found["verdict"]
        return found

    @cached_property
    def opening_cell(self) -> Cell:
        if not (self.patching and self.patching.leading):
            return self.leading_cell
        where = self.patching.opening_cell.where
        return ranked(self.result.sel({axis: [at] for axis, at in where.items()}), 1)[0]

    def _used(self, whole: Answer) -> Answer:
        """That the answer depends on a cell is not enough: it must be on the label there."""
        result, details = self.result, [whole.text, *whole.details]
        if not result.attrs.get("labels_differ", True):
            text = (
                "No pair of prompts differs in its label, so patching says nothing of the label, "
                "and there are no verdicts. Add twins that differ in both label and answer."
            )
            return Answer(USED, NOT_TESTED, text, details)
        if whole.verdict != YES or LABEL_SHARE.name not in result:
            return whole
        if not (both := result.verdict == "held_and_used").any():
            text = (
                "The answer depends on some cells, but in none is the label both held and shown "
                "to move the answer when its own direction is swapped."
            )
            return Answer(USED, NOT_SHOWN, text, details)
        most = result.label_share.where(both).max()
        text = f"The label's own direction moves the answer in {plural(int(both.sum()), 'cell')}"
        return replace(whole, text=f"{whole.text} {text}, with a share of up to {most:z.0%}.")

    def _verdicts(self) -> list[str]:
        result = self.result
        if "verdict" not in self.columns or self.patching is None:
            return []
        counts = (
            f"{int((result.verdict == name).sum()):,} {title}"
            for name, (title, _) in VERDICT.categories.items()
        )
        lines = [f"The cells' verdicts: {', '.join(counts)}."]
        reasons = [
            f"{count:,} where {title}"
            for name, (title, _) in WHY_UNCLEAR.categories.items()
            if (count := int(np.sum(result.get(WHY_UNCLEAR.name, "") == name)))
        ]
        lines += [f"Unclear are {'; '.join(reasons)}."] if reasons else []
        if np.any(result.get(WHY_UNCLEAR.name, "") == "few_groups"):
            least = result.attrs["groups_for_unused"]
            lines.append(f"To be called unused, a cell needs {least} groups: patch more pairs.")
        share, low, high = (
            result.attrs.get(f"held_only_{n}", np.nan) for n in ("share", "low", "high")
        )
        if np.isfinite(share):
            within = f" ({interval(low, high, 'z.0%')})" if np.isfinite(low) else ""
            lines.append(f"Together, the held-only cells have a share of {share:z.0%}{within}.")
            if np.any((result.verdict == "held_only") & self.patching.used):
                lines[-1] += " That leaves out those that move the answer by something else."
        return lines


def control_title(name: str) -> str:
    """A control in words."""
    return f"bits beyond {BEYOND[name]}" if name in BEYOND else f"control: {name.replace('_', ' ')}"


def about_control(summary: Summary, name: str) -> tuple[list[str], str]:
    """The headings and the small print of a control's figure, which could pass for the model's."""
    task, setting = summary.headings("calibrated" if name in BEYOND else "")
    caveat = f"This is a control with {name.replace('_', ' ')}, and not the model's own map."
    if name in BEYOND:
        caveat = f"These are the bits that a cell adds to {BEYOND[name]}, not all that it holds."
    return [task, f"{setting} · {control_title(name)}"], caveat


def prediction_figures(result: xr.Dataset, cell: Cell) -> dict[str, Charts]:
    """Predicted against true for each numeric target; for two, also each against the other."""
    if not ("predicted" in result and "truth" in result.coords and "r2" in result):
        return {}
    at = result.sel(cell.where)
    truth, predicted = (at[n].transpose("target", "example").values for n in ("truth", "predicted"))
    scored = np.isfinite(predicted).all(0)
    truth, predicted = truth[:, scored], predicted[:, scored]
    names = [visible(name) for name in result.target.values.tolist()]
    panels = [
        Scatter(f"{name}: R² {r2:z.2f}", f"True {name}", f"Predicted {name}", x, y)
        for name, r2, x, y in zip(names, at.r2.values, truth, predicted, strict=True)
    ]
    if len(names) == 2:
        # The first target runs upward, as latitude does, unless its name says otherwise.
        across = 0 if names[0].lower().startswith(("lon", "lng")) or names[0] == "x" else 1
        for kind, values in (("True", truth), ("Predicted", predicted)):
            x, y = values[across], values[1 - across]
            title = f"{kind}, coloured by true {names[across]}"
            panels.append(Scatter(title, names[across], names[1 - across], x, y, truth[across]))
    note = f"At {cell}, by probes that never saw the example. Dashed: a perfect prediction."
    if len(panels) > _MOST_SCATTERS:
        note += f" These are the first {_MOST_SCATTERS} targets."
    return {"predictions": Charts("Predicted against true", note, panels[:_MOST_SCATTERS])}


def _held(result: xr.Dataset) -> Answer:
    """Where a probe can read the label or the targets."""
    (best,), details = ranked(result, 1), _protocol(result)
    reading = f"{estimate(result, best)}{fit(result, best)}"
    if not best.passes:
        text = f"No cell passes {TEST}. More examples may find what these didn't."
        chance = f"The highest estimate, at {best}, could be chance: {reading}."
        return Answer(HELD, NOT_SHOWN, text, [chance, *details])

    tied = _ties(result, best)
    if (count := int(tied.sum())) >= _REGION:
        text = f"A probe reads up to {reading}. {count:,} cells tie, in {region(result, tied)}."
    else:
        others = f"{plural(count, 'cell')} tie." if count > 1 else "No other cell ties."
        text = f"A probe reads most at {best}: {reading}."
        details[:0] = [f"{others} The best of many tends to read high."] if tied.size > 1 else []
    details[:0] = [f"{count_passing(result)} {TEST}.", *_last_token(result)]
    details += rates(result, best)
    if "shuffled_labels" in controls(result):
        if passing(shuffled := control_map(result, "shuffled_labels")).any():
            text += f" But with shuffled labels, {count_passing(shuffled)}: distrust this map"
            return Answer(HELD, UNCLEAR, f"{text} until another seed clears it.", details)
        details.append("With shuffled labels, no cell passes.")
    return Answer(HELD, YES, text, details)


def rates(result: xr.Dataset, cell: Cell) -> list[str]:
    """A probe's rates as a detector. With too few negatives, a note stands in for them."""
    if "recall" not in result or result.attrs["negatives"] * result.attrs["fpr"] < 1:
        return []
    at, parts = result.sel(cell.where), []
    for name in (name for name in _RATES if name in at and np.isfinite(at[name])):
        measure = measure_of(result, name)
        form = f".{measure.decimals or 0}%" if measure.percent else ".2f"
        value, low, high = (float(at[f"{name}{end}"]) for end in ("", "_low", "_high"))
        parts.append(f"{measure.title}: {value:{form}} ({interval(low, high, form)}).")
    return [" ".join([f"As a detector, at {cell}.", *parts])] if parts else []


def _ties(result: xr.Dataset, best: Cell) -> xr.DataArray:
    """The cells that pass and lie within the best one's interval, itself among them."""
    return passing(result) & (result.bits >= min(best.low, best.value))


def _last_token(result: xr.Dataset) -> list[str]:
    if result.sizes["position"] == 1 or (index := last_index(result)) is None:
        return []
    (last,) = ranked(end := result.isel(position=[index]), 1)
    if not last.passes:
        return ["No cell at the last token passes."]
    first, layer = end.layer.values[along(_ties(end, last), "layer")].min(), last.where["layer"]
    best = f"{last.value:z.2f} bits, at {last.where['site']}, layer {layer}"
    tie = f"; layer {first} is the first to tie" if first < layer else ""
    return [f"At the last token, the best is {best}{tie}."]


def _protocol(result: xr.Dataset) -> list[str]:
    if (protocol := result.attrs.get("protocol")) not in ("paper", "paper-code"):
        return []
    line = f"Under the {protocol} protocol, bits depend on the size of the activations."
    if controls(result) or "erased_layer" in result.dims:
        line += " Baselines, bits beyond them and erasure tests always use the calibrated probe."
    return [f"{line} Compare layers with the calibrated protocol."]


def _more_than_text(result: xr.Dataset) -> Answer:
    """Yes only if the best cell is clear of every baseline and of random weights, and adds bits."""
    (best,), told, details, signs = ranked(result, 1), [], [], []
    if "baseline" in result.dims:
        bits = result.baseline_bits.to_series()
        name = _BASELINES.get(bits.idxmax(), f'"{visible(str(bits.idxmax()))}"')
        signs.append(best.low > bits.max())
        told.append(f"On its own, {name} gives {bits.max():z.2f} bits.")
    for name in (name for name in controls(result) if name in BEYOND):
        (most,) = ranked(control_map(result, name), 1)
        signs.append(most.passes)
        adds = f"the best adds {most.value:z.2f} bits ({interval(most.low, most.high)})"
        told.append(
            f"Of the cells, {adds} to {BEYOND[name]}."
            if most.passes
            else f"No cell is shown to add anything to {BEYOND[name]}."
        )
    verdict = (YES if all(signs) else UNCLEAR) if best.passes and any(signs) else NOT_SHOWN
    # An embedding passes the other controls wherever the label belongs to the token that is read.
    if (
        verdict == YES
        and result.attrs.get("prompt")
        and "token_identity" not in result.get("baseline", ())
    ):
        verdict = UNCLEAR
        told.append("The token that is read may give as much: the control token_identity tests it.")
    if not signs:
        verdict = NOT_TESTED
        told = ["The wording alone may account for any bits. --controls (controls=True) tests it."]
    if "random_weights" in controls(result):
        (most,) = ranked(untrained := control_map(result, "random_weights"), 1)
        reads = f"the highest reads {most.value:z.2f} bits"
        details.append(f"With random weights, {count_passing(untrained)}, and {reads}.")
        if most.passes and most.value >= best.low:
            verdict = UNCLEAR if verdict == YES else verdict
            told.append(f"A model with random weights gives {most.value:z.2f} bits too.")
    return Answer(MORE, verdict, " ".join(told), details)
