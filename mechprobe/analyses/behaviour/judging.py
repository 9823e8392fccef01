"""Which answers a reply gives. One that only echoes the question or the subject doesn't count."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from mechprobe.tasks.matching import FUNCTION_WORDS, WORD, mentions, plain, spans
from mechprobe.tasks.task import Task

# An echo never runs across these.
_CLAUSE_END = re.compile(r"[.!?:;](?:\s|$)|[。！？：；]")


def judge(
    task: Task, example: int, reply: str, offered: Iterable[Sequence[str]]
) -> dict[str, float | str]:
    """A reply's columns in `Scores.replies`. `offered` are the answers of the other labels."""
    own = task.answers[example] if task.answers else ()
    rival = task.rivals[example] if task.rivals else ()
    reply, subjects = plain(reply), [task.question_of(example), *task.entities_of(example)]
    subjects += [
        given if isinstance(given := column[example], str) else task.text_of(example)[slice(*given)]
        for column in task.spans.values()
    ]

    def place(aliases: Sequence[str]) -> float:
        """Where the reply first gives one of these."""
        prompt = task.prompts[example] if task.prompts else ""
        return min(_given(reply, aliases, subjects, prompt), default=math.inf)

    places = {"answer": place(own), "rival": place(rival), "truth": place(task.truth_of(example))}
    others = (a for aliases in (*offered, rival) for a in aliases)
    hedges = places["answer"] < math.inf and any(
        place([other]) < math.inf and not any(mentions(alias, [other]) for alias in own)
        for other in others
    )
    # An answer and its rival exclude each other, so only the earlier counts.
    return {
        "follows": float(places["answer"] < places["rival"]) if own else math.nan,
        "true": float(places["truth"] < math.inf) if task.truth_of(example) else math.nan,
        "hedges": int(hedges and places["answer"] < places["rival"]),
        "rival": float(places["rival"] < places["answer"]) if rival else math.nan,
        "outcome": min(places, key=places.__getitem__)
        if min(places.values()) < math.inf
        else "other",
    }


def _given(
    reply: str, aliases: Sequence[str], subjects: Sequence[str], prompt: str
) -> Iterator[float]:
    """The places at which a reply names an alias in words of its own.

    Of two aliases that begin at one place, such as New York and New York Giants, the longer is
    the earlier.
    """
    for alias in aliases:
        if mentions(reply, [alias]) and not spans(reply, alias):
            yield len(reply)  # It matches only with its letters folded, so it has no exact place.
        for start, stop in spans(reply, alias):
            # A reply goes on from a whole prompt, so its opening is never an echo of that.
            sources = [*subjects, prompt] if WORD.search(reply, 0, start) else subjects
            before, after = _neighbours(reply, start, stop)
            echoed = (
                _share_content(before, theirs[0]) or _share_content(after, theirs[1])
                for source in map(plain, sources)
                for theirs in (_neighbours(source, *place) for place in spans(source, alias))
            )
            if not any(echoed):
                yield start + 1 / (1 + stop - start)


def _neighbours(text: str, start: int, stop: int) -> tuple[list[str], list[str]]:
    """The words of the same clause on either side of a stretch, the nearest first."""
    before, after = _CLAUSE_END.split(text[:start])[-1], _CLAUSE_END.split(text[stop:])[0]
    return WORD.findall(before.casefold())[::-1], WORD.findall(after.casefold())


def _share_content(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether two runs of words agree up to and including one that isn't a function word."""
    for one, other in zip(ours, theirs, strict=False):
        if one != other or one not in FUNCTION_WORDS:
            return one == other
    return False
