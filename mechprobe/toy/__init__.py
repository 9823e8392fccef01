"""The fact-recall study: small transformers that memorise a random matrix."""

from mechprobe.toy.study import LABELS, ablate, summarize
from mechprobe.toy.trained import Toy, load

__all__ = ["LABELS", "Toy", "ablate", "load", "summarize"]
