"""`accuracy`: does the model give the answer that its prompt calls for?"""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from mechprobe.analyses.behaviour.judging import judge
from mechprobe.analyses.behaviour.scores import Accuracy
from mechprobe.analyses.study import Scope
from mechprobe.edits.edit import Edit, apply_edits, as_edits, unseen
from mechprobe.engine.contrasts import logit_differences
from mechprobe.engine.decode import decode, reply_text
from mechprobe.engine.executor import Executor
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import spans_in
from mechprobe.locations.spans import QUESTION
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.prompts.answers import Contrast, alias_ids, contrast
from mechprobe.prompts.encode import Prompts, check_context, encode, encode_closed_book
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import effective_groups

DEFAULT_NEW_TOKENS = 40


def accuracy(
    model: ModelSource,
    task: Task,
    edits: Edit | Iterable[Edit] = (),
    *,
    closed_book: bool = False,
    max_new_tokens: int = DEFAULT_NEW_TOKENS,
    template: str | None = None,
    drop_unmatched: bool = False,
    batch_size: int | None = None,
    progress: bool = False,
) -> Accuracy:
    """Decode a greedy reply to every example, and look for the answer's aliases in it.

    Where an erasure or adapter was fitted on some of the examples, only the others are scored. On
    a task of token ids, the reply is one token. Where the task has rivals, each answer's logit is
    also weighed against its rival's, at the first token where the two differ.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task, with answers.
        edits: Interventions, applied in order.
        closed_book: Leave the evidence out, to see whether the model knew the fact.
        max_new_tokens: A reply also ends with its first line.
        template: The prompt, with `{evidence}` and then `{question}` in it.
        drop_unmatched: Leave out the examples that lack a span which an edit needs.
        batch_size: Examples per forward pass. The default goes by their length.
        progress: Show progress on standard error.

    Returns:
        The `replies`, with their `table` by label and the `overall` shares.

    Raises:
        MechprobeError: The task has no answers, or a prompt leaves no room for a reply.

    Example:
        print(mp.accuracy(model, task.select(range(4))).table)
    """
    model = load_model(model)
    edits = as_edits(edits, model.cfg)
    task = Scope(drop_unmatched=drop_unmatched).matched(task, edits)
    prompts = scorable(task, model.tokenizer, model.cfg, template, max_new_tokens)
    if closed_book:
        check_closed_book(task, edits)
    executor = apply_edits(model, prompts, edits, Runtime(batch_size, progress=progress))
    return score(executor, unseen(task, edits) or range(len(task)), max_new_tokens, closed_book)


def scorable(task: Task, tokenizer: Any, cfg: Any, template: str | None, most: int) -> Prompts:
    """The task's prompts, if it has answers and the context has room for `most` more tokens."""
    prompts = encode(task, tokenizer, cfg, template)
    if most < 1:
        raise MechprobeError(f"max_new_tokens can't be {most}. Give 1 or more.")
    if task.has_text:
        if not any(task.answers or ()) and not task.truth and not any(task.truths or ()):
            raise MechprobeError(
                f'Task "{task.name}" has no answers to look for. Add an answer column: what a '
                "model should say after each prompt."
            )
        check_context(prompts, cfg.n_ctx, most - 1)
    return prompts


def check_closed_book(task: Task, edits: Sequence[Edit]) -> None:
    """Refuse what can't be asked with no evidence."""
    if not task.evidence:
        kind = "whole prompts" if task.has_text else "token ids"
        raise MechprobeError(f"A task of {kind} has no evidence to leave out. Drop closed_book.")
    for span in (span for edit in edits for span in spans_in(edit.positions)):
        if span != QUESTION:
            raise MechprobeError(
                f'A closed-book prompt has no span "{span}". Leave out closed_book, or that edit.'
            )


