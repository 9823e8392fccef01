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
            question and evidence. Several columns give an example each, labelled by their names.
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
        separator: What splits an answer into aliases. The default is |, or ; where most have that.
        reply: The column of a text that follows each prompt, or several as for --prompt.
        messages: The column of conversations, if it isn't named messages.
        system: A system prompt that opens every conversation, or the column that holds one.
        chat_options: The chat template's variables as JSON, such as '{"enable_thinking": false}'.
        encoding: The file's encoding, such as cp1251, if it isn't Unicode or Windows-1252.
    """

    prompt: tuple[str, ...] = ()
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
    separator: str | None = None
    reply: tuple[str, ...] = ()
    messages: str | None = None
    system: str | None = None
    chat_options: str | None = None
    encoding: str | None = None

    def read(self, source: "PathLike", **more: Any) -> "list[Task]":
        """The tasks in a file. `more` is passed on to `read_tasks`."""
        from mechprobe.datasets.read import read_tasks

        def unescaped(text: str) -> str:  # A shell passes \n on as two characters.
            return text.replace("\\n", "\n") if "{" in text else text

        options = dataclasses.asdict(self)
        options["prompt"] = list(map(unescaped, self.prompt))
        options["corrupted"] = self.corrupted and unescaped(self.corrupted)
        return read_tasks(source, **options, **more)


ReadingFlags = Annotated[Reading, tyro.conf.OmitArgPrefixes]
"""A command's parameter `reading: ReadingFlags = Reading()` gives it these flags."""
