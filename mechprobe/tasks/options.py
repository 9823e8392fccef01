"""The options of `read_tasks`: which columns give the prompt, the label and the rest."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mechprobe.errors import MechprobeError
from mechprobe.tasks.patterns import Pattern
from mechprobe.tasks.tables.columns import Layout

# A task file names a column after each target and span, as it does for `OFFSETS`.
TARGET, SPAN, SPLIT = "target:", "span:", "split:is_test"
PROMPTS, CHATS, CONFLICTS = "table of prompts", "table of conversations", "ConflictQA file"

# The options that name columns, besides those that make prompts.
_NAMING = (
    *("label", "target", "answer", "rival", "spans", "group", "split"),
    *("answer_ids", "rival_ids", "reply", "messages"),
)
_FOR_PROMPTS = (
    'Name the column of prompts with --prompt (prompt="..."), or of conversations with --messages.'
)
_FOR_BRACES = "A brace that is no field's can be doubled: {{ and }}. A bare {} needs --spans."


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """How to read a table. `read_tasks` describes each field."""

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
    chat_options: Mapping[str, Any] | str | None = None

    def __post_init__(self) -> None:
        for option in ("prompt", "corrupted", "system", "separator", *_NAMING):
            if not all(isinstance(name, str) for name in self._given(option)):
                raise MechprobeError(f"{option} is {getattr(self, option)!r}. Give it as text.")
        if self.label and self.target:
            raise MechprobeError(
                "--label gives classes and --target gives numbers. Give one of the two."
            )
        for role in ("answer", "rival"):
            if getattr(self, role) and getattr(self, f"{role}_ids"):
                raise MechprobeError(f"Give --{role} for text or --{role}-ids for ids, not both.")
        if not all(map(str.strip, self.prompt)):
            raise MechprobeError("--prompt is empty. Give a column, or text with {column} fields.")
        if self.prompt and self.messages:
            raise MechprobeError("Give --prompt for text or --messages for turns, not both.")
        if self.prompt[1:] and self.reply[1:]:
            raise MechprobeError("Give several columns to --prompt or to --reply, not to both.")

    @property
    def alternatives(self) -> tuple[str, ...]:
        """The columns of which each gives a row one example. It is empty where a row is one."""
        return self.prompt if self.prompt[1:] else self.reply if self.reply[1:] else ()

    def pattern(self, text: str) -> Pattern:
        """How a row gives a prompt, by the text of `prompt` or `corrupted`."""
        return Pattern.parse(text, self.spans[0] if self.spans else "")

    def column(self, option: str) -> str:
        """The column for "label", "answer", "rival" or "group". It is empty for none."""
        given = getattr(self, option)
        if getattr(self, f"{option}_ids", None):
            return ""
        return option if given is None else given

    def layouts(self) -> list[Layout]:
        """The kinds of table that these options can read. The first that fits is meant."""
        patterns = map(self.pattern, filter(None, (*self.prompt, self.corrupted)))
        named = (name for option in _NAMING for name in self._given(option) if name)
        chosen = (*(column for pattern in patterns for column in pattern.columns), *named)
        if self.prompt or self.messages:
            advice = _FOR_BRACES if "{" in "".join(self.prompt) else ""
            return [Layout(PROMPTS, (), chosen=chosen, verbatim=True, advice=advice)]
        asked = ("question", "evidence")
        labelled = (*asked, "label") if self.label is None and not self.target else asked
        kinds = [
            ("task file", labelled),
            (PROMPTS, ("prompt",)),
            ("task file", asked),
            (CONFLICTS, ("question", "parametric_memory", "counter_memory")),
            *((CHATS, (name,)) for name in ("messages", "conversations", "conversation")),
        ]
        return [
            Layout(kind, needed, chosen, verbatim=kind in (PROMPTS, CHATS), advice=_FOR_PROMPTS)
            for kind, needed in kinds
        ]

    def _given(self, option: str) -> tuple[Any, ...]:
        given = getattr(self, option)
        listed = option in ("prompt", "target", "spans", "reply")
        return given if listed else () if given is None else (given,)
