"""The flags that say how to read a task file, which every command that reads one shares."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import tyro

if TYPE_CHECKING:
    from mechprobe.storage.files import PathLike
    from mechprobe.tasks.task import Task


@dataclass(frozen=True)
class Reading:
    r"""How to read the task file.

    Args:
        prompt: The column of prompts, or text with {column} fields, in which \n is a line break.
            A prompt reaches the model as it is. Not needed where the columns are named prompt, or
            question and evidence.
        label: The column of classes to predict, if it isn't named label.
        target: In place of --label: one or more columns of numbers to predict.
        answer: The column of what the model should say, if it isn't named answer.
        rival: The column of the answer that it competes with.
        spans: Columns whose text stands in the prompt, so that positions can name it.
        group: The column whose equal values never straddle a train/test split, if it isn't named
            group.
        split: The column that fixes the test rows: true or false, 1 or 0, test or train.
        chat: Put each prompt through the model's chat template.
        drop_unmatched: Leave out the rows that lack a span, and say how many.
        corrupted: As --prompt: what patching pairs with each row's prompt.
        answer_ids: In place of --answer: a column of token ids.
        rival_ids: In place of --rival: a column of token ids.
        bos: Put the tokenizer's BOS first, as TransformerLens does.
        space: Whether a space stands between a prompt and its answer. None leaves it to the model.
    """

    prompt: str | None = None
    label: str | None = None
    target: tuple[str, ...] = ()
    answer: str | None = None
    rival: str | None = None
    spans: tuple[str, ...] = ()
    group: str | None = None
    split: str | None = None
    chat: bool = False
    drop_unmatched: bool = False
    corrupted: str | None = None
    answer_ids: str | None = None
    rival_ids: str | None = None
    bos: bool = False
    space: bool | None = None

    def read(self, source: "PathLike", **more: Any) -> "list[Task]":
        """The tasks in a file. `more` is passed on to `read_tasks`."""
        from mechprobe.datasets.read import read_tasks

        options = dataclasses.asdict(self)
        for name in ("prompt", "corrupted"):
            if "{" in (options[name] or ""):  # A shell passes \n on as two characters.
                options[name] = options[name].replace("\\n", "\n")
        return read_tasks(source, **options, **more)


ReadingFlags = Annotated[Reading, tyro.conf.OmitArgPrefixes]
"""A command's parameter `reading: ReadingFlags = Reading()` gives it these flags."""
