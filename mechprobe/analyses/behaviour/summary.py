"""What scored replies and a dose-response curve say."""

from functools import cached_property

import pandas as pd

from mechprobe.results.cells import Cell, ranked
from mechprobe.results.reading import is_tested
from mechprobe.results.schema import attribute
from mechprobe.storage.formats import REPLIES, Format
from mechprobe.summaries.figures import PALETTE, Chart, Charts, Maps, Series, colour, series_of
from mechprobe.summaries.phrases import TEST, estimate, interval
from mechprobe.summaries.summary import NOT_SHOWN, UNCLEAR, YES, Answer, Summary
from mechprobe.summaries.texts import TextTable
from mechprobe.text import joined, plural, visible

# An accuracy's result holds each column of its replies, by example, under this prefix.
REPLY_PREFIX = "replies_"

_VECTORS = {"steered": "The steering vector", "random": "A random vector of equal norm"}
_PROMPT_SHOWN = 400
_MOST_LABELS = 6
_DOSE_PANELS = {"kl": "Damage to other tokens", "unrelated_kl": "Damage on unrelated prompts"}


class AccuracySummary(Summary):
    """The first `subset` is all the examples, and each of the others is a label."""

    analysis = "accuracy"

    def ask(self) -> list[Answer]:
        overall, lines = self.result.isel(subset=0), []
        for name, (measure, _, inference) in self.columns.items():
            if inference or name == "examples" or overall[name].isnull():
                continue
            form = ".0%" if measure.percent else "z.2f"
            low, high = (float(overall[f"{measure.interval}{end}"]) for end in ("low", "high"))
            within = f" ({interval(low, high, form)})" if pd.notna(low) else ""
            lines.append(f"{measure.label}: {float(overall[name]):{form}}{within}.")
        if count := int(self.replies["hedges"].sum()):
            lines.append(f"{count} of the replies that give the answer name another one too.")
        text = f"{lines[0]} That is of {plural(int(overall.examples), 'example')}."
        if 1 < self.result.subset.size - 1 <= _MOST_LABELS:
            shares = self.result[self.score.name].to_series().iloc[1:].items()
            each = [f'{share:.0%} for "{visible(str(label))}"' for label, share in shares]
            text += f" By label, it is {joined(each)}."
        return [Answer("Does the model answer?", "", " ".join([text, *lines[1:]]))]

    def figures(self) -> dict[str, Maps | Charts]:
        result = self.result
        shares = [c.measure for c in self.columns.values() if c.values.notnull().any()]
        shares = [measure for measure in shares if measure.percent]
        series = [series_of(result, m.name, m.title, colour(i)) for i, m in enumerate(shares)]
        names = [visible(name) for name in result.subset.values.tolist()]
        chart = Chart("Greedy replies", "Label", "Share of examples", series, 1, names=names)
        return {"accuracy": Charts("By label", "Bars are 95% intervals.", [chart])}

    def tables(self) -> dict[str, tuple[pd.DataFrame, Format]]:
        result, score = self.result, self.score.name
        own = result.isel(subset=slice(1, None)) if result.subset.size > 1 else result
        source = {f"{score}_low": "low", f"{score}_high": "high"}
        labels = own.subset.values if result.subset.size > 1 else ""
        columns = {name: own[source.get(name, name)].values for name in own.attrs["table"].split()}
        table = pd.DataFrame({"task": result.attrs["task"], "label": labels} | columns)
        return super().tables() | {"replies": (self.replies, REPLIES), "accuracy": (table, REPLIES)}

    def method(self) -> str:
        return "accuracy, closed book" if self.result.attrs.get("closed_book") else "accuracy"

    @cached_property
    def leading_cell(self) -> Cell:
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
        verdict = YES if is_tested(result) else ""
        if result.sizes["random"]:
            random = float(abs(at[f"random_{self.score.name}"]).max())
            text += f" Random vectors of equal norm move it by up to {random:.2g}."
            verdict = verdict and (YES if abs(best.value) > random else UNCLEAR)
        if self.could_be_chance(best):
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
        note = "Each is a change from the model with no steering. Bands are 95% intervals."
        if about["answer"] and about["rival"]:
            note = f'The answer is "{about["answer"]}", and its rival "{about["rival"]}". {note}'
        note = " ".join([note, *attribute(result, "notes")])
        return {"doses": Charts("By strength", note, charts)}

    def tables(self) -> dict[str, tuple[pd.DataFrame, Format]]:
        replies = self.replies
        return super().tables() | ({} if replies.empty else {"replies": (replies, REPLIES)})

    def text_tables(self) -> list[TextTable]:
        tables = []
        for _, own in () if self.replies.empty else self.replies.groupby("asked"):
            prompt, vectors = own["prompt"].iloc[0], [name for name in _VECTORS if name in own]
            cut = "…" * (len(prompt) > _PROMPT_SHOWN) + prompt[-_PROMPT_SHOWN:]
            rows = [[f"{x:g}", *texts] for x, *texts in own[["strength", *vectors]].values.tolist()]
            header = ["Strength", *map(_VECTORS.__getitem__, vectors)]
            tables.append(
                TextTable(title="Replies by strength", prompt=cut, header=header, rows=rows)
            )
        return tables

    @cached_property
    def replies(self) -> pd.DataFrame:
        """A row for each prompt that was `asked` and each strength, unless text was left out."""
        names = {
            n: str(n).removeprefix(REPLY_PREFIX) for n in self.result if REPLY_PREFIX in str(n)
        }
        if not names or not any(self.result.replies_prompt.values):
            return pd.DataFrame()
        table = self.result[list(names)].to_dataframe(["asked", "strength"])
        return table.rename(columns=names).reset_index()

    def method(self) -> str:
        return self.result.attrs["steer"]
