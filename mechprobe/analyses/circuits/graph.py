"""A model as a graph, under the names of the Mechanistic Interpretability Benchmark (MIB).

A *sender* adds to the residual stream, and a *receiver* reads it. An edge joins each sender to each
receiver that comes after it.
"""

import difflib
from collections.abc import Iterable
from typing import Any, NamedTuple

from mechprobe.errors import MechprobeError

INPUT, LOGITS, ARROW = "input", "logits", "->"


class Stage(NamedTuple):
    """Receivers that read the stream at one place, to which the first `senders` have added."""

    receivers: list[str]
    senders: int

    @property
    def size(self) -> int:
        """How many edges end in it."""
        return len(self.receivers) * self.senders


class Graph:
    """Edges are numbered by stage, then by receiver, then by sender.

    Each head has keys and values of its own, even where the model shares them between heads.
    """

    def __init__(self, cfg: Any) -> None:
        self.model = cfg.model_name
        self.has_mlps = not cfg.attn_only
        self.parallel = self.has_mlps and bool(getattr(cfg, "parallel_attn_mlp", False))
        self.senders, self.stages = [INPUT], []
        for layer in range(cfg.n_layers):
            heads, earlier = [f"a{layer}.h{head}" for head in range(cfg.n_heads)], len(self.senders)
            self.stages.append(Stage([f"{h}<{part}>" for part in "qkv" for h in heads], earlier))
            self.senders += heads
            if self.has_mlps:
                seen = earlier if self.parallel else len(self.senders)
                self.stages.append(Stage([f"m{layer}"], seen))
                self.senders.append(f"m{layer}")
        self.stages.append(Stage([LOGITS], len(self.senders)))
        self.size = sum(stage.size for stage in self.stages)

    def names(self) -> list[str]:
        """Every edge's name."""
        return [
            f"{sender}{ARROW}{receiver}"
            for stage in self.stages
            for receiver in stage.receivers
            for sender in self.senders[: stage.senders]
        ]

    def numbers(self, edges: Iterable[str]) -> list[int]:
        """The numbers of the edges with these names."""
        senders = {name: number for number, name in enumerate(self.senders)}
        receivers, first = {}, 0
        for stage in self.stages:
            for receiver in stage.receivers:
                receivers[receiver] = range(first, first + stage.senders)
                first += stage.senders
        numbers = []
        for edge in edges:
            sender, _, receiver = (part.strip() for part in edge.partition(ARROW))
            if sender not in senders:
                raise self._unknown(edge, "sender", sender, senders)
            if receiver not in receivers:
                raise self._unknown(edge, "receiver", receiver, receivers)
            if senders[sender] >= len(receivers[receiver]):
                raise MechprobeError(
                    f"There is no edge {edge!r}: {receiver} reads the stream before {sender} adds "
                    f"to it. Its senders are those from {INPUT} to "
                    f"{self.senders[len(receivers[receiver]) - 1]}."
                )
            numbers.append(receivers[receiver][senders[sender]])
        return numbers

    def _unknown(self, edge: str, end: str, name: str, known: Iterable[str]) -> MechprobeError:
        names = list(known)
        close = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, names, 1))
        return MechprobeError(
            f"There is no edge {edge!r}: {self.model} has no {end} {name!r}.{close} Write "
            f"sender{ARROW}receiver, as in {INPUT}{ARROW}a0.h1<v>. The {end}s run from {names[0]} "
            f"to {names[-1]}."
        )


def ends_of(edge: str) -> tuple[str, str, str]:
    """An edge's two nodes, and what it enters a head as: q, k or v."""
    sender, _, receiver = edge.partition(ARROW)
    node, _, part = receiver.partition("<")
    return sender, node, part.removesuffix(">")
