"""`mechprobe demo`."""

from pathlib import Path

from mechprobe.cli.probe import probe


def demo(out: Path = Path("runs/demo")) -> int:
    """Find where a small model holds a password that it has just read.

    Args:
        out: Where to write the results.
    """
    return probe(("passwords",), out)
