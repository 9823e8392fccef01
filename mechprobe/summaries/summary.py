"""`Summary`: what a result says, in sentences, figures and tables."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import pandas as pd
import xarray as xr

from mechprobe.locations.positions import ALL
from mechprobe.locations.spans import QUESTION
from mechprobe.probes.protocols import PROTOCOLS, RETIRED
from mechprobe.results.cells import Cell, ranked
from mechprobe.results.measures import Measure
from mechprobe.results.reading import (
    Column,
    axis_title,
    cell_axes,
    columns,
    edit_names,
    is_tested,
    passing,
    score_of,
)
from mechprobe.results.schema import SIGNIFICANCE_LEVEL, attribute
from mechprobe.results.store import cell_table
from mechprobe.storage.formats import CELLS, Format
from mechprobe.summaries.figures import Charts, Diagram, Maps, score_charts, strongest_neurons
from mechprobe.summaries.phrases import TEST, amount, count_passing, estimate, positions_of, region
from mechprobe.summaries.terms import terms_in
from mechprobe.summaries.texts import TextTable, Transcripts

YES, UNCLEAR, NOT_SHOWN, NOT_TESTED = "Yes", "Unclear", "Not shown", "Not tested"
USED = "Is it used?"


@dataclass(frozen=True)
class Answer:
    """A question, a verdict of a few words or none, and a sentence or two of evidence.

    `details` are further sentences, which the report tells after all the answers.

    Example:
        mp.Answer("Does it grow?", "Yes", "The norm doubles every 6 layers.")
    """

    question: str
    verdict: str
    text: str
    details: list[str] = field(default_factory=list)

    @property
    def brief(self) -> str:
        """The question and its verdict."""
        return f"{self.question} {self.verdict}." if self.verdict else self.question

    def __str__(self) -> str:
        return f"{self.brief} {self.text}"


class Summary:
    """What the terminal, a run's folder and the report say of a result.

    This class suits any result. A subclass that names an `analysis` is used for that one's results.

    Example:
        print(mp.summary_of(result).line())
    """

    analysis: ClassVar[str] = ""
    # What most limits the map, for a figure that will be seen without its summary.
    limit: ClassVar[str] = ""
    # Whether the sites' curves belong on one axis.
    sites_compare: ClassVar[bool] = True

    def __init__(self, result: xr.Dataset) -> None:
        self.result = result

    def ask(self) -> list[Answer]:
        """The analysis's questions, answered. The default names the strongest cell."""
        result, best, score = self.result, self.opening_cell, self.score
        question = f"Where is it {'furthest from zero' if score.two_sided else 'highest'}?"
        found = f"{score.title} is {estimate(result, best)} at {best}."
        if not is_tested(result):
            return [Answer(question, "", f"{found} The cells were not tested against chance.")]
        if not best.passes:
            return [Answer(question, NOT_SHOWN, f"{found} That could be chance.")]
        details = [f"{count_passing(result)} {TEST}, in {region(result, passing(result))}."]
        return [Answer(question, "", found, details)]

    def figures(self) -> dict[str, Maps | Charts]:
        """By the name of its file, each figure. The report opens on the first maps."""
        if self.result.low.ndim == 1:
            return {"curves": self.curves()}
        return {"heatmap": Maps(self.score.label, {"": self.score.name})} | strongest_neurons(
            self.result, self.score.label
        )

    def diagrams(self) -> dict[str, Diagram]:
        """By the name of its file, each graph. The report shows the first."""
        return {}

    def tables(self) -> dict[str, tuple[pd.DataFrame, Format]]:
        """By the name of its file, each table."""
        return {"cells": (cell_table(self.result), CELLS)}

    def text_tables(self) -> list[TextTable]:
        """The report's tables of what the model wrote."""
        return []

    def transcripts(self) -> Transcripts | None:
        """The examples that the report colours token by token."""
        return None

    def exports(self) -> dict[str, Callable[[Path], None]]:
        """By its name, what writes each file in another tool's format."""
        return {}

    def curves(self) -> Charts:
        """The score by layer."""
        note = "Bands and bars are 95% intervals, each for its own point. That of a mean errs wide."
        if "role" in self.result.coords and "entity" in self.result.role:
            note += " Entity tokens name what the question asks about."
        charts = score_charts(self.result, self.score.label)
        return Charts(f"By {charts[0].x_label.lower()}", note, charts, self.sites_compare)

    def marks(self, column: str) -> tuple[xr.DataArray, str] | None:
        """The cells that a column's map marks, and what a mark means."""
        p_value = self.columns.get(f"{self.columns[column].measure.interval}p_value")
        if p_value is None or p_value.values.isnull().all():
            return None
        return p_value.values <= SIGNIFICANCE_LEVEL, f"passes {TEST}"

    def test_of(self, column: str) -> str:
        """The column of p-values that is told beside a cell's value, if it has one."""
        return f"{self.columns[column].measure.interval}p_value"

    def untested(self) -> list[str]:
        """What a reader might take the run to cover, and it doesn't. Each names its option."""
        result, asked = self.result, self.result.attrs.get("positions", ALL).split(",")
        if "position" not in cell_axes(result) or ALL in asked:
            return []
        if asked == [QUESTION]:
            has_evidence = "{evidence}" in result.attrs.get("template", "")
            where = "the evidence, or any" if has_evidence else "any"
            return [f"{where} token before the question (--positions)"]
        return [f"any position but {positions_of(result)} (--positions)"]

    def approximations(self) -> list[str]:
        """A sentence for each kind of number that was estimated and not measured."""
        return []

    def method(self) -> str:
        """What headings call the analysis."""
        return str(self.result.attrs["analysis"]).replace("_", " ")

    def extras(self) -> list[str]:
        """What else tells apart two runs of one task and model in a list."""
        return [f"seed {seed}"] if (seed := self.result.attrs.get("seed")) else []

    def subject(self) -> list[str]:
        """What was measured: the model and its edits."""
        return [self.result.attrs.get("model", ""), *edit_names(self.result)]

    @cached_property
    def columns(self) -> dict[str, Column]:
        """What there is to show of each cell."""
        return columns(self.result)

    @cached_property
    def leading_cell(self) -> Cell:
        """The cell whose score stands for the run."""
        return ranked(self.result, 1)[0]

    @property
    def opening_cell(self) -> Cell:
        """The cell that the first answer is about."""
        return self.leading_cell

    @property
    def caveat(self) -> str:
        """The `limit`, or what limits this result in particular."""
        return self.limit

    @property
    def limits(self) -> list[str]:
        """What is told right after the answers: what wasn't tested, and what is only estimated."""
        lines = [f"{NOT_TESTED}: {'; '.join(untested)}."] if (untested := self.untested()) else []
        told = any(self.limit in answer.text for answer in self.answers)
        return [*lines, *self.approximations(), *([] if told else [self.limit])]

    def small_print(self) -> str:
        """What stands under a figure that will be seen without its summary."""
        return " ".join(filter(None, [self.caveat, *self.approximations()]))

    @property
    def noun(self) -> str:
        """What one cell is called. Along a single axis, it is one of that axis's steps."""
        first, *others = cell_axes(self.result)
        return "cell" if others else axis_title(self.result, first).lower()

    @property
    def score(self) -> Measure:
        """The main measure, as it is shown."""
        return self.columns[score_of(self.result).name].measure

    @cached_property
    def answers(self) -> list[Answer]:
        """What `ask` gives, under the result's own headline if it has one."""
        first, *rest = self.ask()
        return [replace(first, text=self.result.attrs.get("headline", first.text)), *rest]

    @property
    def details(self) -> list[str]:
        """The sentences that follow the answers, ending with the result's own notes."""
        lines = [line for answer in self.answers for line in answer.details]
        return [*lines, *attribute(self.result, "notes")]

    def headings(self, protocol: str = "") -> list[str]:
        """The task; and what tells this run from others of it: the model, edits and method."""
        protocol = protocol or self.result.attrs.get("protocol", "")
        setting = [*self.subject(), self.method()]
        if protocol in (*PROTOCOLS, RETIRED):  # Other analyses store their own name there.
            setting.append(f"{protocol} protocol")
        return [self.result.attrs.get("task", "Unnamed task"), " · ".join(filter(None, setting))]

    def about(self, column: str) -> tuple[list[str], str]:
        """The headings and the small print of one column's map, when it is seen alone."""
        return self.headings(), self.small_print()

    def terms(self, *texts: str) -> dict[str, str]:
        """The terms in these texts with their definitions, and the score's if it brings one."""
        score = score_of(self.result)
        found = terms_in(*texts, axes=self._axis_nouns())
        return found | ({score.title: score.definition} if score.definition else {})

    def score_line(self) -> str:
        """The run's leading score, and where it is."""
        cell = self.leading_cell
        line = f"{amount(self.result, cell.value, of_possible=True)} at {cell}"
        return f"{line}, which could be chance" if self.could_be_chance(cell) else line

    def could_be_chance(self, cell: Cell) -> bool:
        """Whether a cell's score was tested, and failed."""
        return is_tested(self.result) and not cell.passes

    def line(self) -> str:
        """The run in one line, for the terminal."""
        tested = [a.brief for a in self.answers if a.verdict not in ("", NOT_TESTED)]
        return " ".join([*tested, f"{self.score_line()}."])

    def brief(self) -> list[str]:
        """The answers and their limits, for the terminal."""
        return [*map(str, self.answers), *self.limits]

    def lines(self) -> list[str]:
        """The run in full: the answers and their limits, the details, and the answers' terms."""
        lines = [*self.brief(), "", *(f"- {line}" for line in self.details)]
        if terms := self.terms(*(answer.text for answer in self.answers)):
            lines += ["", "Terms:", *(f"  {term}: {meaning}" for term, meaning in terms.items())]
        return lines

    def __str__(self) -> str:
        return "\n".join(self.lines())

    def _axis_nouns(self) -> list[str]:
        return [axis_title(self.result, axis).lower() for axis in cell_axes(self.result)]
