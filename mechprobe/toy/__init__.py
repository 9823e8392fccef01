"""The fact-recall study: small transformers that memorise a random matrix."""

from mechprobe.toy.trained import Toy, load

__all__ = ["Toy", "load"]
