"""The whole way in one figure: where a label is held and used, and which heads move it."""

from typing import Any

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mechprobe.analyses.patching.summary import PatchSummary
from mechprobe.analyses.summaries import summary_of
from mechprobe.errors import MechprobeError
from mechprobe.locations.sites import STREAM
from mechprobe.plot.canvas import tick_layers
from mechprobe.plot.charts import draw_charts
from mechprobe.results.cells import last_index, ranked, step_titles
from mechprobe.summaries.figures import Chart, Charts, Series, colour

_MOST_NAMED = 6
_SHARES = ("share", "share_low", "share_high")
_SHARE = "Share of the effect (%)"


def whole_way(probed: xr.Dataset, heads: xr.Dataset) -> Figure:
    """Draw, by layer, the stream's bits and its share, and the heads that bring the answer.

    Args:
        probed: A probe of `resid_post` with `patch=True`. Its spans and last token are drawn.
        heads: A patch of `head_out` at one position, and from at most one source.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: One of the two is another kind of result.

    Example:
        probed = mp.probe(model, task, "resid_post", patch=True, max_pairs=4)
        heads = mp.patch(model, task, "head_out", positions="last", max_pairs=4)
        mp.plot.whole_way(probed, heads)
    """
    summary, fetching = summary_of(probed), summary_of(heads)
    if "patch_share_low" not in (probed := summary.result) or STREAM not in probed.site:
        raise MechprobeError("whole_way takes a probe of resid_post first. Run it with patch=True.")
    if not isinstance(fetching, PatchSummary) or fetching.used.squeeze().dims != ("layer", "head"):
        raise MechprobeError("whole_way takes a patch of head_out second, at one position.")
    stream, titles = probed.sel(site=STREAM).sortby("layer"), _positions(probed)
    spans = [index for index, role in enumerate(probed.role.values) if role == "span"]
    shown = [index for index in dict.fromkeys([*spans, last_index(probed)]) if index is not None]

    def curves(scale: float, *names: str) -> list[Series]:
        values = scale * stream[list(names)].to_dataarray().transpose("position", ...).values
        layers = stream.layer.values
        return [Series(titles[at], colour(n), layers, *values[at]) for n, at in enumerate(shown)]

    held = curves(1, summary.score.name, "low", "high")
    used = curves(100, *(f"patch_{name}" for name in _SHARES))
    panels = [
        Chart(
            "The stream holds the label", "Layer", summary.score.label, held, summary.score.maximum
        ),
        Chart("The answer depends on the stream", "Layer", _SHARE, used),
        Chart(_route(fetching.result), "Layer", _SHARE, [], scale="linear"),
    ]
    note = (
        "Bands and bars are 95% intervals. Each dot is a head, and the largest of those that pass "
        f"the whole-map test are named. {fetching.limit}"
    )
    figure = draw_charts(Charts("", note, panels), summary.headings())
    _draw_heads(figure.axes[2], fetching)
    return figure


def _positions(result: xr.Dataset) -> list[str]:
    titles, last = step_titles(result, "position"), last_index(result)
    return ["the last token" if at == last else title for at, title in enumerate(titles)]


def _route(heads: xr.Dataset) -> str:
    source = f' from "{heads.source.item()}"' if "source" in heads.dims else ""
    return f"Heads bring it{source} to {_positions(heads)[0]}"


def _draw_heads(panel: Axes, summary: PatchSummary) -> None:
    shares = (100 * summary.result[list(_SHARES)]).squeeze()
    panel.plot(shares.layer, shares.share, ".", color="#a0a0a0", markersize=3)
    for cell in (
        ranked(summary.result, _MOST_NAMED, among=summary.used) if summary.used.any() else ()
    ):
        layer, head = cell.where["layer"], cell.where["head"]
        share, low, high = shares.sel(layer=layer, head=head).to_dataarray().values
        panel.vlines(layer, low, high, colour(2), alpha=0.4, lw=3)
        panel.plot(layer, share, "o", color=colour(2), markersize=4)
        beside: dict[str, Any] = {
            "xytext": (-5, 0),
            "textcoords": "offset points",
            "ha": "right",
            "va": "center",
        }
        panel.annotate(f"{layer}.{head}", (layer, share), fontsize=8, **beside)
    tick_layers(panel.xaxis, shares.layer.values.tolist(), most=12)
