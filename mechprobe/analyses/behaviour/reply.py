"""`reply`: the model's own whole replies, as a task."""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from mechprobe.analyses.behaviour.answering import reply_text, take_apart
from mechprobe.analyses.behaviour.judging import judge
from mechprobe.analyses.study import Edits, Scope, Study
from mechprobe.arguments import as_count
from mechprobe.edits.edit import as_edits
from mechprobe.engine.decode import Sampling, decode
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.generation.journal import Journal
from mechprobe.generation.requests import Reply, Request
from mechprobe.locations.positions import spans_in
from mechprobe.locations.spans import ANSWER, ASSISTANT, RIVAL
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.prompts.encode import check_context
from mechprobe.stats.seeds import generator
from mechprobe.storage.files import PathLike
from mechprobe.tasks.task import Task, check_is_task
from mechprobe.tasks.write import check_new, write_tasks

_log = logging.getLogger(__name__)


def reply(
    model: ModelSource,
    task: Task,
    max_new_tokens: int = 200,
    temperature: float = 0,
    samples: int = 1,
    edits: Edits = (),
    *,
    seed: int = 0,
    out: PathLike | None = None,
    template: str | None = None,
    drop_unmatched: bool = False,
    batch_size: int | None = None,
    progress: bool = False,
) -> Task:
    """Let the model write a whole reply to every example.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task of text. The model's replies replace any that it ends in.
        max_new_tokens: Where a reply is cut off, if the model hasn't ended it.
        temperature: 0 is greedy. Above that, tokens are drawn from the whole softmax.
        samples: How many replies each example gets.
        edits: Interventions, applied in order.
        seed: With a prompt, it fixes the samples, whatever the batches and the other examples.
        out: A task file to write. Each reply goes to `OUT.journal` as it ends, so that the same
            call resumes. The other options are as in `capture`.

    Returns:
        The task with the span `reply`, and `samples` examples in a row for each of its own.
        `replies` holds the texts, and `reply_ids` their tokens. Its `column("cut_off")` is "1" or
        "0", and where the task has answers so is `column("follows")`, as `accuracy` judges it.

    Raises:
        MechprobeError: A prompt leaves no room for its reply, or `out` holds something else.

    Example:
        replied = mp.reply(model, task.select(range(4)), max_new_tokens=8)
        print(replied.replies)
    """
    how = Replying(
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        samples=samples,
        seed=seed,
        template=template,
        drop_unmatched=drop_unmatched,
    )
    path = None if out is None else Path(out).expanduser()
    journal = None if path is None else Journal(Path(f"{path}.journal"))
    _check_replaceable(path, journal)
    task, model = _unanswered(task), load_model(model)
    edits = as_edits(edits, model.cfg)
    task = how.matched(task, edits)
    runtime = Runtime(batch_size, progress=progress)
    study = Study(model, _as_written(task, edits), edits, how, runtime)
    check_context(study.prompts, model.cfg.n_ctx, how.max_new_tokens)
    replied = _as_task(task, study, how, _replies(study, how, journal))
    if path is not None and journal is not None:
        _check_replaceable(path, journal)  # Again: hours may have passed.
        names = [edit.describe()["name"] for edit in edits]
        writer = ", ".join([model.name, *names, f"temperature {how.temperature:g}"])
        write_tasks(replied, path, writer=writer)
        journal.note_output(path)
    return replied


@dataclass(frozen=True, kw_only=True)
class Replying(Scope):
    """The options of `reply` that shape its texts."""

    max_new_tokens: int
    temperature: float
    samples: int
    seed: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (isinstance(self.temperature, Real) and 0 <= float(self.temperature) < math.inf):
            raise MechprobeError(f"temperature can't be {self.temperature!r}. The usual is 0 to 2.")
        generator(self.seed, "")
        vars(self).update(
            max_new_tokens=as_count("max_new_tokens", self.max_new_tokens),
            samples=as_count("samples", self.samples),
            temperature=float(self.temperature),
            seed=int(self.seed),
        )
        if self.samples > 1 and not self.temperature:
            raise MechprobeError(
                "Greedy samples would all be alike. Give a temperature, such as 1."
            )

    @property
    def writes_replies(self) -> bool:
        return True


def _check_replaceable(path: Path | None, journal: Journal | None) -> None:
    """A file that has been labelled since is the user's."""
    if path is not None and journal is not None and not journal.wrote(path):
        check_new(path)


