"""Asking a model until every claim has its passages, or the limit is reached."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from mechprobe.datasets.facts import Claim, Fact
from mechprobe.errors import MechprobeError
from mechprobe.generation import filtering
from mechprobe.generation.filtering import ReplyFilter, passage_in
from mechprobe.generation.generated import Generated
from mechprobe.generation.journal import Journal
from mechprobe.generation.requests import Asking, Reply, Request, Writer
from mechprobe.progress import progress_bar

# If one reply in five is usable, this many fail in a row only once in 1,300 runs.
_TRIAL_REPLIES = 32
_LESS_REASONING = "have it reason less, through --extra-body if it is served"
_ADVICE = {
    filtering.CUT_OFF: (
        "Many replies were cut off: raise --max-tokens, or lower --words. A reasoning model needs "
        f"thousands of tokens before it writes, unless you {_LESS_REASONING}."
    ),
    filtering.ONLY_REASONING: (
        f"Many replies held only reasoning: raise --max-tokens, or {_LESS_REASONING}."
    ),
    filtering.EMPTY: (
        "Many replies were empty. If the model reasons, it may have used up its tokens on that: "
        "raise --max-tokens."
    ),
    filtering.STOPPED: "The server stopped many replies before their end: see its log.",
    filtering.REFUSED: "The model refused many requests: reword --prompt, or give another --model.",
    filtering.DUPLICATE: "Many replies were duplicates: raise --temperature, if it is heeded.",
    filtering.UNSTATED: (
        "Many replies didn't state their claim: reword --prompt, add aliases to the answers, or "
        "give --keep-unstated."
    ),
    filtering.RIVAL: "Many replies named a rival answer: reword --prompt to forbid that.",
}
_MORE_TRIES = "Run it again with more --tries, which reuses the journal, or with another writer."


@dataclass
class _ClaimState:
    """How many replies were asked for one claim, and those that were kept."""

    fact: Fact
    claim: Claim
    filter: ReplyFilter
    asked: int = 0
    kept: list[Reply] = field(default_factory=list)


_Wanted = tuple[_ClaimState, Request]


def collect(
    facts: Sequence[Fact],
    writer: Writer,
    journal: Journal,
    asking: Asking,
    *,
    count: int,
    tries: int,
    keep_unstated: bool = False,
    progress: bool = False,
) -> Generated:
    """`count` passages per claim, from at most `tries * count` requests for each.

    Each round asks for just what is missing, and judges the replies in a fixed order. So nothing is
    bought that isn't needed, and neither concurrency nor an interruption changes what is kept.
    If none of the first few dozen new replies is usable, that is an error.
    """
    filters = {fact.name: ReplyFilter(fact, keep_unstated) for fact in facts}
    states = {f.name: [_ClaimState(f, claim, filters[f.name]) for claim in f.claims] for f in facts}
    generated, stored = Generated(), len(journal)
    replies = new = kept = rounds = 0
    journal.open()
    while wanted := [
        (state, asking.request(writer, state.fact, state.claim, attempt))
        for members in states.values()
        for state in members
        for attempt in range(state.asked, min(state.asked + count - len(state.kept), tries * count))
    ]:
        # Labels take turns, so that none is always the one that loses a duplicate.
        wanted.sort(key=lambda pair: pair[1].attempt)
        for part in _trial_first(wanted, journal) if not kept else [wanted]:
            if missing := {r.key: r for _, r in part if journal.reply_to(r) is None}:
                rounds += 1
                _ask(writer, journal, list(missing.values()), rounds, progress)
            replies, new = replies + len(part), new + len(missing)
            for state, request in part:
                reply = journal.reply_to(request)
                assert reply is not None
                state.asked += 1
                if fault := state.filter.fault(state.claim, reply):
                    generated.dropped[fault] += 1
                else:
                    state.kept.append(reply)
                    kept += 1
            if not kept and new >= _TRIAL_REPLIES:
                raise MechprobeError(
                    f"None of the first {replies} replies is usable, so no more were asked for. "
                    f"{generated.drops} {_advice(generated, replies)} They are in {journal.path}."
                )
    for fact in facts:
        _gather(generated, fact, states[fact.name], count)
    generated.notes.append(f"Replies: {new} new, {replies - new} from {journal.path}.")
    if (unused := stored - (replies - new)) > 0:
        generated.notes.append(f"The journal also keeps {unused} replies that this run didn't use.")
    if journal.damaged:
        generated.notes.append(f"Unreadable lines passed over in the journal: {journal.damaged}.")
    generated.remedy = f"{_advice(generated, replies)} {_MORE_TRIES}".strip()
    if not generated.short and (advice := _advice(generated, replies)):
        generated.notes.append(advice)
    return generated


def _trial_first(wanted: list[_Wanted], journal: Journal) -> list[list[_Wanted]]:
    """A few dozen new requests, to see whether the writer is of any use, and then the rest."""
    new = [i for i, (_, request) in enumerate(wanted) if journal.reply_to(request) is None]
    cut = new[_TRIAL_REPLIES] if len(new) > _TRIAL_REPLIES else len(wanted)
    return [wanted[:cut], wanted[cut:]]


def _advice(generated: Generated, replies: int) -> str:
    """What to do about each fault of over a quarter of the replies."""
    faults = list(generated.dropped.elements())
    counts = {kind: sum(fault.startswith(kind) for fault in faults) for kind in _ADVICE}
    return " ".join(_ADVICE[kind] for kind, count in counts.items() if count > replies / 4)


def _ask(writer: Writer, journal: Journal, requests: list[Request], n: int, show: bool) -> None:
    lock = threading.Lock()
    with progress_bar(f"Round {n}: asking for {len(requests)}", len(requests), show) as advance:

        def keep(request: Request, reply: Reply) -> None:
            journal.keep(request, reply)
            with lock:
                advance(1)

        writer.write(requests, keep)


def _gather(generated: Generated, fact: Fact, states: list[_ClaimState], count: int) -> None:
    complete = all(state.kept for state in states)
    if lacking := [f"{s.claim.label} has {len(s.kept)}" for s in states if len(s.kept) < count]:
        fate = "" if complete else ", so the task is left out"
        generated.short.append(f'"{fact.name}": {", ".join(lacking)} of {count}{fate}')
    if complete:
        passages = {state.claim.label: list(map(passage_in, state.kept)) for state in states}
        writers = [reply.writer for state in states for reply in state.kept]
        generated.add(fact.task(passages, twins=False), writers)
