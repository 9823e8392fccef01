"""What scored replies and a dose-response curve say."""

from functools import cached_property

import pandas as pd

from mechprobe.results.cells import Cell, ranked
from mechprobe.results.reading import is_tested
from mechprobe.results.schema import attribute
from mechprobe.storage.formats import REPLIES, Format
from mechprobe.summaries.figures import PALETTE, Chart, Charts, Maps, Series, colour, series_of
from mechprobe.summaries.phrases import TEST, amount, estimate, interval
from mechprobe.summaries.summary import NOT_SHOWN, UNCLEAR, YES, Answer, Summary
from mechprobe.text import plural, visible

# An accuracy's result holds each column of its replies, by example, under this prefix.
REPLY_PREFIX = "replies_"

_DOSE_PANELS = {
    "kl": "Damage to other tokens",
    "unrelated_kl": "Damage on unrelated prompts",
}


class AccuracySummary(Summary):
    """The first `subset` is all the examples, and each of the others is a label."""

    analysis = "accuracy"

    def ask(self) -> list[Answer]:
        result, overall = self.result, self.result.isel(subset=0)
        lines = []
        for name, (measure, _, inference) in self.columns.items():
            if inference or name == "examples" or overall[name].isnull():
                continue
            form = ".0%" if measure.percent else "z.2f"
            low, high = (float(overall[f"{measure.interval}{end}"]) for end in ("low", "high"))
            within = f" ({interval(low, high, form)})" if pd.notna(low) else ""
            lines.append(f"{measure.label}: {float(overall[name]):{form}}{within}.")
        text = f"Of {plural(int(overall.examples), 'example')}: {lines[0][0].lower()}{lines[0][1:]}"
        details = lines[1:]
        for label in result.subset.values[1:].tolist():
            (cell,) = ranked(result.sel(subset=[label]), 1)
            details.append(f'With the label "{visible(label)}": {estimate(result, cell)}.')
        if count := int(self.replies["hedges"].sum()):
            details.append(f"{count} of the replies that give the answer name another one too.")
        return [Answer("Does the model answer?", "", text, details)]

    def figures(self) -> dict[str, Maps | Charts]:
        result = self.result
        shares = [
            (name, measure.title)
            for name, (measure, values, inference) in self.columns.items()
            if measure.percent and not inference and values.notnull().any()
        ]
        series = [series_of(result, *share, colour(index)) for index, share in enumerate(shares)]
        names = [visible(name) for name in result.subset.values.tolist()]
        chart = Chart("Greedy replies", "Label", "Share of examples", series, 1, names=names)
        return {"accuracy": Charts("By label", "Bars are 95% intervals.", [chart])}

    def tables(self) -> dict[str, tuple[pd.DataFrame, Format]]:
        scores = (
            self.result.isel(subset=slice(1, None)) if self.result.subset.size > 1 else self.result
        )
        names = self.result.attrs["table"].split()
        score = self.score.name
        source = {f"{score}_low": "low", f"{score}_high": "high"}
        table = pd.DataFrame(
            {
                "task": self.result.attrs["task"],
                "label": scores.subset.values if self.result.subset.size > 1 else "",
            }
            | {name: scores[source.get(name, name)].values for name in names}
        )
        return super().tables() | {"replies": (self.replies, REPLIES), "accuracy": (table, REPLIES)}

    def method(self) -> str:
        return "accuracy, closed book" if self.result.attrs.get("closed_book") else "accuracy"

    @cached_property
    def opening_cell(self) -> Cell:
        return ranked(self.result.isel(subset=[0]), 1)[0]

    @cached_property
    def replies(self) -> pd.DataFrame:
        """A row for each scored example, as `replies.csv` has it."""
        result = self.result
        columns = {
            "task": result.attrs["task"],
            "example": result.example.values,
            "row": pd.array([row if row >= 0 else None for row in result.row.values], "Int64"),
            "group": result.group.values,
            "label": result.label.values,
        }
        own = [str(name) for name in result if str(name).startswith(REPLY_PREFIX)]
        return pd.DataFrame(columns | {n.removeprefix(REPLY_PREFIX): result[n].values for n in own})


class DoseSummary(Summary):
    analysis = "dose_response"

    def ask(self) -> list[Answer]:
        result, best, question = self.result, self.opening_cell, "Does steering move the answer?"
        at, metric = result.sel(best.where), self.score.title.removeprefix("Change in ")
        text = f"At {best}, the {metric} moves by {estimate(result, best)}."
        damage = f"The other tokens' divergence there is {float(at.kl):.2g} nats."
        details = [] if self.score.name == "kl" else [damage]
        verdict = YES
        if result.sizes["random"]:
            random = float(abs(at[f"random_{self.score.name}"]).max())
            size = amount(result, random).lstrip("+")
            text += f" Random vectors of equal norm move it by at most {size}."
            verdict = YES if abs(best.value) > random else UNCLEAR
        if not is_tested(result):
            verdict = ""
        elif not best.passes:
            verdict, text = NOT_SHOWN, f"No strength passes {TEST}. {text}"
        return [Answer(question, verdict, text, details)]

    def figures(self) -> dict[str, Maps | Charts]:
        result, about = self.result, self.result.attrs
        x, x_label = result.strength.values, f"Strength (1 is a norm of {about['norm']:.3g})"
        charts, effect = [], {self.score.name: "Effect on the answer"}
        for name, title in (effect | _DOSE_PANELS | effect).items():
            if name in result:
                series = [series_of(result, name, "the steering vector", PALETTE[0])]
                series += [
                    Series("random, of equal norm", "#a0a0a0", x, values, faint=True)
                    for values in result[f"random_{name}"].values
                ]
                label = self.score.label if name in effect else "KL divergence (nats)"
                charts.append(Chart(title, x_label, label, series, scale="linear"))
        weighed = " against ".join(
            f'"{about[side]}"' for side in ("answer", "rival") if about[side]
        )
        note = (
            f"The change from the model with no steering, for {weighed or 'the answers of the task'}. "
            "Damage to other tokens counts the answer and its rival as one outcome. Bands are 95% "
            "intervals, each for its own strength."
        )
        return {
            "doses": Charts("By strength", " ".join([note, *attribute(result, "notes")]), charts)
        }

    def method(self) -> str:
        return self.result.attrs["steer"]