def _unanswered(task: Task) -> Task:
    """The task without its replies, or the assistant's turns with which its conversations end."""
    check_is_task(task, text=True)
    answered = [each[-1]["role"] == ASSISTANT for each in task.messages]
    if not (task.replies or any(answered)):
        return task
    changes: dict[str, Any] = {"replies": (), "reply_ids": ()}
    if any(answered):
        turns = zip(task.messages, answered, strict=True)
        changes |= {"messages": [each[: len(each) - ends] for each, ends in turns], "prompts": None}
    note = "the model's replies replace those that the task had, which its labels may describe."
    _log.warning("Warning: %s", note[0].upper() + note[1:])
    return dataclasses.replace(task, notes=[*task.notes, note], **changes)


def _as_written(task: Task, edits: Sequence[Any]) -> Task:
    """A prompt keeps the space at its end, which an answer would take."""
    needed = {span for edit in edits for span in spans_in(edit.positions)} & {ANSWER, RIVAL}
    if needed or task.chat or not any(prompt[-1].isspace() for prompt in task.prompts or ()):
        return task
    return dataclasses.replace(task, answers=None, rivals=None)


def _replies(study: Study, how: Replying, journal: Journal | None) -> list[list[int]]:
    """Each example's samples in turn. Only those that the journal lacks are written."""
    count, most = len(study.task), how.max_new_tokens
    rows = [sample * count + example for example in range(count) for sample in range(how.samples)]
    done: dict[int, list[int]] = {}
    if journal is not None:
        requests = _requests(study, how)
        done = {row: list(kept.ids) for row in rows if (kept := journal.reply_to(requests[row]))}
        journal.open()
        if done:
            _log.warning("%s of %s replies are in %s already.", len(done), len(rows), journal.path)

    def keep(row: int, ids: list[int]) -> None:
        if journal is not None:
            text = reply_text(study.tokenizer, ids)
            ending: Any = "cut off" if len(ids) == most else "finished"
            journal.keep(requests[row], Reply(text, ending, study.model.name, ids=tuple(ids)))

    if waiting := [row for row in rows if row not in done]:
        done |= decode(study.executor, waiting, most, sampling=_sampling(study, how), keep=keep)
    return [done[row] for row in rows]


def _sampling(study: Study, how: Replying) -> Sampling | None:
    """A sample's draws go by its prompt. Copies of one prompt get different ones."""
    if not how.temperature:
        return None
    seen, names = Counter[str](), []
    for prompt in map(_hash, study.prompts.input_ids):
        seen[prompt] += 1
        names.append(f"{prompt} {seen[prompt]}")

    def draws(row: int) -> list[float]:
        sample, example = divmod(row, len(names))
        return generator(how.seed, f"{names[example]} {sample}").random(how.max_new_tokens).tolist()

    return Sampling(how.temperature, draws)


def _requests(study: Study, how: Replying) -> list[Request]:
    """By row, what the journal knows a reply by. One under a user's hook is never reused."""
    task, model = study.task, study.model
    reusable = all(edit.reproducible for edit in study.edits) and not model.left_hooks
    run = [model.fingerprint(), study.inputs(), how.max_new_tokens, how.temperature, how.seed]
    key = _hash(run) if reusable else uuid.uuid4().hex
    return [
        Request(task.name, "", sample, text, how.temperature, how.max_new_tokens, f"{key} {row}")
        for row, (sample, text) in enumerate(itertools.product(range(how.samples), study.excerpts))
    ]


def _as_task(task: Task, study: Study, how: Replying, ids: list[list[int]]) -> Task:
    examples = [example for example in range(len(task)) for _ in range(how.samples)]
    texts = [reply_text(study.tokenizer, own) for own in ids]
    cut_off = [len(own) == how.max_new_tokens for own in ids]
    columns = []
    for example, text, cut in zip(examples, texts, cut_off, strict=True):
        cells = {
            **(task.other_columns[example] if task.other_columns else {}),
            "cut_off": f"{cut:d}",
        }
        if task.answers and task.answers[example]:
            answer = take_apart(text, study.prompts.pieces[example]).answer
            cells["follows"] = f"{judge(task, example, answer, ())['follows']:.0f}"
        columns.append(cells)
    for warning in [
        *study.prompts.notes,
        *(w for e in study.edits for w in e.warnings(study.model, task)),
    ]:
        _log.warning("Warning: %s", warning)
    return task.select(examples).with_replies(texts, ids, other_columns=columns)


def _hash(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
