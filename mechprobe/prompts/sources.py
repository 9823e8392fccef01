"""Sources: the tokens that attention goes to. They are named as positions are, and each is whole.

So `question` and `all` are one source each, where as positions they are a token at a time.
"""

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import ALL, Positions, each_position, spans_in
from mechprobe.prompts.encode import Prompts
from mechprobe.prompts.positions import locate, span_tokens

# From the first token up to, but not including, the second.
SourceRanges = Int[Tensor, "example source 2"]
PositionRanges = Int[Tensor, "example position 2"]


def locate_sources(prompts: Prompts, sources: Positions, option: str = "sources") -> SourceRanges:
    """Each source's tokens. An error names the `option`."""
    for name in spans_in(sources):
        span_tokens(prompts, name, option)
    found = []
    for source in each_position(sources):
        if source == ALL:
            found.append(torch.tensor([(0, length) for length in prompts.lengths]))
        else:
            ranges = locate(prompts, (source,), editing=True).ranges
            found.append(torch.stack([ranges.amin((1, 2)), ranges.amax((1, 2))], 1))
    return torch.stack(found, 1)


def source_names(sources: Positions) -> list[str]:
    """The steps of a result's `source` axis."""
    return list(map(str, each_position(sources)))


def in_sight(at: PositionRanges, sources: SourceRanges) -> Bool[Tensor, "example position source"]:
    """Where a position can attend to a source, since the source doesn't come after it."""
    return sources[:, None, :, 0] < at[:, :, None, 1]


def check_sight(seen: Bool[Tensor, "row position source"], sources: Positions) -> list[str]:
    """Refuse a source that no position ever sees. Gives a note on those that some don't."""
    names = source_names(sources)
    for name, own in zip(names, seen.unbind(2), strict=True):
        if not own.any():
            raise MechprobeError(
                f'The source "{name}" comes after the position in every prompt, and a token '
                "attends only to itself and to earlier ones. Choose an earlier source, or a later "
                "position, such as last."
            )
    return [
        f'The source "{name}" comes after a position in {count:,} of {len(seen):,} prompts, where '
        "that position's score is zero."
        for name, count in zip(names, (~seen).any(1).sum(0).tolist(), strict=True)
        if count
    ]