def score(
    executor: Executor, examples: Sequence[int], most: int, closed_book: bool = False
) -> Accuracy:
    """Score replies of up to `most` tokens to these examples."""
    task, examples = executor.prompts.task, list(examples)
    rows, labels = task.rows, task.labels or [""] * len(task)
    groups = effective_groups(task)[0] or list(map(str, range(len(task))))
    if not task.has_text:
        scored = _score_ids(executor, task, examples)
    elif closed_book:
        # There is one reply to each question, so the questions are the sample.
        groups = [task.question_of(i) if not task.shared_question else "" for i in range(len(task))]
        scored = _score_text(_without_evidence(executor, task), task, examples, most, groups)
    else:
        scored = _score_text(executor, task, examples, most, range(len(task)))
    columns = {
        "task": task.name,
        "example": examples,
        "row": pd.array([rows[i] if rows else None for i in examples], "Int64"),
        "group": [groups[i] for i in examples],
        "label": [labels[i] for i in examples],
    }
    return Accuracy(pd.DataFrame(columns).join(scored), task)


def _score_ids(executor: Executor, task: Task, examples: list[int]) -> pd.DataFrame:
    ids = decode(executor, examples, 1)
    follows = [ids[i] == [task.answer_ids[i]] for i in examples]
    return pd.DataFrame(
        {
            "reply": ["".join(map(str, ids[i])) for i in examples],
            "follows": list(map(float, follows)),
            "true": math.nan,
            "hedges": 0,
            "outcome": ["answer" if right else "other" for right in follows],
        }
    )


def _score_text(
    executor: Executor, task: Task, examples: list[int], most: int, prompt_of: Sequence[Any]
) -> pd.DataFrame:
    """Examples with one value in `prompt_of` have the same prompt, which is answered once."""
    asked = {prompt_of[example]: example for example in reversed(examples)}
    ids = decode(executor, sorted(asked.values()), most)
    replies = [reply_text(executor, ids[asked[prompt_of[example]]]) for example in examples]
    # The other labels' answers to the same question. Whole prompts compete only within a group.
    contest = (
        task.groups or range(len(task))
        if task.prompts
        else list(map(task.question_of, range(len(task))))
    )
    offered: dict[Any, dict[str, Sequence[str]]] = defaultdict(dict)
    for same, label, aliases in zip(contest, task.labels, task.answers or (), strict=False):
        offered[same][label] = aliases
    scored = pd.DataFrame(
        {"reply": reply} | judge(task, example, reply, offered[contest[example]].values())
        for example, reply in zip(examples, replies, strict=True)
    )
    if not any(task.rivals or ()):
        return scored.drop(columns="rival")
    differences = logit_differences(executor, _contrasts(executor, task, examples))
    logit_diff = pd.Series([differences.get(example, math.nan) for example in examples])
    beats = (logit_diff > 0).astype(float).where(logit_diff.notna())
    return scored.assign(beats_rival=beats, logit_diff=logit_diff)


def _contrasts(executor: Executor, task: Task, examples: list[int]) -> dict[int, Contrast]:
    prompts, model = executor.prompts, executor.model
    answers, rivals = (
        alias_ids(prompts, column, model.tokenizer, model.cfg)
        for column in (task.answers, task.rivals)
    )
    found = {i: contrast(answers[i], rivals[i]) for i in examples if answers[i] and rivals[i]}
    if tied := [example for example, parting in found.items() if parting is None]:
        logging.getLogger(__name__).warning(
            "%s: the answer equals its rival or one starts the other, so no token tells them "
            "apart. These have no logit difference.",
            task.where_all(tied),
        )
    return {example: parting for example, parting in found.items() if parting is not None}


def _without_evidence(executor: Executor, task: Task) -> Executor:
    """Edits find their tokens by counting from the question, so they carry over."""
    prompts = encode_closed_book(task, executor.model.tokenizer, executor.model.cfg)
    asked = [
        [pieces[origin:] for pieces, origin in zip(each.pieces, each.origins, strict=True)]
        for each in (prompts, executor.prompts)
    ]
    if executor.bindings and asked[0] != asked[1]:
        raise MechprobeError(
            "The closed-book prompt's question doesn't line up with this template's, so the edits "
            "can't be placed in it. Leave out the template or the edits."
        )
    return dataclasses.replace(executor, prompts=prompts, shareable=[0] * len(task))
