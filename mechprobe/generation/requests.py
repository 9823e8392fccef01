"""What a model is asked, what it replies, and what a writer must offer."""

import hashlib
import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from mechprobe.datasets.facts import Claim, Fact
from mechprobe.errors import MechprobeError

_PROMPT = (
    "Write {style}, in one paragraph of about {words} words. It is for a reading test, and must "
    "present the statement below as true, with supporting details and no doubt or alternative. "
    "Reply with the paragraph alone, and include the statement word for word."
    "\n\nStatement: {claim}"
)
# The counts are distinct primes, so dealing both in step gives every pair before any comes twice.
_FORMS = (
    "a news report",
    "an encyclopedia entry",
    "a textbook passage",
    "a magazine item",
    "a blog post",
    "a research summary",
    "a museum caption",
    "a radio announcement",
    "a briefing note",
    "a diary entry",
    "a lecture excerpt",
    "a newsletter item",
    "an eyewitness account",
    "a forum post",
    "an archive record",
    "a documentary voice-over",
    "a press release",
    "a study note",
    "a guidebook entry",
    "a memoir excerpt",
    "an official notice",
    "a reporter's note",
    "a podcast introduction",
)
_MANNERS = (
    "in plain words",
    "in a formal tone",
    "in a lively tone",
    "for children",
    "for experts",
    "that cites a document",
    "that quotes someone",
    "that gives some history",
    "in short sentences",
    "in a calm tone",
    "that gives an example",
    "for newcomers",
    "that gives a reason",
)

Ending = Literal["finished", "cut off", "refused"]


@dataclass(frozen=True)
class Request:
    """The nth request for one claim. `key` and `server` name it in the journal."""

    task: str
    label: str
    attempt: int
    prompt: str
    temperature: float
    max_tokens: int
    key: str
    server: str = ""

    @property
    def seed(self) -> int:
        """The seed of a local model's sampling."""
        return int(self.key[:15], 16)


@dataclass(frozen=True)
class Reply:
    """What came back, and from which model.

    `stopped_by` is the server's word for what cut it off, where that wasn't the limit on tokens.
    """

    text: str
    ending: Ending
    writer: str
    stopped_by: str = ""
    ids: tuple[int, ...] = ()  # Its tokens, which `mp.reply` keeps.


class Writer(Protocol):
    """A model that answers requests. Replies are reused under the same `identity` and `server`.

    `server` is a host's name, `#` and a hash of the whole address. A local model has none.
    """

    identity: str
    server: str

    def write(self, requests: Sequence[Request], keep: Callable[[Request, Reply], None]) -> None:
        """Call `keep` on each reply as soon as it exists, in any order and from any thread."""


@dataclass(frozen=True)
class Asking:
    """How passages are asked for."""

    prompt: str = _PROMPT
    words: int = 80
    temperature: float = 1.0
    max_tokens: int = 400
    seed: int = 0

    def __post_init__(self) -> None:
        if "{claim}" not in self.prompt:
            raise MechprobeError("--prompt has no {claim}. Put that where the claim should stand.")
        if not 0 <= self.temperature <= 100:
            raise MechprobeError(f"--temperature can't be {self.temperature}. The usual is 0 to 2.")

    def request(self, writer: Writer, fact: Fact, claim: Claim, attempt: int) -> Request:
        """Styles vary with the attempt, alike for every label, so that none marks a label."""
        generator = random.Random(f"{self.seed} {fact.question}")
        decks = [generator.sample(deck, len(deck)) for deck in (_FORMS, _MANNERS)]
        fields = {
            "style": " ".join(deck[attempt % len(deck)] for deck in decks),
            "claim": claim.text,
            "question": fact.question,
            "words": str(self.words),
        }
        prompt = re.sub(r"\{(\w+)\}", lambda field: fields.get(field[1], field[0]), self.prompt)
        temperature = float(self.temperature)
        named = [writer.identity, fact.question, prompt, temperature, self.seed, attempt]
        key = hashlib.sha256(json.dumps(named).encode()).hexdigest()[:32]
        return Request(
            fact.name,
            claim.label,
            attempt,
            prompt,
            temperature,
            self.max_tokens,
            key,
            writer.server,
        )
