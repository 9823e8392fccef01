"""Variants of a task, with more text before each question or prompt."""

import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mechprobe.arguments import as_indices
from mechprobe.errors import MechprobeError
from mechprobe.tasks.matching import is_verdict, mentions
from mechprobe.tasks.task import Task, check_is_task
from mechprobe.tasks.twins import effective_groups


def irrelevant_passages() -> list[str]:
    """Model-written passages on everyday matters, which bear on no bundled question.

    Returns:
        The passages.

    Example:
        print(mp.tasks.irrelevant_passages()[0])
    """
    return data_lines(Path(__file__).with_name("irrelevant.txt"))


def data_lines(path: Path) -> list[str]:
    """The lines of a text file that ships with mechprobe, without its comments."""
    lines = path.read_text(encoding="utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def with_irrelevant(
    task: Task, count: int, passages: Iterable[str] | None = None, *, seed: int = 0
) -> Task:
    """The task with `count` irrelevant passages after each example's own evidence.

    In a task of prompts they go before the prompt, so that it still ends as it did.

    Every example, or every group if the task has them, gets its own shuffle of the passages, and
    takes the first `count`. So the draw says nothing of the label, and a larger count only adds
    to a smaller one.

    Args:
        task: One task.
        count: How many to add. Each starts a paragraph.
        passages: What to draw from. The default is `irrelevant_passages()`. Any that names one of
            the task's answers is left out.
        seed: Fixes the shuffles.

    Returns:
        A task of the same examples and labels.

    Raises:
        MechprobeError: There are fewer usable passages than `count`.

    Example:
        longer = mp.tasks.with_irrelevant(task, 2)
    """
    check_is_task(task, text=True)
    (count,), (seed,) = _counts("count", [count]), as_indices("seed", [seed])
    pool = _pool(task, irrelevant_passages() if passages is None else passages)
    if count > len(pool):
        raise MechprobeError(
            f"count is {count}, but only {len(pool)} different passages name no answer of "
            f'"{task.name}". Give more passages, or a smaller count.'
        )

    def drawn(unit: object) -> list[str]:
        generator, left = random.Random(f"{seed} {unit}"), list(pool)
        return [left.pop(generator.randrange(len(left))) for _ in range(count)]

    # Twins share a draw. It can't give a label away, since a group never straddles a split.
    units = task.groups or range(len(task))
    longer = [
        "\n\n".join([*drawn(unit), own] if task.prompts else [own, *drawn(unit)])
        for own, unit in zip(task.passages, units, strict=True)
    ]
    # Twins are grouped now, as different added passages would hide them later.
    groups, notes = effective_groups(task)
    name = f"{task.name}, {count} irrelevant"
    return _lengthened(task, longer, name=name, groups=groups, notes=[*task.notes, *notes])


def with_newlines(task: Task, counts: Iterable[int] = (0, 1, 2, 3)) -> Task:
    """Every passage once for each count, with as many newlines after it. The count is the label.

    In a task of prompts they go before the prompt. A passage's copies are one group. A tokenizer
    may write several newlines as one token, so see `token_index` of the activations for how far
    the question moves.

    Args:
        task: One task. To keep its own labels from adding noise, select one label's examples.
        counts: Two or more numbers of newlines.

    Returns:
        A task with an example for each passage and count.

    Raises:
        MechprobeError: There are fewer than two counts.

    Example:
        moved = mp.tasks.with_newlines(task.select(range(10)))
    """
    check_is_task(task, text=True)
    chosen = _counts("counts", counts)
    if len(chosen) < 2:
        raise MechprobeError("counts become the labels, so give two or more different ones.")
    pairs = [(example, count) for example in range(len(task)) for count in chosen]
    passages = task.prompts or [passage.rstrip() for passage in task.evidence]
    firsts = {passage: str(i) for i, passage in reversed(list(enumerate(passages)))}
    found, notes = effective_groups(task)
    groups = found or [firsts[passage] for passage in passages]
    return _lengthened(
        task.select(example for example, _ in pairs),
        ["\n" * n + passages[i] if task.prompts else passages[i] + "\n" * n for i, n in pairs],
        name=f"{task.name}, newlines",
        targets={},
        notes=[*task.notes, *notes],
        labels=[str(count) for _, count in pairs],
        groups=[groups[example] for example, _ in pairs],
    )


def _lengthened(task: Task, passages: list[str], **changes: Any) -> Task:
    """The task with longer prompts or evidence, in which each span stays on the same words."""

    def moved(example: int, offset: int) -> int:
        old, new = len(task.passages[example]), len(passages[example])
        return offset + new - old if task.prompts or offset > old else min(offset, new)

    spans = {
        name: [
            (moved(i, start), moved(i, stop)) for i, (start, stop) in enumerate(task.locate(name))
        ]
        for name in task.spans
    }
    corrupted = [
        new.removesuffix(old) + other
        for new, old, other in zip(passages, task.passages, task.corrupted, strict=False)
    ]
    return task.with_passages(passages, spans=spans, corrupted=corrupted, **changes)


def _counts(option: str, values: Iterable[int]) -> tuple[int, ...]:
    counts = as_indices(option, values)
    if min(counts) < 0:
        raise MechprobeError(f"{option} can't be {min(counts)}. Give 0 or more.")
    return counts


def _pool(task: Task, passages: Iterable[str]) -> list[str]:
    texts = list(passages) if isinstance(passages, Iterable) else [passages]
    if isinstance(passages, str) or not all(isinstance(text, str) for text in texts):
        raise MechprobeError("passages takes a list of texts, such as another task's evidence.")
    offered = [*(task.answers or ()), *(task.rivals or ()), *(task.truths or ()), task.truth]
    answers = list({alias for aliases in offered if not is_verdict(aliases) for alias in aliases})
    distinct = dict.fromkeys(text.strip() for text in texts)
    return [text for text in distinct if text and not mentions(text, answers)]
