"""The report's circuitsvis views on their own, for notebooks."""

import html
from dataclasses import dataclass, field

import xarray as xr

from mechprobe.analyses.summaries import leading_at, summary_of
from mechprobe.arguments import check_range
from mechprobe.errors import MechprobeError
from mechprobe.pages.packing import fit_attention, pack_attention, script_json
from mechprobe.pages.templates import template
from mechprobe.storage.files import PathLike, atomic_path

_ROOM = 6_000_000


@dataclass(frozen=True)
class AttentionView:
    """A whole offline page, which Jupyter shows inline."""

    page: str = field(repr=False)
    title: str = "Attention"

    def save(self, path: PathLike) -> None:
        """Write the view as an HTML file."""
        with atomic_path(path) as temporary:
            temporary.write_text(self.page, encoding="utf-8")

    def _repr_html_(self) -> str:
        # A frame keeps the view's styles and ids apart from the notebook's, and from other views'.
        style, page = "width:100%;height:640px;border:0", html.escape(self.page)
        return f'<iframe title="{self.title}" style="{style}" srcdoc="{page}"></iframe>'


def attention(
    result: xr.Dataset,
    *,
    layer: int | None = None,
    position: int | str | None = None,
    head: int | None = None,
) -> AttentionView:
    """Show with circuitsvis where a token attends, for an example of each label.

    The view opens at the best cell with this `layer` and `position` (a number or a token), and at
    `head` or else the mean of the heads. All three can be changed in the view.

    Returns:
        A view that shows in a notebook. Its `save` writes a page.

    Raises:
        MechprobeError: The result has no attention, or no such layer, position or head.

    Example:
        mp.plot.attention(result, layer=12).save("attention.html")
    """
    summary = summary_of(result)
    result, (title, setting) = summary.result, summary.headings()
    if "attention" not in result:
        raise MechprobeError(
            "The result holds no attention. Give one from probe(model, task), not a difference."
        )
    if head is not None:
        check_range("head", [head], int(result["head"].max()) + 1, "The model")
    cell = leading_at(result, None, layer, position)
    start = {
        "layer": result.get_index("layer").get_loc(cell.where["layer"]),
        "position": result.get_index("position").get_loc(cell.where["position"]),
        "head": cell.where.get("head") if head is None else int(head),
    }
    page = template("attention.html").render(
        title=title,
        setting=setting,
        start=script_json(start),
        attention=fit_attention(pack_attention(result), _ROOM),
    )
    return AttentionView(page)


def transcripts(result: xr.Dataset) -> AttentionView:
    """Show a monitor's best and worst transcripts, with each token coloured by circuitsvis.

    For examples of your own choice, select them first: `scores.isel(example=[3])`.

    Returns:
        A view that shows in a notebook. Its `save` writes a page.

    Raises:
        MechprobeError: The result is not a monitor's, or its text was left out.

    Example:
        probes = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last")
        scores = mp.monitor(probes, model, task, positive=probes.labels[0])
        mp.plot.transcripts(scores).save("transcripts.html")
    """
    summary = summary_of(result)
    if not (shown := summary.transcripts()):
        raise MechprobeError("The result holds no transcripts. Give one from mp.monitor.")
    title, setting = summary.headings()
    page = template("transcripts.html").render(
        title=title, setting=setting, data=script_json(shown)
    )
    return AttentionView(page, "Transcripts")
