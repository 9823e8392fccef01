"""`accuracy`: does the model give the answer that its prompt calls for?"""

import dataclasses
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
import xarray as xr

from mechprobe.analyses.analysis import Analysis
from mechprobe.analyses.behaviour.answering import (
    DEFAULT_THINKING_TOKENS,
    Said,
    reply_text,
    short_answers,
)
from mechprobe.analyses.behaviour.judging import judge
from mechprobe.analyses.behaviour.scores import MEASURES, Scores
from mechprobe.analyses.behaviour.summary import REPLY_PREFIX, AccuracySummary
from mechprobe.analyses.study import Scope, Setup, Study
from mechprobe.arguments import as_count
from mechprobe.edits.edit import Edit, as_edits, unseen
from mechprobe.edits.selection import LAST_OF_PROMPT
from mechprobe.engine.decode import decode
from mechprobe.engine.executor import Executor
from mechprobe.engine.metrics import LogitDiff, evaluate
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import each_position, spans_in
from mechprobe.locations.spans import QUESTION, REPLY
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.prompts.answers import Answers, contrast
from mechprobe.prompts.encode import Prompts, check_context, encode_closed_book
from mechprobe.results.schema import Axis, as_column, unit_axis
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
    max_thinking_tokens: int = DEFAULT_THINKING_TOKENS,
    template: str | None = None,
    drop_unmatched: bool = False,
    batch_size: int | None = None,
    progress: bool = False,
) -> Scores:
    """Decode a greedy reply to every example, and look for the answer's aliases in it.

    Where an erasure or adapter was fitted on some of the examples, only the others are scored. On
    a task of token ids, the reply is one token. Where the task has rivals, each answer's logit is
    also weighed against its rival's, at the first token where the two differ.

    A model that opens with `<think>` is scored on what follows its reasoning. Its logits are
    weighed with thinking turned off, where its chat template can do that.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task, with answers.
        edits: Interventions, applied in order.
        closed_book: Leave the evidence out, to see whether the model knew the fact.
        max_new_tokens: A reply also ends with its first line.
        max_thinking_tokens: The room for reasoning, beside those.
        template: The prompt, with `{evidence}` and then `{question}` in it.
        drop_unmatched: Leave out the examples that lack a span which an edit needs.
        batch_size: Examples per forward pass. The default goes by their length.
        progress: Show progress on standard error.

    Returns:
        The `replies`, with their `table` by label and the `overall` shares. `save_result`,
        `compare` and `report` take it as they take any result.

    Raises:
        MechprobeError: The task has no answers, or a prompt leaves no room for a reply.

    Example:
        print(mp.accuracy(model, task.select(range(4))).table)
    """
    analysis = Accuracy(
        closed_book=closed_book,
        max_new_tokens=max_new_tokens,
        max_thinking_tokens=max_thinking_tokens,
        template=template,
        drop_unmatched=drop_unmatched,
    )
    model = load_model(model)
    edits = as_edits(edits, model.cfg)
    result = analysis(model, task, edits, batch_size, progress=progress)
    return Scores(AccuracySummary(result).replies, result, analysis.matched(task, edits))


