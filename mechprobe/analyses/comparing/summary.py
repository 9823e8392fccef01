"""What a difference says: what changed, downstream of the cells that an edit wrote to itself."""

import json
from dataclasses import replace
from functools import cached_property

import xarray as xr

from mechprobe.results.cells import Cell, ranked
from mechprobe.results.measures import Measure
from mechprobe.results.reading import Column, cell_axes, columns, passing, score_of, scores
from mechprobe.results.schema import attribute
from mechprobe.summaries.phrases import TEST, estimate, number, region
from mechprobe.summaries.summary import NOT_SHOWN, YES, Answer, Summary
from mechprobe.text import plural

_POINTS = "percentage points"


class DifferenceSummary(Summary):
    analysis = "difference"

    def ask(self) -> list[Answer]:
        result, best, edited = self.result, self.opening_cell, self.edited
        downstream = bool(edited.any() and not edited.all())
        question = "Did it change downstream?" if downstream else "Did it change?"
        passes = passing(result) & ~edited if downstream else passing(result)
        details = [f"The map is {score_of(result).title}, {self.subject()[0]}."]
        if downstream:
            details.append(
                f"The edit itself writes to {plural(int(edited.sum()), 'cell')}, in "
                f"{region(result, edited)}. The largest change there is "
                f"{self._change(ranked(result, 1, among=edited)[0])}."
            )
        change = f"{best}: {self._change(best)}."
        if not best.passes:
            text = "None is shown, but the maps may still differ. The largest could be chance, at"
            return [Answer(question, NOT_SHOWN, f"{text} {change}", details)]
        where = "Apart from the cells that the edit writes to, the" if downstream else "The"
        higher, lower = (int((passes & (sign * scores(result) > 0)).sum()) for sign in (1, -1))
        details.append(
            f"Differences pass {TEST} in {region(result, passes)}: {higher:,} above zero and "
            f"{lower:,} below. The largest of many tends to read large."
        )
        return [Answer(question, YES, f"{where} maps differ most at {change}", details)]

    def subject(self) -> list[str]:
        return [" minus ".join(self.sides)]

    def about(self, column: str) -> tuple[list[str], str]:
        if column not in ("a", "b"):
            return super().about(column)
        task, setting = self.headings()
        return [task, setting.replace(self.subject()[-1], self.sides[column == "b"], 1)], ""

    @property
    def caveat(self) -> str:
        by_construction = "The cells that the edit itself writes to differ by construction."
        return by_construction if self.edited.any() else ""

    @cached_property
    def sides(self) -> list[str]:
        """What the two maps are called."""
        names = self.result.attrs.get("comparison", "").split(" minus ")
        return names if len(names) == 2 else ["a", "b"]

    @cached_property
    def columns(self) -> dict[str, Column]:
        found, score = columns(self.result), score_of(self.result)
        for name, column in found.items():
            measure = column.measure
            if name == score.name:
                measure = _change_in(measure)
            elif name in ("a", "b"):
                title = f"{score.title}: {self.sides[name == 'b']}"
                measure = replace(self._original, title=title, interval=f"{name}_")
            elif measure.subtracts:
                measure = replace(_change_in(measure), two_sided=True, centre=0, least=0.1)
            found[name] = column._replace(measure=measure)
        return found

    @cached_property
    def leading_cell(self) -> Cell:
        return ranked(self.result, 1, among=None if self.edited.all() else ~self.edited)[0]

    @cached_property
    def edited(self) -> xr.DataArray:
        """The cells that only one side's edits write to, such as a skipped MLP's."""
        result, edited = self.result, xr.zeros_like(self.result.low, bool)
        if not {"site", "layer", "position"} <= set(cell_axes(result)):
            return edited
        sides = attribute(result, "sides")
        edits = [json.loads(side.get("edits", "[]")) for side in sides]
        for side, own, others in zip(sides, edits, edits[::-1], strict=True):
            for edit, positions in zip(own, json.loads(side.get("edited", "[]")), strict=False):
                if edit in others or "site" not in edit:
                    continue
                layers = edit.get("layers") or result.layer.values.tolist()
                at = (
                    result.layer >= min(layers) if edit.get("onward") else result.layer.isin(layers)
                )
                edited |= (result.site == edit["site"]) & at & result.position.isin(positions)
        return edited & scores(result).notnull()

    @property
    def _original(self) -> Measure:
        """The score as each side has it."""
        side = attribute(self.result, "sides")[0]
        own = json.loads(side.get("metric", "{}"))
        signs = {"two_sided": own.get("two_sided", False), "centre": own.get("centre", 0)}
        return replace(score_of(self.result), **signs)

    def _change(self, cell: Cell) -> str:
        result = self.result
        if not {"a", "b"} <= set(result):
            return estimate(result, cell)
        a, b = (number(result, float(result[n].sel(cell.where)), signed=False) for n in "ab")
        return f"{estimate(result, cell)}, from {b} ({self.sides[1]}) to {a} ({self.sides[0]})"


def _change_in(measure: Measure) -> Measure:
    """A measure's difference, as in "Change in accuracy (percentage points)"."""
    title = measure.title
    title = f"{title[0].lower()}{title[1:]}" if title[1:2].islower() else title
    title = f"Difference in {title}" if title.startswith("change") else f"Change in {title}"
    return replace(measure, title=title, unit=_POINTS if measure.percent else measure.unit)
