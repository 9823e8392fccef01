"""What a knockout says: by which route does the answer reach a position?"""

import itertools

from mechprobe.results.cells import ranked
from mechprobe.results.reading import passing, scores
from mechprobe.summaries.figures import Charts, Maps
from mechprobe.summaries.phrases import TEST, count_passing, estimate, layers_of
from mechprobe.summaries.summary import NOT_SHOWN, Answer, Summary

_QUESTION = "By which route does the answer travel?"
_MOST_ROUTES = 3


class KnockoutSummary(Summary):
    analysis = "knockout"
    limit = (
        "Blocked attention goes to the other tokens, which can do harm of its own; and layers "
        "outside the window can make up for it."
    )

    def ask(self) -> list[Answer]:
        result, metric = self.result, self.score.title.removeprefix("Change in ")
        routes = self._routes(metric)
        details = [
            f"With nothing blocked, the mean {metric} is {float(result.intact.mean()):z.2f}."
        ]
        details.append(f"{count_passing(result)} {TEST}.")
        if len(routes) > _MOST_ROUTES:
            details.append(f"These are the {_MOST_ROUTES} strongest of {len(routes)} such routes.")
        if not routes:
            text = f"No knockout both lowers the {metric} and passes {TEST}."
            return [Answer(_QUESTION, NOT_SHOWN, text, details)]
        return [Answer(_QUESTION, "", " ".join(routes[:_MOST_ROUTES]), details)]

    def figures(self) -> dict[str, Maps | Charts]:
        return {"curves": self.curves(), **super().figures()}

    def method(self) -> str:
        window = self.result.attrs["window"]
        return "attention knockout" + f" in windows of {window} layers" * int(window > 1)

    def _routes(self, metric: str) -> list[str]:
        """A sentence for each position and source whose knockout does harm, the most first."""
        result, found = self.result, []
        harms = passing(result) & (scores(result) < 0)
        for position, source in itertools.product(result.position.values, result.source.values):
            if (own := harms & (result.position == position) & (result.source == source)).any():
                found.append((ranked(result, 1, among=own)[0], layers_of(own)))
        return [
            f"Blocking attention from {cell.words['position']} to the {cell.words['source']} "
            f"lowers the {metric} at {layers}, and most at {cell.words['layer']}: "
            f"{estimate(result, cell)}."
            for cell, layers in sorted(found, key=lambda each: each[0].value)
        ]
