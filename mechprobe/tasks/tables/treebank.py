"""CoNLL-U, the format of Universal Dependencies, as a table with a row for each word."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import conllu

from mechprobe.errors import MechprobeError
from mechprobe.tasks.tables.grid import Grid, filled_rows

_SENTENCE = re.compile(r"(?:^[^\S\n]*\S.*\n?)+", re.MULTILINE)
_WORD_LINE = re.compile(r"\s*\d+\s")
_FIELDS = 10


def treebank_grid(path: Path, text: str) -> Grid:
    """Rows with the ten fields, the sentence as `prompt` and `group`, and `offsets:word`."""
    return filled_rows(path, _words(path, re.sub(r"\r+\n|\r", "\n", text)))


def _words(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    groups, line, end = dict[str, str](), 1, 0
    for block in _SENTENCE.finditer(text):
        line, end = line + text.count("\n", end, block.start()), block.start()
        try:
            (sentence,) = conllu.parse(block[0])
            if any(len(token) < _FIELDS for token in sentence):
                raise ValueError(f"a word has fewer than {_FIELDS} fields")
            prompt, places = _placed(sentence)
        except (conllu.exceptions.ParseException, ValueError, TypeError) as error:
            raise MechprobeError(
                f"{path}, line {line}: this sentence is not valid CoNLL-U ({error}). Mend it there."
            ) from error
        # A sentence that recurs joins its first copy's group, so it can't straddle a split.
        group = groups.setdefault(prompt, f"sentence {len(groups) + 1}")
        lines = enumerate(block[0].split("\n"), start=line)
        words = (token for token in sentence if isinstance(token["id"], int))
        for number, word in zip((n for n, s in lines if _WORD_LINE.match(s)), words, strict=True):
            fields = {key: None if key != "form" and v == "_" else v for key, v in word.items()}
            own = {"prompt": prompt, "offsets:word": places[word["id"]], "group": group}
            yield number, own | {"sent_id": sentence.metadata.get("sent_id")} | fields


def _placed(sentence: Any) -> tuple[str, dict[int, list[int]]]:
    """The sentence's text, and each word's offsets in it, by its id."""
    forms = {token["id"]: token["form"] for token in sentence}
    tokens, covered = [], 0
    for token in sentence:  # A contraction, with an id such as 3-4, stands for the next words.
        first, kind, last = token["id"] if isinstance(token["id"], tuple) else [token["id"]] * 3
        if kind != "." and first > covered:
            tokens.append((token, range(first, last + 1)))
            covered = last
    spaced = (t["form"] + " " * ((t["misc"] or {}).get("SpaceAfter") != "No") for t, _ in tokens)
    text, places, stop = sentence.metadata.get("text") or "".join(spaced).rstrip(), {}, 0
    for token, ids in tokens:
        if (start := text.find(token["form"], stop)) < 0 or text[stop:start].strip():
            raise ValueError(f"its text doesn't go on with the word {token['form']!r}")
        stop = start + len(token["form"])
        # "do" and "n't" are parts of "don't". French "de" and "le" both get all of "du".
        splits = "".join(forms.get(word, "") for word in ids) == token["form"]
        for word in ids:
            places[word] = [start, start + len(forms.get(word, "")) if splits else stop]
            start = places[word][1] if splits else start
    return text, places
