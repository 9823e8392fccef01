"""What an erasure test says: is it used?"""

import math

import numpy as np
import xarray as xr

from mechprobe.arguments import format_indices
from mechprobe.results.schema import attribute
from mechprobe.summaries.figures import PALETTE, Chart, Charts, Maps, series_of
from mechprobe.summaries.phrases import interval
from mechprobe.summaries.summary import NOT_SHOWN, UNCLEAR, USED, YES, Answer, Summary

# Above this probability of the right answer, a change in its logits barely shows.
_CEILING = 0.95


class ErasureSummary(Summary):
    analysis = "erasure"

    def ask(self) -> list[Answer]:
        return [used_by_erasure(self.result)]

    def figures(self) -> dict[str, Maps | Charts]:
        return {"usage": erasure_charts(self.result)}


def used_by_erasure(result: xr.Dataset) -> Answer:
    """Whether erasing the label harms the answer more than a placebo does, short of the end."""
    erasure, used = attribute(result, "erasure"), series_of(result, "used", "", "")
    assert used.low is not None and used.high is not None
    what, layers, onward = f"Erasing the label from {erasure['site']}", used.x, erasure["onward"]
    # Harm is certain where the label is taken out of the very vector that gives the logits.
    final = erasure["site"] == "resid_post" and "n_layers" in erasure and erasure["reaches_last"]
    certain = ((layers == erasure.get("n_layers", 0) - 1) | bool(onward)) & final
    telling = (harmed := used.low > 0) & ~certain
    ceiling, details = _ceiling(result), _details(result)
    if not telling.any():
        verdict, text = NOT_SHOWN, f"{what} isn't shown to harm the answer."
        if harmed.any():
            verdict, text = (
                UNCLEAR,
                f"{what} harms only with the last layer, where harm is certain.",
            )
        tried = (
            f"Layers tried: {format_indices(layers.tolist())}{', each onward' if onward else ''}."
        )
        remedy = "Erasure may leave a route open: --patch (patch=True) is a sharper test."
        return Answer(USED, verdict, " ".join([text, tried, *ceiling, remedy]), details)

    top = np.where(telling, used.mean, -np.inf).argmax()
    where = f"from layer {layers[top]} onward" if onward else f"at layer {layers[top]}"
    text = (
        f"{what} {where} lowers the right answer's log2-probability by {used.mean[top]:.2f} more "
        f"than a placebo does ({interval(used.low[top], used.high[top])})."
    )
    if (count := int((~certain).sum())) > 1:
        details.append(
            f"Harm is shown at {telling.sum()} of {count} layers where it isn't certain. Each is "
            f"judged alone, so chance would give one in up to {min(0.025 * count, 1):.0%} of runs."
        )
    return Answer(USED, YES, text, [*ceiling, *details])


def erasure_charts(result: xr.Dataset) -> Charts:
    """What is held, beside what is used."""
    erasure = attribute(result, "erasure")
    x_label = f"{'First layer' if erasure['onward'] else 'Layer'} erased ({erasure['site']})"
    held = [
        series_of(result, "encoded", "intact", PALETTE[0]),
        series_of(result, "bits_left", "left after erasure", PALETTE[4]),
    ]
    used = [
        series_of(result, "used", "beyond the placebo", PALETTE[1]),
        series_of(result, "effect", "erasure", PALETTE[3]),
        series_of(result, "placebo_effect", "placebo", PALETTE[6]),
    ]
    possible = float(result.attrs["max_bits"])
    charts = [
        Chart("Held at the last token", x_label, "V-information (bits)", held, possible),
        Chart("Used for the answer", x_label, "Fall in log2-probability", used),
    ]
    note = "Measured on held-out examples. The placebo is a random change of equal rank and size."
    return Charts("The erasure test", note, charts, protocol="calibrated")


def _ceiling(result: xr.Dataset) -> list[str]:
    intact, floor = attribute(result, "erasure")["intact"], math.log2(_CEILING)
    stuck = result.erased_layer.values[intact - result.effect.values >= floor].tolist()
    if intact < floor or not stuck:
        return []
    return [
        f"The measure sat at its ceiling at layers {format_indices(stuck)}: the right answer's "
        f"probability, {2**intact:.1%} intact, stays above {_CEILING:.0%}, so harm hardly shows."
    ]


def _details(result: xr.Dataset) -> list[str]:
    richest = result.isel(erased_layer=int(result.encoded.values.argmax()))
    lines = [
        f"After erasure at layer {int(richest.erased_layer)}, a new probe reads "
        f"{richest.bits_left:z.2f} bits at the last token, against {richest.encoded:z.2f} before."
    ]
    if (intact := attribute(result, "erasure")["intact"]) <= (guess := -result.attrs["max_bits"]):
        lines.append(
            f"Even intact, the right answer's log2-probability is {intact:z.2f}, no better than a "
            f"guess from the labels' shares ({guess:z.2f}), so there may be little use to find."
        )
    return lines
