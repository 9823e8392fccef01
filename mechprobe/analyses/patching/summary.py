"""What patching says: is it used?"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np
import xarray as xr

from mechprobe.locations.sites import STREAMS
from mechprobe.results.cells import Cell, ranked, step_titles
from mechprobe.results.measures import DIRECTIONS, SHARE, USED_SHARE
from mechprobe.results.reading import Column, cell_axes, columns, passing, scores
from mechprobe.summaries.figures import Chart, Charts, Maps, colour, series_of
from mechprobe.summaries.phrases import TEST, along, count_passing, estimate, layers_of, steps_of
from mechprobe.summaries.summary import NOT_SHOWN, UNCLEAR, USED, YES, Answer, Summary
from mechprobe.text import joined, plural, visible

_MOST_NAMED, _MOST_PANELS = 3, 6


class PatchSummary(Summary):
    analysis = "patch"
    limit = "One cell at a time misses paths that back each other up, and effects that add up."

    def ask(self) -> list[Answer]:
        answer = self._answer()
        if not (self.along and self.distinguishes):
            return [answer]
        swapped = f"Swapping only {DIRECTIONS[self.along[0]]}:"
        text = f"{swapped} {answer.text[0].lower()}{answer.text[1:]} {self._beside()}"
        return [replace(answer, text=text, details=[*answer.details, *self._cautions()])]

    def _answer(self) -> Answer:
        result, used, leading = self.result, self.used, self.leading
        if not self.distinguishes:
            text = "The model doesn't tell the pairs apart, so there are no shares or verdicts."
            return Answer(USED, UNCLEAR, f"{text} Try mechprobe accuracy.", self._total())
        details = [*self._total(), f"Under patching, {count_passing(result)} {TEST}."]
        if not leading:
            text = f"No cell both passes {TEST} and has a share of {USED_SHARE:.0%}. {self.limit}"
            return Answer(USED, NOT_SHOWN, text, details)

        cells = f"{int(used.sum()):,} of {plural(int(scores(result).count()), 'cell')}"
        text, first = f"The answer depends on {cells}, at {steps_of(result, used)}.", leading[0]
        text = " ".join([text, *(streams := self._streams())])
        if first.where["site"] not in STREAMS:
            among = "the parts that write to the stream" if streams else "these"
            text += f" Of {among}, patching moves it most at {self._shares(leading)}."
            size = abs(result.share).where(~result.site.isin(STREAMS))
            if (larger := size > size.sel(first.where)).any():
                (cell,) = ranked(result, 1, among=larger)
                share = f"{result.share.sel(cell.where):z.0%}"
                text += f" The share is larger at {cell} ({share}), which doesn't pass the test."
        details.append(f"Patching {first} moves the {self._metric} by {estimate(result, first)}.")
        if (against := used & (result.share < 0)).any():
            strongest = self._shares(ranked(result, _MOST_NAMED, among=against))
            details.append(f"Against the answer: {strongest}.")
        return Answer(USED, YES, text, details)

    def figures(self) -> dict[str, Maps | Charts]:
        if not self.distinguishes:
            return super().figures()
        found = {"shares": Maps(SHARE.label, {"": "share"}), **super().figures()}
        shares = {DIRECTIONS[name]: f"{name}_share" for name in ("whole", *self.along)}
        return found | ({"directions": direction_charts(self.result, shares)} if self.along else {})

    def marks(self, column: str) -> tuple[xr.DataArray, str] | None:
        if column != "share":
            return super().marks(column)
        means = f"is used: it passes the test, with a share of at least {USED_SHARE:.0%} either way"
        return self.used, means

    def approximations(self) -> list[str]:
        result = self.result
        # A cell that no pair changes is exactly zero, with no need to measure it.
        estimated = ~result.get("measured", xr.DataArray(True)) & (abs(scores(result)) > 0)
        if not (count := int(estimated.sum())):
            return []
        cells = f"{count:,} of {plural(int(scores(result).count()), 'cell')}"
        return [f"In {cells}, patching's effect is an estimate by gradient, and wasn't measured."]

    def method(self) -> str:
        noise, window = (self.result.attrs.get(name) for name in ("noise", "window"))
        name = f"causal tracing of {visible(noise)}" if noise else "patching"
        name += f" along {joined(self.along)}" if self.along else ""
        name += " by source" * ("source" in self.result.dims)
        return f"{name}, in windows of {window} layers" if window else name

    @property
    def caveat(self) -> str:
        return self.limit if self.distinguishes else self.answers[0].text

    @property
    def along(self) -> list[str]:
        """The directions that were swapped, if not the whole cell. The first gives the score."""
        return str(self.result.attrs.get("along", "")).split()

    @property
    def distinguishes(self) -> bool:
        """Whether the model tells the pairs apart. If not, a share is a ratio of noise to noise."""
        return bool(self.result.attrs.get("distinguishes", True))

    @cached_property
    def columns(self) -> dict[str, Column]:
        found = columns(self.result).items()
        return {
            n: column for n, column in found if self.distinguishes or "share" not in n.split("_")
        }

    @cached_property
    def used(self) -> xr.DataArray:
        """The cells that pass the whole-map test, with a share that is large enough to matter."""
        used = passing(self.result) & (abs(self.result.share) >= USED_SHARE) & self.distinguishes
        return used.transpose(*cell_axes(self.result))

    @cached_property
    def leading(self) -> list[Cell]:
        """The used components with the largest shares, or else where the stream first has half.

        In any model the stream's share is 100% at the last layer and token, which tells nothing.
        """
        result, used, size = self.result, self.used, abs(self.result.share)
        if (components := used & ~result.site.isin(STREAMS)).any():
            return ranked(result, _MOST_NAMED, among=components)
        if not used.any():
            return []
        half = used & (size >= size.where(used).max() / 2)
        return ranked(result, 1, among=half & (result.layer == result.layer.where(half).min()))

    @cached_property
    def leading_cell(self) -> Cell:
        return (self.leading or ranked(self.result, 1))[0]

    @property
    def _metric(self) -> str:
        return self.score.title.removeprefix("Change in ")

    def _shares(self, cells: list[Cell]) -> str:
        """Cells with their shares. The position is left out where all used cells have the same."""
        several = along(self.used, "position").sum() > 1
        named: list[str] = []
        for cell in cells:
            place = f" at {cell.words['position']}" if several else ""
            place += f" from the {cell.words['source']}" if "source" in cell.where else ""
            share = f"{'' if named else 'a share of '}{self.result.share.sel(cell.where):z.0%}"
            named.append(f"{cell.component}{place} ({share})")
        return joined(named)

    def _beside(self) -> str:
        """All the shares at one cell: the leading one, or else the strongest as a whole."""
        result, size = self.result, abs(self.result.whole_share)
        (cell,) = self.leading[:1] or ranked(result, 1, among=size == size.max())
        shares = [
            f"{result[f'{name}_share'].sel(cell.where):z.0%} for {DIRECTIONS[name]}"
            for name in (*self.along, "whole")
        ]
        return f"At {cell}, the share is {joined(shares)}."

    def _cautions(self) -> list[str]:
        lines = []
        if {"mean", "probe", "learned"} & set(self.along):
            lines.append("No direction was fitted on the pair that it scores, or on its group.")
        if "learned" in self.along:
            beyond = self.result.learned_share_low > abs(self.result.whole_share) + USED_SHARE
            lines.append(
                f"In {plural(int(beyond.sum()), 'cell')}, the learned subspace clearly does more "
                "than the whole cell. It can drive a path that the model doesn't use."
            )
        return lines

    def _streams(self) -> list[str]:
        """Where the stream carries the answer, at the positions with the largest shares."""
        result, lines = self.result, []
        for site in (site for site in result.site.values.tolist() if site in STREAMS):
            here = self.used & (result.site == site)
            peaks = abs(result.share).where(here, 0).max(set(here.dims) - {"position"}).values
            parts = [
                f"at {steps_of(result, row)} in {layers_of(row)} (a share of up to {peaks[at]:.0%})"
                for at in sorted(np.argsort(-peaks, kind="stable")[:_MOST_NAMED])
                if (row := here & (result.position == result.position.values[at])).any()
            ]
            lines += [f"{site} is used {joined(parts)}."] if parts else []
        return lines

    def _total(self) -> list[str]:
        about, unit = self.result.attrs, self.score.unit
        total, pairs = about.get("patch_total"), about.get("patch_pairs", 0)
        if "total" in self.result:
            total, pairs = float(self.result.total.mean()), self.result.total.count()
        change = f"{total:+z.2f} {unit}".strip() + f", on average over {plural(int(pairs), 'pair')}"
        return [
            f"Swapping the whole prompt, a share of 100%, moves the {self._metric} by {change}."
        ]


def direction_charts(result: xr.Dataset, shares: Mapping[str, str]) -> Charts:
    """Curves of these shares, by their titles. The first is the whole cell's.

    A panel is a site at a position, and they are those where the whole cell does most.
    """
    size = abs(result[next(iter(shares.values()))]).fillna(-1)
    parts = [axis for axis in cell_axes(result) if axis not in ("site", "layer", "position")]
    peaks = size.max(["layer", *parts]).transpose("site", "position").values
    titles, panels = step_titles(result, "position"), []
    for flat in sorted(np.argsort(-peaks, None, kind="stable")[:_MOST_PANELS].tolist()):
        site, position = divmod(flat, peaks.shape[1])
        where = {"site": site, "position": position}
        own = result.isel(where | (size.isel(where).argmax(parts) if parts else {}))
        series = [
            series_of(own, name, title, colour(index - 1) if index else "#222222")
            for index, (title, name) in enumerate(shares.items())
        ]
        which = "".join(f", strongest {axis}" for axis in parts)
        title = f"{result.site.values[site]} at {titles[position]}{which}"
        panels.append(Chart(title, "Layer", SHARE.label, series))
    note = "Bands and bars are 95% intervals, each for its own point."
    if len(panels) < peaks.size:
        note += f" These are the {len(panels)} of {peaks.size} panels with the largest shares."
    return Charts("Directions beside the whole cell", note, panels, shared=True)
