"""The examples of one cell, along their first two principal components."""

from collections.abc import Iterable

import numpy as np
import torch
from jaxtyping import Float
from matplotlib.figure import Figure
from torch import Tensor

from mechprobe.arguments import as_indices, choose
from mechprobe.errors import MechprobeError
from mechprobe.locations.sites import site_title
from mechprobe.plot.charts import draw_charts
from mechprobe.probes.estimate import v_information
from mechprobe.results.activations import Activations
from mechprobe.results.cells import find_layer, find_position, position_title
from mechprobe.summaries.figures import Charts, Scatter

_USUAL_PANELS = 4


def pca(
    acts: Activations,
    *,
    site: str | None = None,
    layer: int | str | Iterable[int] | None = None,
    position: int | str = -1,
    protocol: str = "calibrated",
    seed: int = 0,
) -> Figure:
    """Draw the examples along a cell's first two principal components, coloured by label.

    `layer` is one layer or several, with a panel each; by default, up to four spread over those
    captured. `site` defaults to the first captured. `position` is a number, a token or a name. The
    bits and accuracy are those of a probe on all the cell's dimensions, not on the two drawn.
    Examples that an erasure was fitted on are left out.

    Returns:
        A matplotlib figure.

    Raises:
        MechprobeError: The activations have no such site, layer or position.

    Example:
        mp.plot.pca(mp.capture(model, task, "resid_post", [4, 12], "last"))
    """
    if not isinstance(acts, Activations):
        raise MechprobeError(
            f"pca needs activations, not a {type(acts).__name__}. Give what capture returns."
        )
    if not acts.labels or acts.by_cell.ndim != 5:
        raise MechprobeError(
            "pca colours one site's examples by label. Capture a task with labels, at a site "
            "other than head_out or neuron. For numeric targets, use plot.predictions."
        )
    site = acts.sites[0] if site is None else choose("site", site, acts.sites)
    spread = np.linspace(0, len(acts.layers) - 1, min(len(acts.layers), _USUAL_PANELS))
    indices = [round(step) for step in spread]
    if layer is not None:
        indices = [find_layer(acts.layers, number) for number in as_indices("layer", layer)]
    last = acts.attributes.get("last_position", max(acts.positions))
    at = find_position(acts.tokens, acts.positions, position, last)
    cells = acts.values[:, acts.sites.index(site), :, at][:, indices][list(acts.held_out)]
    labels = [acts.labels[example] for example in acts.held_out]
    groups = acts.groups and [acts.groups[example] for example in acts.held_out]
    estimate = v_information(cells, labels, protocol, groups, seed)

    panels = []
    for index, place in enumerate(indices):
        points, shares = _project(cells[:, index])
        bits, accuracy = float(estimate.bits[index]), float(estimate.accuracy[index])
        title = f"Layer {acts.layers[place]}: {bits:z.2f} bits, {accuracy:.0%} accuracy"
        x, y = (f"PC {n} ({share:.0%} of variance)" for n, share in enumerate(shares, 1))
        panels.append(Scatter(title, x, y, points[:, 0], points[:, 1], labels=labels))
    where = position_title(acts.tokens[at], acts.roles[at], acts.positions[at])
    heading = f"{site_title(site)}, {where} · {protocol} protocol"
    return draw_charts(Charts("", "", panels), [heading])


def _project(
    cell: Float[Tensor, "example d_model"],
) -> tuple[Float[np.ndarray, "example 2"], Float[np.ndarray, " 2"]]:
    """Each example's first two components, and their shares of the variance."""
    # The column of zeros gives even a single dimension a second component.
    values = torch.nn.functional.pad(cell.detach().cpu().double(), (0, 1)).numpy()
    left, sizes, right = np.linalg.svd(values - values.mean(0), full_matrices=False)
    # A component's sign is arbitrary: make its largest loading positive.
    signs = np.sign(right[[0, 1], np.abs(right[:2]).argmax(1)])
    return left[:, :2] * sizes[:2] * signs, sizes[:2] ** 2 / (np.square(sizes).sum() or 1)
