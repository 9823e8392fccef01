"""How a row gives its prompt: as one cell, or as text with `{column}` fields."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from mechprobe.tasks.matching import occurrences
from mechprobe.tasks.tables.rows import Row

BLANK = "{}"
# No column's name is blank or in quotes, so braces around such text are JSON's or Python's.
_FIELD = r"""\{ *([^{}"'\s][^{}"\n]*?) *\}"""
_PIECE = re.compile(rf"\{{\{{|\}}\}}|{_FIELD}|[{{}}]")


class Filled(NamedTuple):
    """A prompt, and by column where its cell last stands in it, without the spaces around it."""

    prompt: str
    places: dict[str, tuple[int, int] | str]


@dataclass(frozen=True)
class Pattern:
    """`texts[0]`, the cell of `columns[0]`, `texts[1]`, and so on. Fields are spans too.

    The column `filler`, if any, goes in place of a bare `{}`, in the pattern or in its cells.
    """

    texts: tuple[str, ...]
    columns: tuple[str, ...]
    has_fields: bool
    filler: str = ""

    @classmethod
    def parse(cls, prompt: str, filler: str = "") -> Self:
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
        if columns:
            return cls(tuple(texts), tuple(columns), True, "" if filler in columns else filler)
        if filler and prompt.count(BLANK) == 1:
            return cls(tuple(prompt.split(BLANK)), (filler,), has_fields=True)
        return cls(("", ""), (prompt,), False, filler)

    def fill(self, rows: Sequence[Row]) -> list[Filled]:
        """Each row's prompt."""
        templates = [column for column in self.columns if self._is_template(rows, column)]
        return [self._filled(row, templates) for row in rows]

    def _is_template(self, rows: Sequence[Row], column: str) -> bool:
        """Whether a column's `{}` are blanks to fill. In code and JSON they are not."""
        blank = [row for row in rows if not row.stored and BLANK in row.verbatim(column)]
        if self.filler:
            stated = sum(bool(occurrences(r.verbatim(column), r.text(self.filler))) for r in blank)
            return stated < len(blank) / 2
        if not self.has_fields and len(blank) > len(rows) / 2:
            raise blank[0].error(
                f"the prompt {blank[0].verbatim(column)[:80]!r} has a bare {BLANK}, as most do. "
                "Name the column that fills it with --spans (spans=[...]). If the model should "
                f"read the braces, give --prompt '{{{column}}}'."
            )
        return False

    def _filled(self, row: Row, templates: Sequence[str]) -> Filled:
        prompt, places = self.texts[0], dict[str, tuple[int, int] | str]()
        for column, after in zip(self.columns, self.texts[1:], strict=True):
            cell = row.verbatim(column)
            if column in templates and BLANK in cell:
                if cell.count(BLANK) > 1:
                    raise row.error(
                        f'"{column}" has {cell.count(BLANK)} bare {BLANK}, and a span fills one. '
                        "Give --prompt a pattern with a {column} field for each."
                    )
                filling = row.needed(self.filler)
                places[self.filler] = _place(len(prompt) + cell.index(BLANK), filling)
                cell = cell.replace(BLANK, filling)
            if self.has_fields:
                places[column] = _place(len(prompt), cell)
            prompt += cell + after
        if not prompt.strip():
            row.needed(self.columns[0])
        return Filled(prompt, places)


def _place(start: int, cell: str) -> tuple[int, int] | str:
    stop = start + len(cell.rstrip())
    return (stop - len(cell.strip()), stop) if cell.strip() else ""
