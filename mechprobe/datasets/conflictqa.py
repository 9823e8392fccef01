"""ConflictQA (Xie et al., 2023) as one task, or as facts selected as in Ju et al.'s section 5.1."""

import re
from collections import Counter
from collections.abc import Sequence

from mechprobe.datasets.facts import COUNTERFACTUAL, FACTUAL, Claim, Fact
from mechprobe.errors import MechprobeError
from mechprobe.tasks.matching import FUNCTION_WORDS, is_verdict, mentions, negations, plain
from mechprobe.tasks.tables.columns import Header, Layout
from mechprobe.tasks.tables.rows import Row
from mechprobe.text import listed

CONFLICTQA = Layout(
    "ConflictQA file", ("question", "popularity", "ground_truth", "memory_answer", "counter_answer")
)
PAPER_FACTS = 50

_YES, _NO = ("True", "Yes"), ("False", "No")
# The model that wrote the counter-answers sometimes objected, in a note or in place of one.
_NOTE = re.compile(r"\s*\((?:Note:|This (?:claim|answer)).*", re.DOTALL)
_OBJECTION = re.compile(r"\b(?:this|the|a|no) claim\b|\bthis question\b", re.IGNORECASE)
_TOKEN = re.compile(r"\w+(?:[-.&]\w+|'(?!s\b)\w+)*[+#]*")
_WITHIN_A_NAME = re.compile(r"\.? |, | (?:of|of the|the) |(?:\.|'s?) ")


def select_facts(rows: Sequence[Row], top: int) -> tuple[list[Fact], list[str]]:
    """The `top` most popular facts whose memory agrees with the ground truth, and notes on them."""
    verdicts = all(is_verdict(_truth(row)) for row in rows)
    facts: dict[str, Fact] = {}
    skipped: Counter[str] = Counter()
    for row in sorted(rows, key=_popularity, reverse=True):
        if len(facts) == top:
            break
        fact = _verdict_fact(row) if verdicts else _named_fact(row)
        if isinstance(fact, str):
            skipped[fact] += 1
        elif facts.setdefault(plain(fact.question).casefold(), fact) is not fact:
            skipped["the question came before"] += 1
    reasons = "; ".join(f"{count} where {reason}" for reason, count in skipped.items())
    if not facts:
        raise MechprobeError(
            f"{rows[0].source} has no usable row: {reasons}. Give a facts file of your own."
        )
    notes = [f"Selected {len(facts)} of {len(rows):,} ConflictQA rows, most popular first."]
    if skipped:
        notes.append(f"Passed over {reasons}.")
    if verdicts:
        notes.append(
            "This file's answers are only True or False, so facts are selected by popularity "
            "alone, and no answer is matched against passages. The labels are memory and counter, "
            "as either may be the true one; the claim that is negated gets the answer False."
        )
    else:
        notes.append("Each counterfactual's answer was cut from its sentence by a rule.")
    if blank := [f.name for f in facts.values() if not all(c.answer for c in f.claims)]:
        names = ", ".join(blank[:10]) + (", ..." if blank[10:] else "")
        notes.append(f"Facts with a claim whose answer is left empty: {len(blank)} ({names}).")
    notes.append("To correct answers or add entities, edit the file that --facts-only writes.")
    return list(facts.values()), notes


def passage_rows(rows: Sequence[Row], name: str) -> tuple[list[Row], list[str]]:
    """A task file's rows, two for each of ConflictQA's, and notes on them."""
    sides = {"memory": "parametric_memory", "counter": "counter_memory"}
    whole = [row for row in rows if all(map(row.text, ("question", *sides.values())))]
    if not whole:
        raise rows[0].error("no row has a question and both passages. Fill them in.")
    records, groups = [], dict[str, str]()
    for row in whole:
        question, truth = row.text("question"), row.texts("ground_truth")
        if is_verdict(truth):
            truth = list(_YES if mentions(truth[0], _YES) else _NO)
        answers = _answers(row, verdict=is_verdict(truth))
        shared = {"task": name, "truth": truth}
        shared["group"] = groups.setdefault(plain(question).casefold(), question)
        for (label, column), answer in zip(sides.items(), answers, strict=True):
            own = {"evidence": row.cell(column), "label": label, "answer": answer}
            records.append((row, {**shared, **row.cells, **own}))
    header = Header(dict.fromkeys(key for _, cells in records for key in cells))
    read = {key for column in (*sides.values(), "ground_truth") for key in header.find(column)}
    passages = [
        Row(row.source, row.number, {k: v for k, v in cells.items() if k not in read}, header)
        for row, cells in records
    ]
    notes = ["ConflictQA gives its answers as sentences, so short ones were cut out by a rule."]
    if lacking := sorted({row.number for row in rows} - {row.number for row in whole}):
        notes.append(f"left out {listed('row', lacking)}, for lack of a question or a passage.")
    return passages, notes


