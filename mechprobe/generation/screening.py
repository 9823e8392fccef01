"""Which replies are fit to be evidence."""

import re

from mechprobe.datasets.facts import Claim, Fact
from mechprobe.errors import MechprobeError
from mechprobe.generation.reasoning import has_reasoning, without_reasoning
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


class Screen:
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
