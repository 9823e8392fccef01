"""What frozen probes do on other data, by outcome."""

from functools import cached_property

from mechprobe.analyses.probing.summary import prediction_figures, rates
from mechprobe.arguments import choose
from mechprobe.results.cells import Cell, ranked
from mechprobe.results.measures import OUTCOME
from mechprobe.results.reading import Column, cell_axes, columns, scores
from mechprobe.summaries.figures import Charts, Maps
from mechprobe.summaries.phrases import estimate, fit, layers_of
from mechprobe.summaries.summary import YES, Answer, Summary
from mechprobe.text import joined, plural, visible

_VERDICTS = {"transfers": YES, "miscalibrated": "Only in rank", "reverses": "No, it reverses"}
_RANKINGS = ("auroc", "spearman")
_MOST_TARGETS = 3


class TransferSummary(Summary):
    analysis = "transfer"
    limit = "Bits below zero are worse than a constant guess: a miscalibrated or reversed probe."

    def ask(self) -> list[Answer]:
        result, question = self.result, "Does it transfer?"
        source = visible(result.attrs.get("fitted_on", ""))
        probe = f'A probe fitted on "{source}"' if source else "A frozen probe"
        if not (found := [name for name in _VERDICTS if name in result.outcome]):
            text = f"{probe} isn't shown to read these examples, rightly or in reverse."
            return [Answer(question, "Nothing found", text)]
        counts, details, size = [], [], plural(int(scores(result).count()), "cell")
        for name in found:
            cells, title = result.outcome == name, OUTCOME.categories[name][0]
            where = f" ({layers_of(cells)})" if "layer" in cells.dims else ""
            counts.append(f"{title} at {int(cells.sum()):,} of {size}{where}")
            cell = self._clearest(name)
            details.append(f"It {title} at {cell}: {estimate(result, cell)}{fit(result, cell)}.")
        details += rates(result, self.leading_cell)
        verdict = _VERDICTS[found[0]] if len(found) == 1 else "It depends on the cell"
        return [Answer(question, verdict, f"{probe} {joined(counts)}.", details)]

    def figures(self) -> dict[str, Maps | Charts]:
        own = super().figures() | prediction_figures(self.result, self.opening_cell)
        return {"outcomes": self.outcomes(), **own}

    def outcomes(self, measure: str | None = None) -> Maps:
        """The outcomes beside a measure, which has a map for each numeric target."""
        known = [
            name for name in (*_RANKINGS, "accuracy", "recall", "bits", "r2") if name in self.result
        ]
        measure = choose("measure", measure or known[0], known)
        own = [(c.measure.title, n) for n, c in self.columns.items() if c.values.name == measure]
        maps = dict([("Outcome", "outcome"), *own[:_MOST_TARGETS]])
        return Maps(f"Outcome beside {own[0][0]}", maps)

    def test_of(self, column: str) -> str:
        """The outcome has the test that decided it. The bits' own says nothing of a reversal."""
        return "finding_p_value" if column == "outcome" else ""

    @cached_property
    def columns(self) -> dict[str, Column]:
        result, found = self.result, columns(self.result)
        if "rank_p_value" in found:
            found["rank_p_value"] = found["rank_p_value"]._replace(inference=True)
        by_rank = result.outcome.isin(["miscalibrated", "reverses"])
        p_value = result.p_value.where(~by_rank, result.get("rank_p_value", float("nan")))
        finding = found["p_value"]._replace(values=p_value.transpose(*cell_axes(result)))
        return found | {"finding_p_value": finding}

    def method(self) -> str:
        source = self.result.attrs.get("fitted_on")
        return f"probes from {source}" if source else super().method()

    def could_be_chance(self, cell: Cell) -> bool:
        return False  # A reversal is a finding too, and its bits never pass.

    @cached_property
    def leading_cell(self) -> Cell:
        outcomes = self.result.outcome
        return self._clearest(next(name for name in OUTCOME.categories if name in outcomes))

    def _clearest(self, outcome: str) -> Cell:
        result, cells = self.result, self.result.outcome == outcome
        if outcome in ("miscalibrated", "reverses"):
            ranking = next((result[n] for n in _RANKINGS if n in result), result.bits)
            ranking = ranking.mean(set(ranking.dims) - set(cells.dims))
            ranking = (-ranking if outcome == "reverses" else ranking).where(cells)
            cells = ranking == ranking.max()
        # Where all examples look alike, as in layer 0, each scores zero, which beats any mistake.
        elif (varied := cells & (result.high > result.low)).any():
            cells = varied
        return ranked(result, 1, among=cells)[0]


class LayerMatrixSummary(TransferSummary):
    analysis = "transfer_by_layer"
    limit = "Outcomes allow for the whole matrix. No probe is scored on a group that it saw."

    def method(self) -> str:
        return " · ".join([Summary.method(self), self.result.attrs["cell"]])


class TaskMatrixSummary(LayerMatrixSummary):
    analysis = "transfer_by_task"
