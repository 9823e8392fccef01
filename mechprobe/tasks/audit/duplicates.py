"""Finding passages that nearly repeat an earlier one, in linear time."""

import itertools
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt32

from mechprobe.tasks.matching import WORD

NEAR = 0.75
"""The Jaccard similarity of word pairs from which two passages are near-duplicates."""

# MinHash: passages at similarity s share a band with probability 1 - (1 - s^4)^24, 99.99% at NEAR.
_BANDS, _HASHES_PER_BAND = 24, 4
# These caps bound the work per passage, even when all passages are alike.
_BUCKET_SIZE, _COMPARISONS = 8, 8
_SAMPLE = 500


class PassageIndex:
    """The passages seen so far, numbered from 0.

    What most of `templated` have in common is taken for their template, and is not compared.
    """

    def __init__(self, templated: Sequence[str] = ()) -> None:
        sample = templated[:: len(templated) // _SAMPLE + 1]
        counts = Counter(pair for passage in sample for pair in _word_pairs(passage))
        self._template = {pair for pair, count in counts.items() if count > max(len(sample) / 2, 2)}
        draws = np.random.default_rng(0).integers(1 << 32, size=_BANDS * _HASHES_PER_BAND)
        self._multipliers = draws.astype(np.uint32) | 1
        self._buckets: dict[int, tuple[int, ...]] = {}
        self._seen: list[tuple[UInt32[np.ndarray, " pair"], str | None]] = []

    def add(self, passage: str, group: str | None = None) -> int | None:
        """Remember a passage, and give an earlier one outside its group that it nearly repeats."""
        own = _word_pairs(passage)
        pairs = np.fromiter(own - self._template or own, dtype=np.uint32)
        signature = (pairs[:, None] * self._multipliers).min(axis=0)
        bands = signature.reshape(_BANDS, _HASHES_PER_BAND).tolist()
        candidates: Counter[int] = Counter()
        for key in map(hash, map(tuple, bands)):
            bucket = self._buckets.get(key, ())
            if bucket:
                candidates.update(i for i in bucket if group is None or self._seen[i][1] != group)
            # The newest are kept, as a file's near-duplicates tend to stand close together.
            self._buckets[key] = (*bucket[1 - _BUCKET_SIZE :], len(self._seen))
        self._seen.append((pairs, group))
        for earlier, _ in candidates.most_common(_COMPARISONS):
            others = self._seen[earlier][0]
            shared = np.intersect1d(pairs, others, assume_unique=True).size
            if shared >= NEAR * (pairs.size + others.size - shared):
                return earlier
        return None


def _word_pairs(passage: str) -> set[int]:
    """A hash of each distinct pair of neighbouring words; the passage's ends count as words."""
    words = ["", *(WORD.findall(passage.casefold()) or [passage]), ""]
    pairs = map(str.encode, map(" ".join, itertools.pairwise(words)))
    return set(map(zlib.crc32, pairs))
