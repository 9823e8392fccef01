"""Which tokens are an answer: the ones that the model would write after its prompt."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from mechprobe.prompts.encode import Prompts, check_context
from mechprobe.prompts.tokens import tokenize
from mechprobe.tasks.matching import UNSPACED
from mechprobe.text import common_start

Ids = tuple[int, ...]
# The ways to write one answer. None of them starts another.
Aliases = tuple[Ids, ...]
# The log-probability of each of some answers, after the prompt of the example beside it.
Likelihood = Callable[[Sequence[int], Sequence[Ids]], Sequence[float]]

# What no space follows: an opening bracket or quote, a dash, and Chinese and Japanese marks.
_OPENS = re.compile(r"""(?:[(\[{“‘«/$£€\-\u3000-\u303f\uff00-\uff65]|(?:^|[\s(\[{:=])["'`])\Z""")
_CLOSES = re.compile(r"[.,;:!?)\]}%](?!\w)")
# The model is asked about this many examples of each kind of join.
_SAMPLE = 3
# It has a say if it gives each token this many nats more than a blind guess would.
_INFORMED = 2


@dataclass(frozen=True)
class Answers:
    """Each example's answer and rival. Either is empty where the example has none.

    `join` says how they follow their prompts: `space`, `no space`, `mixed`, or nothing for ids.
    """

    own: list[Aliases]
    rivals: list[Aliases]
    join: str
    notes: list[str]

    @property
    def opening(self) -> Ids:
        """The tokens with which every answer and rival begins."""
        return shared_opening(alias for each in (*self.own, *self.rivals) for alias in each)


class Contrast(NamedTuple):
    """An answer against a rival: the tokens that all their aliases share, and what follows those.

    Each alias is cut after the token at which it parts from every alias of the other side.
    """

    shared: Ids
    answers: Aliases
    rivals: Aliases


def contrast(answers: Aliases, rivals: Aliases) -> Contrast | None:
    """An alias that equals or starts one of the other side never parts from it, and is left out."""
    sides: Sequence[Sequence[Ids]] = answers, rivals
    sides = [[a for a in own if a not in other] for own, other in _facing(sides)]
    if not all(sides):
        return None
    cut = [
        [next(start for start in _starts(alias) if start not in other) for alias in own]
        for own, other in _facing(sides)
    ]
    shared = shared_opening([*cut[0], *cut[1]])
    return Contrast(shared, *(tuple(dict.fromkeys(a[len(shared) :] for a in own)) for own in cut))


def shared_opening(aliases: Iterable[Ids]) -> Ids:
    """The tokens with which all of these begin, short of any one's last. One alone has none."""
    if len(distinct := set(aliases)) < 2:
        return ()
    return min(distinct)[: common_start(*(alias[:-1] for alias in distinct))]


def encode_answers(
    prompts: Prompts,
    tokenizer: Any,
    cfg: Any,
    likelihood: Likelihood | None = None,
    given: Sequence[str | int | None] | None = None,
) -> Answers:
    """The task's answers and rivals; or one answer and one rival that are `given` for all.

    With no `likelihood`, the usual rules of writing stand in for the model's choice of join.
    """
    task, examples = prompts.task, range(len(prompts.task))
    columns: list[Sequence[Sequence[str | int]]] = [
        task.answers or list(map(task.answer_ids_of, examples)),
        task.rivals or list(map(task.rival_ids_of, examples)),
    ]
    if given is not None:
        columns = [[[] if one is None else [one]] * len(task) for one in given]
    texts = [
        (example, alias.strip())
        for column in columns
        for example in examples
        for alias in column[example]
        if isinstance(alias, str) and alias.strip()
    ]
    after = cache(lambda ending, answer: encode_answer(ending, answer, tokenizer))

    def ids(example: int, text: str, space: bool) -> Ids:
        return after(prompts.endings[example].text, " " * space + text)

    spaces = _spaces(prompts, texts, ids, cfg, likelihood) if texts else {}

    def aliases(example: int, own: Sequence[str | int]) -> Aliases:
        found = dict.fromkeys(
            ids(example, text, spaces[example, text]) if isinstance(alias, str) else (alias,)
            for alias in own
            if (text := str(alias).strip())
        )
        return tuple(a for a in found if a and not any(s in found for s in _starts(a[:-1])))

    own, rivals = ([aliases(i, column[i]) for i in examples] for column in columns)
    longest = max((len(alias) for each in (*own, *rivals) for alias in each), default=1)
    check_context(prompts, cfg.n_ctx, longest - 1)
    return Answers(own, rivals, *_described(prompts, spaces))


def encode_answer(ending: str, answer: str, tokenizer: Any) -> Ids:
    """The ids of `answer`, with any space before it, after a prompt that ends in `ending`."""

    def ids(text: str) -> Ids:
        return tuple(token.id for token in tokenize(tokenizer, text, as_text=True))

    before, whole = ids(ending), ids(ending + answer)
    if whole[: len(before)] != before:
        # The two would share a token, but the prompt's are fixed. Nothing merges with a newline.
        before, whole = ids("\n"), ids("\n" + answer)
    return whole[len(before) :]


def _spaces(
    prompts: Prompts,
    texts: Sequence[tuple[int, str]],
    ids: Callable[[int, str, bool], Ids],
    cfg: Any,
    likelihood: Likelihood | None,
) -> dict[tuple[int, str], bool]:
    """Whether a space goes before each of these answers.

    Where the prompt's ending leaves it open, the model decides. It does so once for all prompts
    that end alike and answers that begin alike, so that twins join in one way.
    """
    spaces, kinds = {}, defaultdict[Any, list[tuple[int, str]]](list)
    for example, text in texts:
        ending, space = prompts.endings[example]
        spaces[example, text] = _usual(ending, text) if space is None else space
        if space is None:
            begins = text[0].isdigit() if text[0].isalnum() else text[0]
            kinds[*prompts.input_ids[example][-2:], begins].append((example, text))
    if likelihood is None:
        return spaces

    def both_joins(own: list[tuple[int, str]]) -> list[list[tuple[int, Ids]]]:
        """The first answer of the first few examples, with no space and with one."""
        sample = sorted(dict(reversed(own)).items())[:_SAMPLE]
        return [[(i, ids(i, text, space)) for i, text in sample] for space in (False, True)]

    samples = list(map(both_joins, kinds.values()))
    asked = [
        (example, answer)
        for joined, spaced in samples
        for example, answer in joined + spaced
        if 0 < len(answer) <= cfg.n_ctx + 1 - len(prompts.input_ids[example])
    ]
    found = dict(zip(asked, likelihood(*zip(*asked, strict=True)), strict=True)) if asked else {}
    for own, (joined, spaced) in zip(kinds.values(), samples, strict=True):
        without, with_space = (fmean(found.get(a, -math.inf) for a in x) for x in (joined, spaced))
        length = fmean(len(answer) for _, answer in (spaced if with_space > without else joined))
        if max(without, with_space) > length * (_INFORMED - math.log(cfg.d_vocab)):
            spaces |= dict.fromkeys(own, with_space > without)
    return spaces


def _usual(ending: str, answer: str) -> bool:
    """Whether a writer would usually put a space here."""
    return not (_OPENS.search(ending) or UNSPACED.match(ending[-1]) or _CLOSES.match(answer))


def _described(prompts: Prompts, spaces: dict[tuple[int, str], bool]) -> tuple[str, list[str]]:
    """The join, and a sentence on it with a case."""
    firsts = {example: (text, space) for (example, text), space in reversed(spaces.items())}
    counts = Counter(space for _, space in firsts.values())
    if not counts[False]:
        return "space" if counts else "", []
    example = min(example for example, (_, space) in firsts.items() if not space)
    case = f"{prompts.endings[example].text[-16:]!r} + {firsts[example][0][:16]!r}"
    some = f"In {counts[False]:,} of {len(firsts):,} examples the" if counts[True] else "The"
    note = f"{some} answer follows its prompt with no space: {case}. To choose, give space."
    return "mixed" if counts[True] else "no space", [note]


def _starts(alias: Ids) -> list[Ids]:
    return [alias[:n] for n in range(1, len(alias) + 1)]


def _facing(sides: Sequence[Sequence[Ids]]) -> list[tuple[Sequence[Ids], set[Ids]]]:
    """Each side's aliases, with every way in which one of the other side's starts."""
    starts = [{start for alias in own for start in _starts(alias)} for own in sides]
    return list(zip(sides, starts[::-1], strict=True))
