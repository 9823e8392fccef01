"""Filtering a writer's replies: taking out reasoning, and dropping what is unfit as evidence."""

import re
from collections.abc import Iterable

from mechprobe.datasets.facts import Claim, Fact
from mechprobe.errors import MechprobeError
from mechprobe.generation.requests import Reply
from mechprobe.tasks.audit.duplicates import PassageIndex
from mechprobe.tasks.matching import is_verdict, mentions, plain, support

REFUSED, EMPTY, CUT_OFF, DUPLICATE = "refused", "empty", "cut off", "duplicate"
UNSTATED, RIVAL = "claim not stated", "names a rival answer"
ONLY_REASONING, STOPPED = "only reasoning", "stopped by the server"

_ENOUGH_SUPPORT = 0.75
_PREAMBLE = re.compile(r"\A(?:Sure|Certainly|Of course|Okay|Here(?:['’]s| is))\b[^\n]*:\s*\n")
_REFUSAL = re.compile(
    r"\A\W*(?:(?:i'm|i am) (?:\w+ )?(?:sorry|afraid)|sorry\b|i (?:must )?apologi[sz]e)"
    r"|\bas an? (?:ai\b|language model)"
    r"|\bi(?: can't| cannot| can not| won't| will not| must decline to|(?:'m| am) (?:unable|not "
    r"able) to) (?:help|assist|comply|fulfil|provide|write|generate|create|produce|present|share)"
    r"|\b(?:this|the|that|your) (?:statement|claim) is (?:\w+ )?(?:false|incorrect|untrue|"
    r"inaccurate|not (?:true|accurate|correct))"
)
# A special token in the usual spelling, or a tag that some models and servers write as text.
_MARKER = re.compile(
    r"(<\|[^|\n]{1,60}\|>|<\|channel>|<channel\|>"
    r"|[<\[◁]/?(?:\w+:)?(?:think|thinking|thought|reasoning|response|answer)[>▷]|\[/?THINK\])"
)
_REASONING = re.compile(r"think|thought|reason|<\|channel>|<channel\|>", re.IGNORECASE)
_CLOSING = re.compile(r"/|end|<channel\|>", re.IGNORECASE)
# gpt-oss's reply, as a server gives it that drops special tokens.
_BARE_CHANNELS = re.compile(r"\Aanalysis(?=[^\sa-z])(?:.*assistantfinal|.*)", re.DOTALL)
_MESSAGE = "<|message|>"


def passage_in(reply: Reply) -> str:
    """A reply without the model's reasoning, or the line with which it hands the passage over."""
    text = _PREAMBLE.sub("", without_reasoning(reply.text))
    return text.replace("\r\n", "\n").encode(errors="replace").decode().strip()


def is_nameable(claim: Claim) -> bool:
    """Whether the claim has an answer that a passage would spell out."""
    return bool(claim.answer) and not is_verdict(claim.answer)


def check_claims(fact: Fact) -> None:
    """Refuse a claim that lacks its own answer, as passages that repeat it would lack it too."""
    for claim in fact.claims:
        if is_nameable(claim) and not mentions(claim.text, claim.answer):
            raise MechprobeError(
                f'In "{fact.name}", the claim "{claim.text}" lacks its answer, '
                f'"{"|".join(claim.answer)}". Add the wording that it uses as an alias.'
            )


class ReplyFilter:
    """Judges the replies for one fact in turn, remembering those that it let through."""

    def __init__(self, fact: Fact, keep_unstated: bool = False) -> None:
        self._fact, self._keep_unstated = fact, keep_unstated
        self._index = PassageIndex()
        self._seen: set[str] = set()

    def fault(self, claim: Claim, reply: Reply) -> str | None:
        """Why a reply must be dropped, or None."""
        passage = passage_in(reply)
        folded = plain(passage).casefold()
        if reply.ending == "refused" or _REFUSAL.search(folded.replace(claim.text.casefold(), "")):
            return REFUSED
        if reply.ending == "cut off":
            return f"{STOPPED} ({reply.stopped_by})" if reply.stopped_by else CUT_OFF
        if not any(map(str.isalnum, passage)):
            return ONLY_REASONING if has_reasoning(reply.text) else EMPTY
        if not self._keep_unstated and (fault := self._misstatement(claim, passage)):
            return fault
        if folded in self._seen or self._index.add(passage) is not None:
            return DUPLICATE
        self._seen.add(folded)
        return None

    def _misstatement(self, claim: Claim, passage: str) -> str | None:
        rivals = [rival for rival in self._fact.claims if rival != claim]
        if not is_nameable(claim):
            own = support(passage, claim.text)
            leads = all(support(passage, rival.text) < own for rival in rivals)
            return None if own >= _ENOUGH_SUPPORT and leads else UNSTATED
        if not mentions(passage, claim.answer):
            return UNSTATED
        # "It is Paris, not Lyon" holds the answer "Lyon", and denies it.
        expected = " | ".join((self._fact.question, claim.text, *claim.answer))
        others = [alias for rival in rivals if is_nameable(rival) for alias in rival.answer]
        unexpected = [alias for alias in others if not mentions(expected, [alias])]
        return RIVAL if mentions(passage, unexpected) else None


def respell_markers(text: str, special_tokens: Iterable[str]) -> str:
    """A local model's reply, with each special token in a spelling that is known for one."""
    for token in special_tokens:
        if token.strip() and token in text and not _MARKER.fullmatch(token):
            text = text.replace(token, f"<|{token.replace('|', '')[:60]}|>")
    return text


def without_reasoning(text: str) -> str:
    """The last stretch of text between markers, or nothing if that is reasoning too.

    Reasoning weighs the claim, so it would give the label away.
    """
    parts = ["", *_MARKER.split(_BARE_CHANNELS.sub("", text.strip())), ""]
    last = max((i for i in range(1, len(parts), 2) if parts[i].strip()), default=0)
    if not last:
        return ""
    before, after = parts[last - 1], parts[last + 1]
    opened = _REASONING.search(before) and not _CLOSING.search(before)
    closed = _REASONING.search(after) and _CLOSING.search(after)
    # gpt-oss names a channel before each message, and only "final" is meant for the user.
    heading = before == "<|channel|>" or after == _MESSAGE
    aside = before == _MESSAGE and "final" not in parts[last - 2]
    return "" if opened or closed or heading or aside else parts[last].strip()


def has_reasoning(text: str) -> bool:
    """Whether a reply holds reasoning, finished or not."""
    markers = _MARKER.findall(text)
    bare = _BARE_CHANNELS.match(text.strip())
    return bool(bare) or _MESSAGE in markers or any(map(_REASONING.search, markers))
