"""The user's own passages with the answer swapped: twins that differ in nothing else."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from mechprobe.datasets.facts import Fact
from mechprobe.errors import MechprobeError
from mechprobe.generation.filtering import DUPLICATE, RIVAL, UNSTATED, is_nameable
from mechprobe.generation.generated import Generated
from mechprobe.tasks.audit.duplicates import PassageIndex
from mechprobe.tasks.matching import plain, spans
from mechprobe.tasks.swapping import fill_slots, find_slots, stands_elsewhere
from mechprobe.tasks.tables import read_table
from mechprobe.tasks.tables.columns import Layout
from mechprobe.tasks.tables.grid import read_lines
from mechprobe.tasks.tables.rows import Row

_PASSAGES = Layout("file of passages", ("evidence",))
_BLANK = "{answer}"


def substitute(
    facts: Sequence[Fact], path: Path, count: int | None = None, encoding: str | None = None
) -> Generated:
    """One twin per label from each usable passage, or from the first `count` of each fact."""
    for fact in facts:
        if not all(map(is_nameable, fact.claims)):
            raise MechprobeError(
                f'"{fact.name}" has a claim with no answer, or with just True or False, so there '
                "is nothing to swap. Fill in its answer, or use another writer."
            )
    generated = Generated(
        remedy='Give passages that name one answer of their fact, or have "{answer}" in its place.'
    )
    rows_of = _rows_by_fact(facts, _read(path, encoding), generated)
    for fact in facts:
        index = PassageIndex()
        kept: list[tuple[Row, list[str]]] = []
        for row in rows_of[fact.name]:
            if len(kept) == count:
                break
            twins = _twins(fact, row)
            if isinstance(twins, str):
                generated.dropped[twins] += 1
            elif index.add(twins[0]) is not None:
                generated.dropped[DUPLICATE] += 1
            else:
                kept.append((row, twins))
        if len(kept) < (count or 1):
            generated.short.append(f'"{fact.name}": {len(kept)} usable passages in {path}')
        if kept:
            passages = {c.label: [twins[i] for _, twins in kept] for i, c in enumerate(fact.claims)}
            sources = [row for row, _ in kept] * len(fact.claims)
            groups = [row.text("group") or f"row-{row.number}" for row in sources]
            task = dataclasses.replace(fact.task(passages, twins=False), groups=groups)
            generated.add(task, [f"substitution in {path.name}, row {r.number}" for r in sources])
    return generated


def _read(path: Path, encoding: str | None) -> list[Row]:
    if path.suffix.lower() != ".txt":
        return read_table(path, [_PASSAGES], encoding)[1]
    lines = enumerate(read_lines(path, encoding), start=1)
    return [Row(str(path), number, {"evidence": line}) for number, line in lines if line.strip()]


def _rows_by_fact(
    facts: Sequence[Fact], rows: list[Row], generated: Generated
) -> dict[str, list[Row]]:
    rows_of: dict[str, list[Row]] = {fact.name: [] for fact in facts}
    asking: dict[str, list[str]] = {"": list(rows_of)}
    for fact in facts:
        asking.setdefault(plain(fact.question), []).append(fact.name)
    for row in rows:
        task, question = row.text("task"), plain(row.text("question"))
        names = [task] if task in rows_of else asking.get(question or task, [])
        if len(names) > 1:
            raise row.error('it could belong to several facts. Give it a "task" or a "question".')
        if names:
            rows_of[names[0]].append(row)
        else:
            generated.dropped["of no selected fact"] += 1
    return rows_of


def _twins(fact: Fact, row: Row) -> list[str] | str:
    """The passage for each claim, or the reason why there are none."""
    passage = row.needed("evidence")
    subject = [span for entity in fact.entities for span in spans(passage, entity)]
    named = [c.answer for c in fact.claims if find_slots(passage, c.answer, subject)]
    allowed = 0 if _BLANK in passage else 1
    if len(named) > allowed:
        return RIVAL
    old = [_BLANK] if _BLANK in passage else named[0] if named else row.texts("answer")
    if not (slots := find_slots(passage, old, subject)):
        return UNSTATED
    if stands_elsewhere(passage, old, slots, subject):
        return UNSTATED
    # Lists of one length are taken to run in parallel, as "Sweden|Swedish" and "Italy|Italian" do.
    if {len(claim.answer) for claim in fact.claims} != {len(old)}:
        slots = [slot._replace(alias=0) for slot in slots]
    return [fill_slots(passage, slots, old, claim.answer) for claim in fact.claims]