@dataclass(frozen=True, kw_only=True)
class Accuracy(Analysis):
    """`accuracy` as a value, with that function's options. It gives the `result` of its scores."""

    closed_book: bool = False
    max_new_tokens: int = DEFAULT_NEW_TOKENS
    max_thinking_tokens: int = DEFAULT_THINKING_TOKENS

    maps_cells: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("max_new_tokens", "max_thinking_tokens"):
            vars(self)[option] = as_count(option, getattr(self, option))

    @property
    def reads_next_token(self) -> bool:
        return False

    @property
    def writes_replies(self) -> bool:
        return True

    def check(self, setup: Setup) -> None:
        check_scorable(setup.prompts, setup.cfg, self.max_new_tokens)
        if self.closed_book:
            _check_closed_book(setup.task, setup.edits)

    def run(self, study: Study) -> xr.Dataset:
        """The first `subset` is all the examples, and each of the others is a label."""
        task, excerpts = study.task, study.excerpts
        examples = unseen(task, study.edits) or list(range(len(task)))
        direct = _without_thinking(study)
        replies = scored_replies(
            study.executor,
            direct.answers,
            examples,
            self.max_new_tokens,
            self.closed_book,
            self.max_thinking_tokens,
            direct.executor,
        )
        scores, labels = Scores(replies), replies.label.to_numpy()
        table = pd.concat(
            [pd.DataFrame(scores.overall, ["(all)"]), scores.table.drop("", errors="ignore")]
        )
        score = MEASURES["follows" if replies.follows.notna().any() else "true"]
        within = np.c_[np.ones(len(labels), bool), labels[:, None] == table.index.to_numpy()[1:]]
        ends = {f"{score.name}_{end}": end for end in ("low", "high")}
        values = {ends.get(name, name): table[name].to_numpy() for name in table}
        rows = task.rows and [task.rows[i] for i in examples]
        units = unit_axis(list(labels), list(replies.group), rows, [excerpts[i] for i in examples])
        result = self.result(
            study,
            score,
            torch.tensor(np.where(within, replies[[score.name]].to_numpy(float), np.nan)),
            [Axis("subset", table.index.tolist(), "Label")],
            units=units._replace(steps=examples),
            values=values | {"p_value": np.full(len(table), np.nan)},  # There is no chance level.
            measures=MEASURES.values(),
            closed_book=int(self.closed_book),
            table=" ".join(table),
            join=direct.answers.join,
            warnings=list(_thinking_warnings(replies, study, direct)),
        )
        own = replies.loc[:, "reply":].items()
        return result.assign(
            {f"{REPLY_PREFIX}{n}": ("example", as_column(list(v))) for n, v in own}
        )


class _NextToken(Scope):
    """The prompts whose next token `accuracy` reads."""

    reads_next_token = writes_replies = True


def _without_thinking(study: Study) -> Study:
    """The study in which to read the next token. It is another only if the prompts then differ."""
    task = study.task
    if not (task.chat and (task.answer_ids or any(task.rivals or ()))):
        return study
    direct = Study(study.model, task, study.edits, _NextToken(), study.runtime)
    return study if direct.prompts.input_ids == study.prompts.input_ids else direct


def _thinking_warnings(replies: pd.DataFrame, study: Study, direct: Study) -> Iterator[str]:
    yield from direct.prompts.notes
    if "thinking" not in replies:
        return
    if cut_off := replies.example[replies.thinking_cut_off == 1].tolist():
        yield (
            f"{study.task.where_all(cut_off)}: the reasoning never ended, so these count as giving "
            "no answer. Raise --max-thinking-tokens (max_thinking_tokens=)."
        )
    if "logit_diff" in replies and direct is study:
        yield (
            "The model reasons before it answers, and thinking wasn't turned off. So the logit "
            "difference is read before its reasoning, where it wouldn't give the answer."
        )


def check_scorable(prompts: Prompts, cfg: Any, most: int) -> None:
    """Refuse a task with no answers, or whose prompts leave no room for `most` more tokens."""
    if not (task := prompts.task).answer_ids:
        if not any(task.answers or ()) and not task.truth and not any(task.truths or ()):
            raise MechprobeError(
                f'Task "{task.name}" has no answers to look for. Add an answer column: what a '
                "model should say after each prompt."
            )
        check_context(prompts, cfg.n_ctx, most - 1)


def _check_closed_book(task: Task, edits: Sequence[Edit]) -> None:
    """Refuse what can't be asked with no evidence."""
    if not task.evidence:
        kind = "whole prompts" if task.has_text else "token ids"
        raise MechprobeError(f"A task of {kind} has no evidence to leave out. Drop closed_book.")
    used = (p for edit in edits for p in each_position(edit.positions) if p != LAST_OF_PROMPT)
    for span in spans_in(tuple(used)):
        if span not in (QUESTION, REPLY):
            raise MechprobeError(
                f'A closed-book prompt has no span "{span}". Leave out closed_book, or that edit.'
            )


