"""What a circuit's result says."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

from mechprobe.analyses.circuits.diagram import diagram, place_of
from mechprobe.analyses.circuits.measures import BY_SIZE, FAITHFUL_WITHIN, FAITHFULNESS, RANDOM
from mechprobe.analyses.circuits.stored import chosen_size, edge_table, nodes_of, save_circuit
from mechprobe.results.cells import Cell, ranked
from mechprobe.results.schema import SIGNIFICANCE_LEVEL
from mechprobe.storage.formats import EDGES, Format
from mechprobe.summaries.figures import PALETTE, Chart, Charts, Diagram, Maps, Series, series_of
from mechprobe.summaries.phrases import estimate, interval
from mechprobe.summaries.summary import NOT_SHOWN, NOT_TESTED, UNCLEAR, YES, Answer, Summary
from mechprobe.text import joined, plural

_METHODS = {"learned": "learned mask", "eap-ig": "EAP-IG", "eap": "EAP", "given": "as given"}
_MOST_NAMED = 30
_TERMS = {
    "edge": "what one head, MLP or the input adds to the stream, as one later part reads it",
    "faithful": f"with a faithfulness within {FAITHFUL_WITHIN} of 1",
    "error per pair": "how far a pair's metric is from the whole model's, as a share of the mean "
    "difference between clean and corrupted; errors that cancel in faithfulness show here",
}


class CircuitSummary(Summary):
    """It speaks of the smallest faithful circuit, or else of the most faithful."""

    analysis = "circuit"
    limit = "A circuit is one set of edges that is sufficient, and not the only one."

    def ask(self) -> list[Answer]:
        return [self._faithful(), self._tested(), self._only()]

    def figures(self) -> dict[str, Maps | Charts]:
        result, panels = self.result, []
        for own, random in zip(BY_SIZE, RANDOM, strict=True):
            series = [
                series_of(result, own.name, _METHODS[result.method], PALETTE[0]),
                series_of(result, random.name, "random circuits", PALETTE[-1]),
            ]
            if own is FAITHFULNESS:
                x = series[0].x
                series.append(Series("the whole model", PALETTE[2], x, np.ones(len(x)), faint=True))
            logarithmic = result["size"].min() > 0 and result.sizes["size"] > 1
            panels.append(
                Chart(
                    own.title, "Edges", own.label, series, None, "log" if logarithmic else "linear"
                )
            )
        note = f"On {self._pairs}. Bands and bars are 95% intervals, each for its own size."
        return {"sizes": Charts("By size", note, panels)}

    def diagrams(self) -> dict[str, Diagram]:
        return {"circuit": diagram(self.result, self.size)}

    def tables(self) -> dict[str, tuple[pd.DataFrame, Format]]:
        return super().tables() | {"edges": (self.edges, EDGES)}

    def exports(self) -> dict[str, Callable[[Path], None]]:
        return dict.fromkeys(
            ["circuit.json", "circuit.graphml"], partial(save_circuit, self.result)
        )

    def method(self) -> str:
        return f"circuit, {_METHODS[self.result.method]}"

    def terms(self, *texts: str) -> dict[str, str]:
        general = {t: m for t, m in super().terms(*texts).items() if t == self.score.title}
        return general | {t: m for t, m in _TERMS.items() if t in " ".join(texts).lower()}

    def score_line(self) -> str:
        return f"Faithfulness {self.opening_cell.value:z.2f} with {plural(self.size, 'edge')}"

    @cached_property
    def size(self) -> int:
        """The size of the circuit that it speaks of."""
        return chosen_size(self.result)

    @cached_property
    def edges(self) -> pd.DataFrame:
        """That circuit's edges."""
        return edge_table(self.result, self.size)

    @cached_property
    def opening_cell(self) -> Cell:
        return ranked(self.result.sel(size=[self.size]), 1)[0]

    @property
    def _pairs(self) -> str:
        return plural(
            self.result.sizes["pair"], "held-out pair" if self.result.found_on else "pair"
        )

    def _faithful(self) -> Answer:
        result, cell = self.result, self.opening_cell
        at, faithful = result.sel(size=self.size), abs(cell.value - 1) <= FAITHFUL_WITHIN
        which = (
            "The smallest faithful size is" if faithful else "No size is faithful. The closest is"
        )
        text = (
            f"{which if result.found_on else 'It has'} {self.size:,} of {result.sizes['edge']:,} "
            f"edges, with a faithfulness of {estimate(result, cell)} on {self._pairs}. Random "
            f"circuits of that size have {float(at.random_faithfulness):z.2f}."
        )
        details = [self._of_size(size) for size in result["size"].values.tolist()]
        if "cmd" in result.attrs:
            details.append(f"MIB's CMD, the area between faithfulness and 1, is {result.cmd:.3f}.")
        clean, corrupted = (float(result[f"{n}_metric"].mean()) for n in ("clean", "corrupted"))
        details.append(
            f"The whole model's mean {result.pair_metric} there is {clean:z.2f} on the clean "
            f"prompts, and {corrupted:z.2f} on the corrupted ones."
            + f" Circuits were found on {result.found_on:,} other pairs."
            * bool(result.found_on)
        )
        nodes = sorted(nodes_of(self.edges), key=lambda name: [n or 0 for n in place_of(name)])
        heads, mlps = ([name for name in nodes if name[0] == kind] for kind in "am")
        named = f": {', '.join(heads + mlps)}" if 0 < len(heads) <= _MOST_NAMED else ""
        details.append(
            f"The circuit of {self.size:,} goes through {plural(len(heads), 'head')} and "
            f"{plural(len(mlps), 'MLP')}{named}."
        )
        # An interval that reaches twice as far from 1 leaves the matter open.
        narrow = max(1 - cell.low, cell.high - 1) <= 2 * FAITHFUL_WITHIN
        verdict = (YES if narrow else UNCLEAR) if faithful else NOT_SHOWN
        question = f"Is {'a' if result.found_on else 'the'} circuit faithful?"
        return Answer(question, verdict, text, details)

    def _of_size(self, size: int) -> str:
        at = {name: float(column.values.sel(size=size)) for name, column in self.columns.items()}

        def told(name: str, prefix: str) -> str:
            low, high = at[f"{prefix}low"], at[f"{prefix}high"]
            return f"{at[name]:z.2f}" + f" ({low:z.2f} to {high:z.2f})" * bool(pd.notna(low))

        return (
            f"{plural(size, 'edge')}: faithfulness {told('faithfulness', '')}, error per pair "
            f"{told('error', 'error_')}, KL {told('kl', 'kl_')} nats."
        )

    def _tested(self) -> Answer:
        question, table = "Which of its edges matter?", self.edges
        if "effect" not in table:
            return Answer(question, NOT_TESTED, "No edge was taken out.")
        passing = table[table.effect_p_value <= SIGNIFICANCE_LEVEL]
        text = (
            f"Taken out one at a time, {len(passing):,} of {plural(len(table), 'edge')} change the "
            f"metric by more than chance, in a test over all of them (p ≤ {SIGNIFICANCE_LEVEL})."
        )
        if passing.empty:
            return Answer(question, NOT_SHOWN, text)
        best = passing.iloc[0]
        text += (
            f" Without {best.edge}, faithfulness changes by {-best.effect:+.2f} "
            f"({interval(-best.effect_high, -best.effect_low)})."
        )
        following = [f"{row.edge} ({-row.effect:+.2f})" for row in passing[1:6].itertuples()]
        details = [f"The next largest changes come from taking out {joined(following)}."] * bool(
            following
        )
        return Answer(question, "", text, details)

    def _only(self) -> Answer:
        text = self.limit
        if "halves" in self.edges and self.size:
            text += (
                " Found on each half of the pairs alone, two circuits of this size overlap in "
                f"{self.result.overlap:.0%} of their edges."
            )
        return Answer("Is it the only one?", "", text)
