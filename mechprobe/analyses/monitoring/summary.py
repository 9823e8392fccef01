"""What a monitor's scores say, and the transcripts that show them."""

import math
from functools import cached_property

import numpy as np
import pandas as pd

from mechprobe.results.cells import Cell, ranked
from mechprobe.storage.formats import TOKEN_SCORES, Format
from mechprobe.summaries.figures import PALETTE, Chart, Charts, Maps, series_of
from mechprobe.summaries.phrases import estimate, interval
from mechprobe.summaries.summary import NOT_SHOWN, NOT_TESTED, YES, Answer, Summary
from mechprobe.summaries.texts import Transcript, Transcripts
from mechprobe.text import visible

_SHOWN_OF_A_KIND, _MOST_TOKENS = 2, 2000
# A prompt's first token often lies far from all others, and would bleach them.
_FULL_COLOUR = 0.95


class MonitorSummary(Summary):
    """The first `subset` is all the examples, and each of the others is a label."""

    analysis = "monitor"
    limit = "The probe was fitted at one position, so its scores at other tokens are uncalibrated."

    def ask(self) -> list[Answer]:
        result, about = self.result, self.result.attrs
        question, at = "Does it rank the examples rightly?", visible(about["positions"])
        details = [
            f'The probe was fitted at {visible(about["fitted_at"])} of "{about["fitted_on"]}".'
        ]
        if "auroc" not in result:
            mean = f"{self.score.title} at {at}: {estimate(result, self.leading_cell)} on average."
            text = f"That takes examples with and without the probe's label. {mean}"
            return [Answer(question, NOT_TESTED, text, details)]
        text = (
            f'At {at}, the AUROC for "{visible(about["positive"])}" is '
            f"{self._rate('auroc', '.2f')}. Recall at {100 * about['fpr']:g}% false positives is "
            f"{self._rate('recall')}."
        )
        if "fixed_recall" in result:
            text += (
                f" The threshold that training fixed catches {self._rate('fixed_recall')}, with "
                f"{self._rate('fixed_fpr')} false positives."
            )
        verdict = YES if result.auroc_low > 0.5 else NOT_SHOWN
        return [Answer(question, "Reversed" if result.auroc_high < 0.5 else verdict, text, details)]

    def figures(self) -> dict[str, Maps | Charts]:
        series = [series_of(self.result, self.score.name, "mean", PALETTE[0])]
        names = [visible(name) for name in self.result.subset.values.tolist()]
        title = f"At {visible(self.result.attrs['positions'])}"
        chart = Chart(title, "Label", visible(self.score.title), series, names=names)
        return {"monitor": Charts("By label", "Bars are 95% intervals.", [chart])}

    def tables(self) -> dict[str, tuple[pd.DataFrame, Format]]:
        result = self.result
        example, index = result.token_score.notnull().values.nonzero()
        columns = {"example": result.example.values[example], "token_index": index}
        columns |= {name: result[name].values[example] for name in ("label", "example_score")}
        columns |= {n: result[n].values[example, index] for n in ("token_text", "token_score")}
        return super().tables() | {"tokens": (pd.DataFrame(columns), TOKEN_SCORES)}

    def transcripts(self) -> Transcripts | None:
        if not any(self.result.token_text.values[0]):  # The text was left out.
            return None
        shown = [self._transcript(example, title) for example, title in self._extremes().items()]
        sizes = np.abs(np.concatenate([each["values"] for each in shown]))
        reach = float(np.quantile(sizes, _FULL_COLOUR)) or 1
        less = f", less the fitted mean of {self.score.centre:.3g}" * bool(self.score.centre)
        note = (
            f"{self.score.title} at each token{less}: orange is above zero and blue below, and "
            f"full colour is {reach:.3g}. Point at a token for its number. {self.limit}"
        )
        best = "auroc" in self.result or "example_target" in self.result
        title = f"The {'best and worst' if best else 'highest and lowest'} transcripts"
        return Transcripts(title=title, note=note, reach=reach, examples=shown)

    def score_line(self) -> str:
        if "auroc" not in self.result:
            return super().score_line()
        return f"AUROC {float(self.result.auroc):.2f} at {visible(self.result.attrs['positions'])}"

    def method(self) -> str:
        return f"monitor at {self.result.attrs['probe']}"

    @cached_property
    def leading_cell(self) -> Cell:
        return ranked(self.result.isel(subset=[0]), 1)[0]

    def _rate(self, name: str, form: str = ".0%") -> str:
        rate, low, high = (float(self.result[f"{name}{end}"]) for end in ("", "_low", "_high"))
        return "unknown" if math.isnan(rate) else f"{rate:{form}} ({interval(low, high, form)})"

    def _extremes(self) -> dict[int, str]:
        """The examples to show, each with the reason. Each kind takes those of its lowest keys."""
        result, scores = self.result, self.result.example_score.values
        kinds = {"Highest": -scores, "Lowest": scores}
        if "example_target" in result:
            missed = abs(scores - result.example_target.values)
            kinds = {"Best: nearest its target": missed, "Worst: furthest from its target": -missed}
        elif "auroc" in result:
            own = result.label.values == result.attrs["positive"]
            positive, negative = np.where(own, scores, np.nan), np.where(own, np.nan, scores)
            kinds = {
                "Best: a positive that scores highest": -positive,
                "Best: a negative that scores lowest": negative,
                "Worst: a positive that scores lowest": positive,
                "Worst: a negative that scores highest": -negative,
            }
        chosen: dict[int, str] = {}
        for title, keys in kinds.items():
            count = min(_SHOWN_OF_A_KIND, math.ceil(np.isfinite(keys).sum() / 2))
            chosen |= {n: title for n in keys.argsort()[:count].tolist() if n not in chosen}
        return chosen

    def _transcript(self, example: int, title: str) -> Transcript:
        own = self.result.isel(example=example).dropna("token_index", subset=["token_score"])
        where = f"row {int(own.row)}" if own.row >= 0 else f"example {int(own.example)}"
        about = [where, visible(own.label.item()), f"score {float(own.example_score):.3g}"]
        if own.token_score.size > _MOST_TOKENS:
            about.append(f"the last {_MOST_TOKENS:,} of {own.token_score.size:,} tokens")
        values = own.token_score.values[-_MOST_TOKENS:] - self.score.centre
        return Transcript(
            title=title,
            about=" · ".join(filter(None, about)),
            tokens=own.token_text.values[-_MOST_TOKENS:].tolist(),
            values=[float(f"{value:.3g}") for value in values],
        )
