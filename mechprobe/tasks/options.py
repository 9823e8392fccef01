"""The options of `read_tasks`: which columns give the prompt, the label and the rest."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables.columns import Layout
from mechprobe.tasks.tables.rows import Row

# A task file names a column after each target and span.
TARGET, SPAN, OFFSETS = "target:", "span:", "offsets:"
SPLIT = "split:is_test"
PROMPTS, CONFLICTS = "table of prompts", "ConflictQA file"

# The options that name columns, besides those that make prompts.
_NAMING = (
    "label",
    "target",
    "answer",
    "rival",
    "answer_ids",
    "rival_ids",
    "spans",
    "group",
    "split",
)

_FOR_PROMPTS = 'For prompts as they are, name their column with --prompt (prompt="...").'
_FOR_BRACES = "A brace that is no field's can be doubled: {{ and }}."

# No column's name is blank or in quotes, so braces around such text are JSON's or Python's.
_FIELD = r"""\{ *([^{}"'\s][^{}"\n]*?) *\}"""
_PIECE = re.compile(rf"\{{\{{|\}}\}}|{_FIELD}|[{{}}]")


@dataclass(frozen=True)
class ReadOptions:
    """How to read a table. `read_tasks` describes each field."""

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

    def __post_init__(self) -> None:
        for option in ("prompt", "corrupted", *_NAMING):
            given = getattr(self, option)
            names = given if option in ("target", "spans") else [] if given is None else [given]
            if not all(isinstance(name, str) for name in names):
                raise MechprobeError(f"{option} is {given!r}. Name columns of the table, as text.")
        if self.label and self.target:
            raise MechprobeError(
                "--label gives classes and --target gives numbers. Give one of the two."
            )
        for role in ("answer", "rival"):
            if getattr(self, role) and getattr(self, f"{role}_ids"):
                raise MechprobeError(f"Give --{role} for text or --{role}-ids for ids, not both.")
        if self.prompt is not None and not self.prompt.strip():
            raise MechprobeError("--prompt is empty. Give a column, or text with {column} fields.")

    @cached_property
    def pattern(self) -> "Pattern":
        """How a row gives its prompt."""
        return Pattern.parse(self.prompt or "prompt")

    def column(self, option: str) -> str:
        """The column for "label", "answer", "rival" or "group". It is empty for none."""
        given = getattr(self, option)
        if getattr(self, f"{option}_ids", None):
            return ""
        return option if given is None else given

    def layouts(self) -> list[Layout]:
        """The kinds of table that these options can read. The first that fits is meant."""
        named = (self.label, *self.target, self.answer, self.rival, *self.spans, self.group)
        chosen = tuple(filter(None, (*named, self.split, self.answer_ids, self.rival_ids)))
        chosen += Pattern.parse(self.corrupted).columns if self.corrupted else ()
        if self.prompt is not None:
            advice = _FOR_BRACES if "{" in self.prompt else ""
            chosen = (*self.pattern.columns, *chosen)
            return [Layout(PROMPTS, (), chosen=chosen, verbatim=True, advice=advice)]
        asked = ("question", "evidence")
        labelled = (*asked, "label") if self.label is None and not self.target else asked
        return [
            Layout("task file", labelled, chosen=chosen, advice=_FOR_PROMPTS),
            Layout(PROMPTS, ("prompt",), chosen=chosen, verbatim=True),
            Layout("task file", asked, chosen=chosen, advice=_FOR_PROMPTS),
            Layout(CONFLICTS, ("question", "parametric_memory", "counter_memory"), chosen=chosen),
        ]


@dataclass(frozen=True)
class Pattern:
    """`texts[0]`, the cell of `columns[0]`, `texts[1]`, and so on. Fields are spans too."""

    texts: tuple[str, ...]
    columns: tuple[str, ...]
    has_fields: bool

    @classmethod
    def parse(cls, prompt: str) -> Self:
        """Text with no field is a column's name.

        A doubled brace stands for one, as in Python. But where some brace stands alone outside a
        field, as in JSON, its author is not doubling them, and all are taken as they are.
        """
        doubling = not any(piece[0] in ("{", "}") for piece in _PIECE.finditer(prompt))
        texts, columns, end = [""], [], 0
        for piece in _PIECE.finditer(prompt) if doubling else re.finditer(_FIELD, prompt):
            texts[-1] += prompt[end : piece.start()]
            if piece[1]:
                columns.append(piece[1])
                texts.append("")
            else:
                texts[-1] += piece[0][0]
            end = piece.end()
        texts[-1] += prompt[end:]
        if not columns:
            return cls(("", ""), (prompt,), has_fields=False)
        return cls(tuple(texts), tuple(columns), has_fields=True)

    def fill(self, row: Row) -> tuple[str, dict[str, tuple[int, int] | str]]:
        """A row's prompt, and where each field last stands in it, without the spaces around it."""
        prompt, places = self.texts[0], dict[str, tuple[int, int] | str]()
        for column, after in zip(self.columns, self.texts[1:], strict=True):
            cell = row.verbatim(column)
            stop = len(prompt) + len(cell.rstrip())
            places[column] = (stop - len(cell.strip()), stop) if cell.strip() else ""
            prompt += cell + after
        if not prompt.strip():
            row.needed(self.columns[0])
        return prompt, places if self.has_fields else {}
