"""Finding an answer, a span or a claim in a text, whatever its case and typography."""

import difflib
import itertools
import re
import unicodedata
from collections.abc import Iterable

from mechprobe.locations.spans import Span

WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|\w+")
"""A word, or one character of kana or Han."""

_VERDICTS = frozenset({"true", "false", "yes", "no"})
_TYPOGRAPHY = re.compile("[‘’ʼ“”‐–]")
_TYPED = dict(zip("‘’ʼ“”‐–", "'''\"\"--", strict=True))
INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
"""Characters that take no room: soft hyphens, zero-width spaces and marks of direction."""

# Korean joins particles and the copula to the end of a word, and counters to a number or a name in
# another script. Arabic and Hebrew join conjunctions, prepositions and the article to its start.
_PARTICLES_AFTER = re.compile(
    "(?<![가-힣])[가-힣]|(?:에게|에서|한테|께서|으로|부터|까지|보다|처럼|마다|밖에|조차|마저|이나|이랑|하고"
    "|로서|로써|[은는이가을를의에와과로도만께랑나들뿐]){0,3}"
    "(?:입니[다까]|이?(?:에요|예요|었|였|라고|라는|라서|라면|지만|니까)[가-힣]*"
    "|인(?:데|가|지|가요|데요)?|이?(?:다|고|며|야|요|죠|지요|란|라|네요)|임|일)?(?![가-힣])"
)
_PARTICLES_BEFORE = re.compile(
    r"(?<!\w)(?=\w)(?:[وف]?(?:[بك]?ال|لل|[بلك])?|ו?(?:כש|ש)?[בכלמ]?ה?)\Z"
)
# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han have no spaces, so any place is a boundary.
UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
# What makes "C" part of "C++" or "C#", and "3" part of "3.14", "1,300" or "-3".
_GOES_ON = re.compile(r"(?<=[\w+])(?:#|\+\+)|(?<=\+)\+|(?<=\d)[.,]\d")
_BEGAN_EARLIER = re.compile(r"(?<=\d[.,])\d|(?<=[-−])(?<![\w-][-−])\d")

FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a an the of in on at to by for from with as and or is are was were be been being am has
        have had do does did will would can could shall should may might must it its this that these
        those he she they his her their you your who whom which what s if than then there""",
    )
)
_NEGATION = re.compile(r"\b(?:not|no|never|cannot|none|neither|nobody|nothing|\w+n't)\b")
_SENTENCE_END = re.compile(r"(?<=[^\W\d_]{3}[.!?])[\"')]*\s|(?<=\d[.!?])\s|[\n。]")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ing|i?ed|i?es|ly|[esy])$")


def mentions(text: str, aliases: Iterable[str]) -> bool:
    """Whether any alias stands in the text, and not just as a part of a longer word or number.

    Spacing, typographic quotes and case don't matter, except that an alias of up to three
    capitals keeps its case: "US" is not "us".
    """
    cased = plain(text)
    folded = cased.casefold()
    for alias in map(plain, [aliases] if isinstance(aliases, str) else aliases):
        if _stands_in(cased, alias) if _keeps_case(alias) else _stands_in(folded, alias.casefold()):
            return True
    return False


def spans(text: str, alias: str) -> list[tuple[int, int]]:
    """Where an alias stands in the text as it is. Unlike `mentions`, it takes letters literally."""
    alias = plain(alias)
    pattern = r"\s+".join(map(re.escape, alias.split()))
    typed = _typed(text)
    found = re.finditer(pattern, typed, re.NOFLAG if _keeps_case(alias) else re.IGNORECASE)
    return [match.span() for match in found if alias and _is_whole(typed, *match.span())]


def occurrences(text: str, wanted: str) -> list[Span]:
    """Where `wanted` stands in the text, forgiving case, kinds of space and a final full stop.

    Only the closest kind of match is given, and never a part of a word.
    """
    typed, forms = _typed(text), (unicodedata.normalize(f, wanted) for f in ("NFC", "NFD"))
    spellings = list(dict.fromkeys([wanted, *forms]))
    spellings += [s.rstrip()[:-1] for s in spellings if s.rstrip().endswith(".")]
    patterns = [r"\s+".join(map(re.escape, _typed(s).split())) for s in spellings if s.strip()]
    for pattern, flag in itertools.product(patterns, (re.NOFLAG, re.I)):
        found = [Span(*match.span(1)) for match in re.finditer(f"(?=({pattern}))", typed, flag)]
        if found := [span for span in found if _is_whole(typed, *span, marks_part=True)]:
            return found
    return []


def place_of(text: str, given: str | tuple[int, int]) -> Span | None:
    """Where a span lies, given its offsets, or its text, of which the last place is taken."""
    if isinstance(given, str):
        return next(reversed(occurrences(text, given)), None)
    return Span(*given) if 0 <= given[0] < given[1] <= len(text) else None


def counterpart(text: str, other: str, span: Span) -> Span | None:
    """The words of another version of a text that stand in the place of a span's words."""
    ours, theirs = (list(re.finditer(rf"{WORD.pattern}|\S", version)) for version in (text, other))
    inside = [
        i for i, word in enumerate(ours) if word.end() > span.start and word.start() < span.stop
    ]
    words, others = ([word[0] for word in version] for version in (ours, theirs))
    # Versions with as many words line up word by word, even where two names change places.
    blocks = [("equal", 0, len(ours), 0, len(ours))]
    if len(ours) != len(theirs):
        blocks = [*difflib.SequenceMatcher(None, words, others, autojunk=False).get_opcodes()]
    found: list[int] = []
    for _, first, stop, other_first, other_stop in blocks:
        own = [i - first + other_first for i in inside if first <= i < stop]
        aligned = stop - first == other_stop - other_first
        found += own if aligned or not own else range(other_first, other_stop)
    return Span(theirs[found[0]].start(), theirs[found[-1]].end()) if found else None


