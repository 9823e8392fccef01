"""The protocols by name, which the command line checks without waiting for torch."""

from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError

PROTOCOLS = ("calibrated", "paper", "paper-code")
# An earlier estimator. It can't be run, but stored results and probes name it.
RETIRED = "calibrated-1"


def check_protocol(protocol: str, numeric: bool = False) -> None:
    """Refuse an unknown protocol, and numbers under one that knows only classes."""
    if protocol == RETIRED:
        raise MechprobeError(
            f'The estimator "{RETIRED}" has been removed. Use "calibrated", or install mechprobe '
            "at commit 6a74e7c to reproduce its numbers. Stored results and probes still open."
        )
    choose("protocol", protocol, PROTOCOLS)
    if numeric and protocol != "calibrated":
        raise MechprobeError(f'A numeric target needs protocol="calibrated", not "{protocol}".')


def estimator_name(protocol: str) -> str:
    """The versioned name that a result stores, so that bits of two versions are never mixed."""
    return "calibrated-2" if protocol == "calibrated" else protocol
