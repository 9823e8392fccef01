"""What the figures and the page share: colours and headings."""

import xarray as xr

from mechprobe.probes.protocols import PROTOCOLS, RETIRED
from mechprobe.results.cells import edit_names, is_difference, metric_of

# Okabe and Ito's colours, which stay apart under colour blindness.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")
ROLE_COLOURS = {"entity": "#b84a00", "template": "#808080"}

_CONTROL_NAMES = {
    "beyond_tokens": "bits beyond the bag of tokens",
    "beyond_baselines": "bits beyond the baselines",
}
_ANALYSIS_NAMES = {"patch": "patching"}


def score_label(result: xr.Dataset) -> str:
    """What a result's scores are called on an axis."""
    label = metric_of(result).label
    return f"Difference in {label}" if is_difference(result) else label


def control_title(control: str) -> str:
    """A control in words."""
    return _CONTROL_NAMES.get(control, f"control: {control.replace('_', ' ')}")


def task_title(result: xr.Dataset) -> str:
    """The task's name."""
    return str(result.attrs.get("task", "Unnamed task"))


def setting(result: xr.Dataset, protocol: str | None = None) -> str:
    """What tells this run from others of its task: the model, any edits, and the method.

    Give `protocol` for a part of the result that doesn't follow the run's own.
    """
    if is_difference(result):
        what = [result.attrs.get("comparison")]
    else:
        what = [result.attrs.get("model"), *edit_names(result)]
    if source := result.attrs.get("fitted_on"):
        what.append(f"probes from {source}")
    elif (analysis := result.attrs.get("analysis", "probe")) != "probe":
        what.append(_ANALYSIS_NAMES.get(analysis, analysis))
    protocol = protocol or result.attrs.get("protocol")
    if protocol in (*PROTOCOLS, RETIRED):  # Other analyses store their own name there.
        what.append(f"{protocol} protocol")
    return " \N{MIDDLE DOT} ".join(filter(None, what))