def is_verdict(aliases: Iterable[str]) -> bool:
    """Whether an answer is just true, false, yes or no, which a passage implies but never says."""
    words = {alias.strip(" .").casefold() for alias in aliases}
    return bool(words) and words <= _VERDICTS


def plain(text: str) -> str:
    """The text as it would be typed: single spaces, straight quotes, one form per letter."""
    if not text.isascii():
        text = _typed(unicodedata.normalize("NFKC", text))
    return " ".join(text.split())


def plain_label(label: str) -> str:
    """A label without case, spacing, a final full stop or ".0", to find those that look alike."""
    return re.sub(r"(?<=\d)\.0+\Z", "", plain(INVISIBLE.sub("", label)).casefold().rstrip("."))


def plain_name(name: str) -> str:
    """A task's name or question without case, spacing and final punctuation."""
    return plain(INVISIBLE.sub("", name)).casefold().rstrip(" .?!")


def _typed(text: str) -> str:
    """Straight quotes and hyphens, with every character left in its place."""
    return _TYPOGRAPHY.sub(lambda mark: _TYPED[mark[0]], text)


def _stands_in(text: str, alias: str) -> bool:
    start = text.find(alias) if alias else -1
    while start >= 0:
        if _is_whole(text, start, start + len(alias)):
            return True
        start = text.find(alias, start + 1)
    return False


def _keeps_case(alias: str) -> bool:
    return len(alias) <= 3 and alias.isupper() and alias.casefold() not in _VERDICTS


def _is_whole(text: str, start: int, end: int, marks_part: bool = False) -> bool:
    """With `marks_part`, a mark at either end is a word's edge, as in the "'s" of "Ada's"."""

    def joined(neighbour: str, edge: str) -> bool:
        return _joined(neighbour, edge) and (not marks_part or _joined(edge, neighbour))

    def prefixed() -> bool:  # A particle before a word of two letters often spells another word.
        return end - start > 2 and bool(_PARTICLES_BEFORE.search(text, max(start - 5, 0), start))

    def suffixed() -> bool:
        return "가" <= text[end] <= "힣" and bool(_PARTICLES_AFTER.match(text, end))

    return not (
        (joined(text[start - 1 : start], text[start]) and not prefixed())
        or (joined(text[end : end + 1], text[end - 1]) and not suffixed())
        or _BEGAN_EARLIER.match(text, start)
        or _GOES_ON.match(text, end)
    )


def _joined(neighbour: str, edge: str) -> bool:
    """Whether the character beside an alias carries its word on."""
    if not neighbour or UNSPACED.search(neighbour + edge):
        return False
    return unicodedata.category(neighbour)[0] in "LMN"


def negations(text: str) -> int:
    """How many words of denial the text has."""
    return len(_NEGATION.findall(plain(text).casefold()))


def support(passage: str, claim: str) -> float:
    """The largest share of a claim's words in one sentence that is negated if the claim is.

    It is 0 if the passage lacks any of them, as the one that is missing may be the point.
    """
    wanted, denies = _stems(claim), negations(claim) > 0
    if not wanted <= _stems(passage):
        return 0.0
    # A claim of several sentences can only be found in the passage as a whole.
    several = len(_SENTENCE_END.split(claim.strip())) > 1
    shares = (
        len(wanted & _stems(sentence)) / max(len(wanted), 1)
        for sentence in ([passage] if several else _SENTENCE_END.split(passage))
        if several or (negations(sentence) > 0) == denies
    )
    return max(shares, default=0.0)


def _stems(text: str) -> set[str]:
    words = WORD.findall(_NEGATION.sub(" ", plain(text).casefold()))
    return {_SUFFIX.sub("", word) for word in words if word not in FUNCTION_WORDS}
