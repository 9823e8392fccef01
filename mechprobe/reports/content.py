"""The words of each run on the page, which tell it from the others. They need no scripts."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import xarray as xr

from mechprobe.arguments import format_indices
from mechprobe.results.cells import lowest_at
from mechprobe.results.reading import cell_axes, is_difference, scores, unit_of
from mechprobe.results.schema import attribute
from mechprobe.summaries.phrases import number
from mechprobe.summaries.summary import Summary
from mechprobe.text import plural

_SETTINGS = (
    *("analysis", "task_source", "task_digest", "model", "model_revision", "dtype", "device"),
    *("protocol", "estimator", "method", "fitted_on", "seed", "positions", "template", "edits"),
    *("erasure", "format_version"),
)
_LOWEST = 10
_Text = dict[str, Any]


def run_text(summary: Summary) -> _Text:
    """What the page's template says of a result, as plain data that can be stored as JSON."""
    result, answers, details = summary.result, summary.answers, summary.details
    sides, (title, setting) = attribute(result, "sides") or [result.attrs], summary.headings()
    # The map's own legend needs its terms too.
    marks = [marked[1] for column in summary.columns if (marked := summary.marks(column))]
    limits, noun = summary.limits, summary.noun
    terms = summary.terms(*(answer.text for answer in answers), summary.score.label, noun, *marks)
    return {
        "id": _identity(result),
        "title": title,
        "question": result.attrs.get("question", ""),
        "setting": " · ".join([setting, *summary.extras()]),
        "traits": _traits(result),
        "digest": result.attrs.get("task_digest", ""),
        "superseded": False,
        "size": _size(result),
        "difference": is_difference(result),
        "answers": list(map(vars, answers)),
        "limits": limits,
        "terms": terms,
        "score": summary.score_line(),
        "details": details,
        "detail_terms": {t: m for t, m in summary.terms(*details).items() if t not in terms},
        "warnings": attribute(result, "warnings"),
        "lowest": _lowest(summary),
        "text_tables": summary.text_tables(),
        "prompt": sides[0].get("prompt", ""),
        "recipes": [_recipe(side) for side in sides],
    }


def mark_superseded(runs: Sequence[_Text], recency: Sequence[float]) -> None:
    """Mark each run whose task has other examples in a more recent run of the same name."""
    for alike in _grouped(runs, lambda run: (run["title"], run["setting"], *run["traits"])):
        latest = runs[max(alike, key=recency.__getitem__)]
        for index in alike:
            runs[index]["superseded"] = runs[index]["digest"] != latest["digest"]


def make_distinct(runs: Sequence[_Text]) -> None:
    """Add to like names what differs between their runs, and give every run its own id."""
    for alike in _grouped(runs, lambda run: (run["title"], run["setting"], run["superseded"])):
        for traits in zip(*(runs[index]["traits"] for index in alike), strict=True):
            for index, trait in zip(alike, traits, strict=True):
                if trait and len(set(traits)) > 1:
                    runs[index]["setting"] += f" \N{MIDDLE DOT} {trait}"
    seen: Counter[str] = Counter()
    for run in runs:
        seen[run["id"]] += 1
        if seen[run["id"]] > 1:
            run["id"] += f"-{seen[run['id']]}"


def _grouped(runs: Sequence[_Text], key: Callable[[_Text], Hashable]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, run in enumerate(runs):
        groups[key(run)].append(index)
    return list(groups.values())


def _identity(result: xr.Dataset) -> str:
    """A name for links, which no other run in the page changes. A sweep's run has one already."""
    own = {k: str(v) for k, v in result.attrs.items() if k not in ("versions", "format_version")}
    cells = [result[axis].values.tolist() for axis in cell_axes(result)]
    if key := result.attrs.get("key"):
        return hashlib.sha256(repr([key, cells]).encode()).hexdigest()[:8]
    described = repr([sorted(own.items()), cells, sorted(map(str, result))]).encode()
    return hashlib.sha256(described + scores(result).values.tobytes()).hexdigest()[:8]


def _traits(result: xr.Dataset) -> list[str]:
    """What is added to a run's name only where another run would have the same."""
    axes = cell_axes(result)
    return [
        ", ".join(result.site.values.tolist()) if "site" in axes else "",
        f"layers {format_indices(result.layer.values.tolist())}" if "layer" in axes else "",
        f"positions {result.attrs.get('positions', '')}" if "position" in axes else "",
        *(str(result.attrs.get(n, "")) for n in ("revision", "dtype", "method", "task_source")),
    ]


def _size(result: xr.Dataset) -> str:
    unit = unit_of(result)
    count, scored = result.sizes[unit], int(result.pointwise.notnull().any(cell_axes(result)).sum())
    size = plural(count, unit) + (f" ({scored:,} scored)" if scored < count else "")
    if "target" in result.dims:
        return f"{size}, {plural(result.sizes['target'], 'numeric target')}"
    labels = set(result.label.values.tolist()) - {""}
    return f"{size}, {plural(len(labels), 'label')}" if labels and unit == "example" else size


def _lowest(summary: Summary) -> dict[str, Any]:
    result, cell, name = summary.result, summary.leading_cell, summary.score.name
    unit = unit_of(result)
    own = result.pointwise.sel(cell.where)
    count = _LOWEST if own.min() < own.max() else 0  # Among equal scores, none is the lowest.
    rows = [
        {
            "where": f"{unit} {row[unit]}" if row["row"] is None else f"row {row['row']}",
            "label": row["label"],
            "score": number(result, row[name]),
            "excerpt": row["excerpt"],
        }
        for row in lowest_at(result, cell, count).reset_index().to_dict("records")
    ]
    return {"cell": str(cell), "unit": unit, "label": summary.score.label, "rows": rows}


def _recipe(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """How to make a map again."""
    named = {name.replace("_", " "): str(attributes.get(name, "")) for name in _SETTINGS}
    settings = {name: value for name, value in named.items() if value not in ("", "[]")}
    versions = json.loads(attributes["versions"])
    return {"command": attributes.get("command", ""), "settings": settings | versions}
