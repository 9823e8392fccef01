"""Laying a circuit out: a row for each layer, and a column for each head's number."""

import re

import numpy as np
import pandas as pd
import xarray as xr

from mechprobe.analyses.circuits.graph import INPUT, LOGITS
from mechprobe.analyses.circuits.stored import edge_table, nodes_of
from mechprobe.results.schema import SIGNIFICANCE_LEVEL
from mechprobe.summaries.figures import Diagram, Link, Node
from mechprobe.text import plural

_MOST_DRAWN = 300
# Where an edge meets a head's box, in columns from its middle.
_PORTS = {"q": -0.25, "k": 0, "v": 0.25, "": 0}
_VALUES = {
    "effect": "Faithfulness lost without the edge",
    "attribution": "Attribution, as a share of the total",
}


def place_of(node: str) -> tuple[float, int | None]:
    """How deep a node lies, in layers, and its number if it is a head."""
    if node in (INPUT, LOGITS):
        return -1 if node == INPUT else np.inf, None
    layer, *head = map(int, re.findall(r"\d+", node))
    return (layer, head[0]) if head else (layer + 0.5, None)


def diagram(result: xr.Dataset, size: int) -> Diagram:
    """One circuit, with its strongest edges if it has too many to draw."""
    table = edge_table(result, size).head(_MOST_DRAWN)
    nodes = _nodes(nodes_of(table) | {INPUT, LOGITS})
    shown = next((name for name in _VALUES if name in table), "")
    values = table[shown] if shown else pd.Series(0.0, table.index)
    failed = table.get("effect_p_value", 0 * values) > SIGNIFICANCE_LEVEL
    edges = zip(table.edge, table["from"], table.to, table.enters, values, failed, strict=True)
    links = [
        Link(name, *_curve(nodes[sender], nodes[receiver], _PORTS[part]), value, dashed)
        for name, sender, receiver, part, value, dashed in edges
    ]
    notes = [
        f"The {len(table)} strongest of {size:,} edges are drawn." * (len(table) < size),
        "An edge enters a head as its query at the left, its key in the middle, and its value at "
        "the right.",
        "A dashed edge doesn't pass the test over all edges." * bool(failed.any()),
    ]
    faithfulness = float(result.faithfulness.sel(size=size))
    title = f"A circuit of {plural(size, 'edge')}, with a faithfulness of {faithfulness:z.2f}"
    label = _VALUES.get(shown, "")
    return Diagram(title, " ".join(filter(None, notes)), label, [*nodes.values()], links[::-1])


def _nodes(names: set[str]) -> dict[str, Node]:
    """MLPs stand in the middle, between the rows of heads. Empty rows and columns are left out."""
    places = dict(sorted(((n, place_of(n)) for n in names), key=lambda n: (n[1][0], n[1][1] or 0)))
    heads = sorted({head for _, head in places.values() if head is not None})
    middle = len(heads) // 2
    columns = {None: middle} | {head: n + (n >= middle) for n, head in enumerate(heads)}
    depths = sorted({depth for depth, _ in places.values()})
    return {
        name: Node(
            name, columns[head], depths.index(depth), None if head is None else (int(depth), head)
        )
        for name, (depth, head) in places.items()
    }


def _curve(start: Node, end: Node, port: float) -> tuple[np.ndarray, np.ndarray]:
    """Points on a Bézier curve. Within a column it bows out, round the boxes between its ends."""
    rise = end.y - start.y
    bow = (start.x == end.x and rise > 1) * min(0.6 + 0.06 * rise, 1.2) * (-1) ** rise
    low, high = start.y + Node.HEIGHT / 2, end.y - Node.HEIGHT / 2
    lift = min((high - low) / 2, 0.5 + 0.1 * rise)
    x = [start.x, start.x + bow, end.x + port + bow, end.x + port]
    t = np.linspace(0, 1, 24)[:, None]
    weights = np.array([1, 3, 3, 1]) * t ** np.arange(4) * (1 - t) ** np.arange(3, -1, -1)
    return weights @ x, weights @ [low, low + lift, high - lift, high]
