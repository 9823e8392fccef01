"""Figures that need no pyplot, and users' text drawn as it was written."""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import font_manager, rcParams
from matplotlib.artist import Artist
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font

from mechprobe.text import visible

# Tried in this order, where installed, for characters that the usual font lacks.
_FALLBACK_FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "WenQuanYi Micro Hei",
    "Microsoft YaHei",
    "Arial Unicode MS",
    "Noto Emoji",
    "STIXGeneral",
)


class _InlineFigure(Figure):
    """A figure that Jupyter can show though pyplot has never heard of it."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=110)
        return image.getvalue()


def new_figure(width: float, height: float, headings: Sequence[str]) -> Figure:
    """An empty figure, `height` inches tall below its headings."""
    columns = int(width * 10.5)
    lines = [
        line
        for heading in drawable(headings, limit=3 * columns)
        for line in textwrap.wrap(heading, columns, max_lines=3, placeholder=" \u2026")
    ]
    figure = _InlineFigure(
        figsize=(width, height + 0.19 * len(lines)), dpi=150, layout="constrained"
    )
    figure.suptitle("\n".join(lines), fontsize=10, **literal())
    return figure


def add_legend(
    figure: Figure, handles: Sequence[Artist], names: Sequence[str], note: str = ""
) -> None:
    """Put a legend of users' text under a figure, below any note. The figure grows to hold them."""
    keys = drawable(names, limit=64)
    width, height = figure.get_size_inches()
    lines = _small_print([note], width)
    columns = max(1, int(width / (0.075 * max(map(len, keys)) + 0.7)))
    figure.set_size_inches(width, height + 0.2 * math.ceil(len(keys) / columns) + 0.14 * len(lines))
    # Named afterwards: matplotlib leaves out a name that starts with an underscore.
    legend = figure.legend(
        handles, ["key"] * len(keys), loc="outside lower center", ncols=columns, frameon=False
    )
    if lines:
        legend.set_title("\n".join(lines))
        legend.get_title().set(fontsize=7.5, color="#333333", ha="center", **literal())
    for text, key in zip(legend.get_texts(), keys, strict=True):
        text.set(text=key, fontsize=8, **literal())


def add_note(figure: Figure, paragraphs: Sequence[str]) -> None:
    """Put small print under a figure, which grows to hold it."""
    width, height = figure.get_size_inches()
    lines = _small_print(paragraphs, width)
    figure.set_size_inches(width, height + 0.14 * len(lines))
    figure.supxlabel("\n".join(lines), fontsize=7.5, color="#333333", **literal())


def literal() -> dict[str, Any]:
    """Text properties under which `$x$` is no formula and rare characters find a font."""
    return {"parse_math": False, "usetex": False, "fontfamily": _families()}


def drawable(texts: Sequence[str], limit: int = 24) -> list[str]:
    """Each text on one line of at most `limit` characters, with escapes where no font will do."""
    fonts = [_font(family) for family in _families()]

    def draw(character: str) -> str:
        known = any(font.get_char_index(ord(character)) for font in fonts)
        return character if known else f"[U+{ord(character):04X}]"

    drawn = ("".join(map(draw, visible(text))) for text in texts)
    return [text if len(text) <= limit else f"{text[: limit - 1]}\u2026" for text in drawn]


def tick_layers(axis: Axis, layers: Sequence[int], most: int) -> None:
    """Name at most `most` layers, all of them among those that were measured."""
    needed = (max(layers) - min(layers) + 1) / most
    step = next((step for step in (1, 2, 5, 10) if step >= needed), math.ceil(needed))
    ticks: list[int] = []
    for layer in sorted(layers):
        if not ticks or layer - ticks[-1] >= (needed if has_gaps(layers) else step):
            ticks.append(layer)
    axis.set_ticks(ticks)


def has_gaps(layers: Sequence[int]) -> bool:
    """Whether some layers between the first and the last were left out."""
    return max(layers) - min(layers) >= len(layers)


def _small_print(paragraphs: Sequence[str], width: float) -> list[str]:
    drawn = drawable([paragraph for paragraph in paragraphs if paragraph], limit=700)
    return [line for paragraph in drawn for line in textwrap.wrap(paragraph, int(width * 16.5))]


def _families() -> list[str]:
    installed = set(font_manager.get_font_names())
    return [*rcParams["font.family"], *(name for name in _FALLBACK_FONTS if name in installed)]


def _font(family: str) -> FT2Font:
    return font_manager.get_font(
        font_manager.findfont(font_manager.FontProperties(family=[family]))
    )