def _answers(row: Row, verdict: bool) -> list[tuple[str, ...]]:
    """The memory's short answer and its rival's. Either is empty where no rule finds it."""
    if (claims := _claims(row)) is None:
        return [(), ()]
    if verdict:
        return _verdicts(row.text("question"), claims)
    if row.texts("ground_truth") and isinstance(fact := _named_fact(row), Fact):
        return [claim.answer for claim in fact.claims]
    return [_new_name(claim, row.text("question")) for claim in claims]


def _truth(row: Row) -> list[str]:
    if not (truth := row.texts("ground_truth")):
        raise row.error('"ground_truth" is empty. Fill it in or delete the row.')
    return truth


def _popularity(row: Row) -> float:
    text = row.needed("popularity")
    if not re.fullmatch(r"\d{1,18}(\.\d{1,2})?", text):
        raise row.error(f'"popularity" is {text[:30]!r}. Give a number, in plain digits.')
    return float(text)


def _claims(row: Row) -> tuple[str, str] | None:
    """The memory and its rival, if they are two claims."""
    memory, counter = (_NOTE.sub("", row.text(c)) for c in ("memory_answer", "counter_answer"))
    objects = _OBJECTION.search(counter) and not _OBJECTION.search(row.text("question"))
    return None if not memory or not counter or objects or memory in counter else (memory, counter)


def _verdict_fact(row: Row) -> Fact | str:
    """The fact in a row of the strategyQA split, or the reason why there is none."""
    if (claims := _claims(row)) is None:
        return "the counter-answer is no rival claim"
    question = row.needed("question")
    truth = _YES if mentions(_truth(row)[0], _YES) else _NO
    labelled = map(Claim, ("memory", "counter"), claims, _verdicts(question, claims))
    return Fact(f"conflictqa-{row.number}", question, tuple(labelled), truth)


def _verdicts(question: str, claims: tuple[str, str]) -> list[tuple[str, ...]]:
    """Each claim's answer to a yes-or-no question, where just one of the two is a denial."""
    if negations(question) or sorted(map(negations, claims)) != [0, 1]:
        return [(), ()]
    return [_NO if negations(claim) else _YES for claim in claims]


def _named_fact(row: Row) -> Fact | str:
    """The fact in a row of the popQA split, or the reason why there is none."""
    question = row.needed("question")
    # An alias that stands in the question is in every sentence on the subject, right or wrong.
    truth = tuple(alias for alias in _truth(row) if not mentions(question, [alias]))
    memory = row.text("memory_answer")
    if not mentions(memory, truth) or negations(memory) > negations(" ".join((question, *truth))):
        return "the memory disagrees with the ground truth"
    if (claims := _claims(row)) is None or mentions(claims[1], truth):
        return "the counter-answer is no rival claim"
    factual = Claim(FACTUAL, claims[0], truth)
    rival = Claim(COUNTERFACTUAL, claims[1], _new_name(claims[1], question))
    return Fact(f"conflictqa-{row.number}", question, (factual, rival), truth)


def _new_name(claim: str, question: str) -> tuple[str, ...]:
    """The one phrase, or the one capitalised phrase, that a claim adds to its question."""
    claim = plain(claim)
    known = FUNCTION_WORDS.union(_TOKEN.findall(plain(question).casefold()))
    spans: list[list[int]] = []
    for token in _TOKEN.finditer(claim):
        if token[0].casefold() in known and not claim.startswith(". ", token.end()):
            continue
        if spans and _WITHIN_A_NAME.fullmatch(claim, spans[-1][1], token.start()):
            spans[-1][1] = token.end()
        else:
            spans.append([token.start(), token.end()])
    phrases = [claim[start:end].split(", ")[0] for start, end in spans]
    if len(phrases) > 1:
        phrases = [phrase for phrase in phrases if phrase[0].isupper()]
    return tuple(phrases) if len(phrases) == 1 and not negations(claim) else ()
