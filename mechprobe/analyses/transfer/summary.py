"""What frozen probes do on other data, by outcome."""

from functools import cached_property

from mechprobe.analyses.probing.summary import prediction_figures
from mechprobe.results.cells import Cell, ranked
from mechprobe.results.measures import OUTCOME
from mechprobe.results.reading import scores
from mechprobe.summaries.figures import Charts, Maps, Matrix
from mechprobe.summaries.phrases import estimate, fit, layers_of
from mechprobe.summaries.summary import YES, Answer, Summary
from mechprobe.text import joined, plural, visible

_VERDICTS = {"transfers": YES, "miscalibrated": "Only in rank", "reverses": "No, it reverses"}


class TransferSummary(Summary):
    analysis = "transfer"
    limit = "Bits below zero mean confident mistakes: a miscalibrated or reversed probe."

    def ask(self) -> list[Answer]:
        result, question = self.result, "Does it transfer?"
        source = visible(result.attrs.get("fitted_on", ""))
        probe = f'A probe fitted on "{source}"' if source else "A frozen probe"
        found = [name for name in _VERDICTS if (result.outcome == name).any()]
        if not found:
            text = (
                f"{probe} isn't shown to read these examples, rightly or in reverse, at any cell."
            )
            return [Answer(question, "Nothing found", text)]
        counts, details, size = [], [], plural(int(scores(result).count()), "cell")
        for name in found:
            cells, title, cell = (
                result.outcome == name,
                OUTCOME.categories[name][0],
                self._clearest(name),
            )
            where = f" ({layers_of(cells)})" if "layer" in cells.dims else ""
            counts.append(f"{title} at {int(cells.sum()):,} of {size}{where}")
            reading = estimate(result, cell) + fit(result, cell)
            details.append(f'The clearest case of "{title}" is {cell}: {reading}.')
        verdict = _VERDICTS[found[0]] if len(found) == 1 else "It depends on the cell"
        return [Answer(question, verdict, f"{probe} {joined(counts)}.", details)]

    def figures(self) -> dict[str, Maps | Charts]:
        maps = {"Outcome": "outcome"}
        if ranking := next((name for name in ("auroc", "spearman") if name in self.columns), ""):
            maps[self.columns[ranking].measure.title] = ranking
        outcomes: dict[str, Maps | Charts] = {"outcomes": Maps(" beside ".join(maps), maps)}
        return outcomes | super().figures() | prediction_figures(self.result, self.opening_cell)

    def method(self) -> str:
        source = self.result.attrs.get("fitted_on")
        return f"probes from {source}" if source else super().method()

    def could_be_chance(self, cell: Cell) -> bool:
        return False  # A reversal is a finding too, and its bits never pass.

    @cached_property
    def opening_cell(self) -> Cell:
        outcomes = self.result.outcome
        return self._clearest(next(name for name in OUTCOME.categories if name in outcomes))

    def _clearest(self, outcome: str) -> Cell:
        result, cells = self.result, self.result.outcome == outcome
        if outcome in ("miscalibrated", "reverses"):
            ranking = next(
                (result[n] for n in ("auroc", "spearman") if n in result), scores(result)
            )
            ranking = ranking.mean(set(ranking.dims) - set(cells.dims))
            ranking = (-ranking if outcome == "reverses" else ranking).where(cells)
            cells = ranking == ranking.max()
        return ranked(result, 1, among=cells)[0]


class LayerMatrixSummary(TransferSummary):
    analysis = "transfer_by_layer"
    limit = (
        "Outcomes allow for the whole matrix. An example that a probe was fitted on, or that "
        "shares a group with one, is scored out of fold."
    )

    def figures(self) -> dict[str, Maps | Charts]:
        outcomes = super().figures()["outcomes"]
        assert isinstance(outcomes, Maps)
        return {"matrix": Matrix(outcomes.title, outcomes.columns)}

    def method(self) -> str:
        return " · ".join([Summary.method(self), self.result.attrs["cell"]])


class TaskMatrixSummary(LayerMatrixSummary):
    analysis = "transfer_by_task"