def scored_replies(
    executor: Executor,
    answers: Answers,
    examples: Sequence[int],
    most: int,
    closed_book: bool = False,
    most_thinking: int = DEFAULT_THINKING_TOKENS,
    direct: Executor | None = None,
) -> pd.DataFrame:
    """Replies of up to `most` tokens to these examples, as `Scores.replies` holds them.

    Where a single next token is read, that is in the `direct` prompts, if there are any.
    """
    task, examples = executor.prompts.task, list(examples)
    rows, labels = task.rows, task.labels or [""] * len(task)
    groups = effective_groups(task)[0] or list(map(str, range(len(task))))
    prompt_of: Sequence[Any] = range(len(task))
    if closed_book:
        # There is one reply to each question, so the questions are the sample.
        groups = [task.question_of(i) if not task.shared_question else "" for i in range(len(task))]
        executor, prompt_of, direct = _without_evidence(executor, task), groups, None
    if task.answer_ids:
        scored = _score_ids(direct or executor, task, examples)
    else:
        asked = {prompt_of[example]: example for example in reversed(examples)}
        opening = len(answers.opening)
        said = short_answers(executor, sorted(asked.values()), most, most_thinking, opening)
        scored = _score_text(task, {i: said[asked[prompt_of[i]]] for i in examples})
    if any(answers.rivals):
        scored = scored.assign(**_against_rivals(direct or executor, answers, examples))
    else:
        scored = scored.drop(columns="rival")
    columns = {
        "task": task.name,
        "example": examples,
        "row": pd.array([rows[i] if rows else None for i in examples], "Int64"),
        "group": [groups[i] for i in examples],
        "label": [labels[i] for i in examples],
    }
    return pd.DataFrame(columns).join(scored)


def _score_ids(executor: Executor, task: Task, examples: list[int]) -> pd.DataFrame:
    """The reply is one token."""
    ids, rows = decode(executor, examples, 1), []
    for i in examples:
        follows, rival = (
            not {*ids[i]}.isdisjoint(own(i)) for own in (task.answer_ids_of, task.rival_ids_of)
        )
        rows.append(
            {
                "reply": reply_text(executor.model.tokenizer, ids[i]).strip()
                if task.has_text
                else "".join(map(str, ids[i])),
                "follows": float(follows),
                "true": math.nan,
                "hedges": 0,
                "rival": float(rival),
                "outcome": "answer" if follows else "rival" if rival else "other",
            }
        )
    return pd.DataFrame(rows)


def _score_text(task: Task, said: dict[int, Said]) -> pd.DataFrame:
    """Judge what was said after each example's prompt."""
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
        {"reply": own.answer} | judge(task, i, own.answer, offered[contest[i]].values())
        for i, own in said.items()
    )
    _, thinking, cut_off = zip(*said.values(), strict=True)
    if any(thinking) or any(cut_off):
        scored = scored.assign(thinking=thinking, thinking_cut_off=list(map(int, cut_off)))
    return scored


def _against_rivals(
    executor: Executor, answers: Answers, examples: list[int]
) -> dict[str, pd.Series]:
    task, own, rivals = executor.prompts.task, answers.own, answers.rivals
    found = {i: contrast(own[i], rivals[i]) for i in examples if own[i] and rivals[i]}
    if tied := [example for example, parting in found.items() if parting is None]:
        logging.getLogger(__name__).warning(
            "%s: the answer equals its rival or one starts the other, so no token tells them "
            "apart. These have no logit difference.",
            task.where_all(tied),
        )
    kept = {example: parting for example, parting in found.items() if parting is not None}
    scores = evaluate(executor, LogitDiff(list(kept.values())), list(kept)).tolist()
    logit_diff = pd.Series(scores, list(kept), float).reindex(examples).reset_index(drop=True)
    beats = (logit_diff > 0).astype(float).where(logit_diff.notna())
    return {"beats_rival": beats, "logit_diff": logit_diff}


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
