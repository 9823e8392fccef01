"""Tokens that know which characters of a text they stand for."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mechprobe.locations.spans import Span
from mechprobe.text import common_start


class Token(NamedTuple):
    """A token that the tokenizer added by itself covers no characters."""

    id: int
    start: int
    stop: int

    def overlaps(self, *spans: Span) -> bool:
        """Whether it covers a character of any of these stretches."""
        return any(self.start < stop and start < self.stop for start, stop in spans)


def tokenize(tokenizer: Any, text: str, *, as_text: bool = False, start: int = 0) -> list[Token]:
    """The text's own tokens. With `as_text`, a written `<s>` is no special token."""
    encoded = tokenizer(
        text,
        add_special_tokens=False,
        return_offsets_mapping=True,
        split_special_tokens=as_text,
        verbose=False,
    )
    pairs = zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    return [Token(token, start + first, start + last) for token, (first, last) in pairs]


def tokenize_framed(tokenizer: Any, text: str, users_text: Sequence[Span]) -> list[Token]:
    """Tokenise a prompt whole, but keep a `<s>` in the user's text from acting as markup."""
    special = {i for i, added in tokenizer.added_tokens_decoder.items() if added.special}
    kept: list[Token] = []
    for is_markup, run in itertools.groupby(
        tokenize(tokenizer, text),
        key=lambda token: token.id in special and not token.overlaps(*users_text),
    ):
        tokens = list(run)
        if not is_markup and any(token.id in special for token in tokens):
            start = kept[-1].stop if kept else 0
            tokens = tokenize(tokenizer, text[start : tokens[-1].stop], as_text=True, start=start)
        kept += tokens
    return kept


def retokenize_end(tokenizer: Any, text: str, tokens: list[Token], answer: str) -> list[Token]:
    """A prompt's tokens as they are when an answer follows, which may take its trailing space."""
    start = max(0, len(text.rstrip()) - 1)
    alone, joined = (tokenize(tokenizer, text[start:] + end, start=start) for end in ("", answer))
    inside = [token for token in joined if token.stop <= len(text)]
    same = common_start(alone, inside)
    kept = tokens[: len(tokens) - len(alone) + same] + inside[same:]
    return kept if same and tokens[len(kept) - len(inside) + same :] == alone[same:] else tokens


def spell(tokenizer: Any, ids: Sequence[int], start: int) -> tuple[str, list[Token]]:
    """The text of ids that continue a prompt of `start` characters, and their tokens."""
    decode = tokenizer.backend_tokenizer.decode
    # A first token would lose its leading space, so each is decoded after this one.
    before = [token.id for token in tokenize(tokenizer, "a")]
    skipped, text, tokens = len(decode(before, False)), "", list[Token]()
    for count in range(1, len(ids) + 1):
        waiting = ids[len(tokens) : count]
        piece = decode([*before, *waiting], False)[skipped:]
        # A character has up to 4 bytes, which may come in as many tokens.
        if not piece.endswith("\ufffd") or len(waiting) == 4 or count == len(ids):
            first, text = start + len(text), text + piece
            tokens += [Token(token, first, first + len(piece)) for token in waiting]
    return text, tokens


def token_texts(tokenizer: Any, text: str, tokens: Sequence[Token]) -> list[str]:
    """Each token's text. A token that only continues the bytes of a character shows as `…`."""
    starts = [0, *(token.stop for token in tokens[:-1])]
    return [
        text[start : token.stop] or ("…" if token.stop else tokenizer.decode([token.id]))
        for start, token in zip(starts, tokens, strict=True)
    ]


def covering(tokens: Sequence[Token], characters: Span) -> Span | None:
    """The tokens that cover any of these characters."""
    start, stop = characters
    found = [
        index for index, (_, first, last) in enumerate(tokens) if first < stop and start < last
    ]
    return Span(found[0], found[-1] + 1) if found else None
