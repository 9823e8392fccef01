"""Showing users' text as text."""

import unicodedata


def visible(text: str) -> str:
    """Text on one line, with line breaks, control characters and bare spaces spelt out."""
    if not text.strip(" "):
        return "\N{OPEN BOX}" * len(text)
    hidden = ("Cc", "Cs", "Zl", "Zp")
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in hidden else c for c in text)
