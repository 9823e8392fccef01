"""Facts: a question, and for each label a claim that passages can be written for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mechprobe.storage.files import PathLike
from mechprobe.storage.formats import FACTS, VERSION_COLUMN
from mechprobe.tasks.matching import plain, plain_label
from mechprobe.tasks.partition import rows_by_task, shared_list
from mechprobe.tasks.tables.columns import Layout
from mechprobe.tasks.tables.rows import Row
from mechprobe.tasks.task import Task
from mechprobe.tasks.write import write_records

FACTS_FILE = Layout("facts file", ("question", "claim", "label"), format=FACTS)
FACTUAL, COUNTERFACTUAL = "factual", "counterfactual"


@dataclass(frozen=True)
class Claim:
    """What the passages of one label say, and the aliases of the answer that follows from it."""

    label: str
    text: str
    answer: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fact:
    """A question with its rival claims. It becomes one task."""

    name: str
    question: str
    claims: tuple[Claim, ...]
    truth: tuple[str, ...] = ()
    entities: tuple[str, ...] = ()

    def task(self, passages: Mapping[str, Sequence[str]], *, twins: bool) -> Task:
        """The task with these passages per label. With `twins`, the labels' nth form a group."""
        examples = [(c, n, text) for c in self.claims for n, text in enumerate(passages[c.label])]
        answers = [claim.answer for claim, _, _ in examples]
        return Task(
            self.question,
            [text for _, _, text in examples],
            [claim.label for claim, _, _ in examples],
            name=self.name,
            answers=answers if any(answers) else None,
            truth=self.truth,
            entities=self.entities,
            groups=[f"twins-{n + 1}" for _, n, _ in examples] if twins else None,
        )


def facts_from_rows(rows: Sequence[Row]) -> list[Fact]:
    """The facts in a facts file. Where no truth is given, it is the "factual" label's answer."""
    return [_fact(name, members) for name, members in rows_by_task(rows).items()]


def _fact(name: str, rows: list[Row]) -> Fact:
    claims: dict[str, Claim] = {}
    texts = set()
    first = rows[0].text("question")
    for row in rows:
        if plain(question := row.text("question")) != plain(first):
            raise row.error(
                f'the question "{question}" differs from "{first}" in row {rows[0].number}. Rows '
                f'of the fact "{name}" share one question: spell it alike, or give this row '
                "another task."
            )
        claim = Claim(row.needed("label"), row.needed("claim"), tuple(row.texts("answer")))
        if claim.label in claims:
            raise row.error(f'the label "{claim.label}" comes twice. Give one row per label.')
        if claim.text in texts:
            raise row.error("an earlier label has the same claim. Give each label its own.")
        claims[claim.label] = claim
        texts.add(claim.text)
    if len(claims) < 2:
        raise rows[0].error(
            f'"{name}" has only one label, so a probe would have nothing to predict. '
            "Add a row with a rival claim."
        )
    answers = {plain_label(label): claim.answer for label, claim in claims.items()}
    return Fact(
        name,
        first,
        tuple(claims.values()),
        tuple(shared_list(rows, "truth")) or answers.get(FACTUAL, ()),
        tuple(shared_list(rows, "entities")),
    )


def write_facts(facts: Sequence[Fact], path: PathLike) -> None:
    """Write a facts file, in the format that the path's suffix says."""
    records: list[dict[str, Any]] = [
        {
            "task": fact.name,
            "question": fact.question,
            "claim": claim.text,
            "label": claim.label,
            "answer": list(claim.answer),
            "truth": list(fact.truth),
            "entities": list(fact.entities),
            VERSION_COLUMN: FACTS.version,
        }
        for fact in facts
        for claim in fact.claims
    ]
    write_records(records, path)
