"""What the lens says: how the answer forms along the stream, and which components write it."""

import numpy as np
import xarray as xr

from mechprobe.locations.sites import STREAMS
from mechprobe.results.cells import last_index, ranked, step_titles
from mechprobe.results.reading import is_tested, passing, score_of, scores
from mechprobe.summaries.figures import Charts, Maps
from mechprobe.summaries.phrases import TEST, amount, count_passing, layers_of
from mechprobe.summaries.summary import Answer, Summary
from mechprobe.text import joined


class LensSummary(Summary):
    analysis = "lens"
    limit = "The lens shows what could be read off a cell, not what later layers use."
    sites_compare = False  # The stream dwarfs its parts.

    def ask(self) -> list[Answer]:
        result, lines = self.result, []
        streams, here = result.site.isin(STREAMS), result.isel(position=[last_index(result) or 0])
        if streams.any():
            lines.append(_course(here.isel(site=[int(streams.values.argmax())]).sortby("layer")))
        if not streams.all():
            cells = ranked(here, 3, among=~streams)
            named = joined([f"{cell.component} ({amount(result, cell.value)})" for cell in cells])
            place = cells[0].words["position"]
            lines.append(f"At {place}, the largest direct contributions are {named}.")
        details = [f"{count_passing(result)} {TEST}."] if is_tested(result) else []
        return [Answer("What would the model say?", "", " ".join(lines), details)]

    def figures(self) -> dict[str, Maps | Charts]:
        return super().figures() | {"curves": self.curves()}


def _course(line: xr.Dataset) -> str:
    """The score by layer, at one site and one position."""
    values, layers, score = scores(line).values.ravel(), line.layer.values.tolist(), score_of(line)
    course = f"is {amount(line, values[-1])} at layer {layers[-1]}"
    if (peak := int(np.nanargmax(values))) != len(values) - 1:
        course = f"peaks at {amount(line, values[peak])} in layer {layers[peak]}, and {course}"
    where = f"Read from {line.site.item()} at {step_titles(line, 'position')[0]}"
    text = f"{where}, the {score.title[:1].lower()}{score.title[1:]} {course}."
    if "rank" in line:
        text += f" There the answer's median rank is {float(line['rank'].values.flat[-1]):,g}."
    for side, sign in (("The answer leads its rival", 1), ("The rival leads the answer", -1)):
        leads = passing(line) & (sign * scores(line) > 0)
        if score.name == "logit_diff" and leads.any():
            text += f" {side} in {layers_of(leads)}."
    return text
