"""The numbers behind the curves by layer, for the figures and for the page."""

from dataclasses import dataclass

import numpy as np
import xarray as xr
from jaxtyping import Float

from mechprobe.plot.style import PALETTE, site_title
from mechprobe.results.cells import is_difference
from mechprobe.results.schema import attribute


@dataclass(frozen=True)
class Series:
    """One curve by layer, with its 95% interval where it has one."""

    name: str
    colour: str
    mean: Float[np.ndarray, " layer"]
    low: Float[np.ndarray, " layer"] | None = None
    high: Float[np.ndarray, " layer"] | None = None


@dataclass(frozen=True)
class Chart:
    """Curves that share their axes. `ceiling` is the most bits possible, where that applies."""

    title: str
    x_label: str
    y_label: str
    layers: list[int]
    series: list[Series]
    ceiling: float | None = None


def _site_series(result: xr.Dataset) -> list[Series]:
    """For a result at one site: the last token, then the means over entity and other tokens."""
    last = result.isel(position=-1)
    series = [Series("last token", PALETTE[0], last.bits.values, last.low.values, last.high.values)]
    if result.sizes["position"] == 1:
        return series
    entity, other = result.role.values == "entity", np.isin(result.role.values, ("other", "cue"))
    other_name = "other tokens" if entity.any() else "question tokens"
    for name, colour, kept in (
        ("entity tokens", PALETTE[1], entity),
        (other_name, PALETTE[2], other),
    ):
        if kept.any():
            series.append(Series(f"{name} (mean)", colour, *_mean_over(result, kept)))
    return series


def site_charts(result: xr.Dataset) -> list[Chart]:
    """One chart per site."""
    y_label, ceiling = (
        ("Difference (bits)", None)
        if is_difference(result)
        else ("V-information (bits)", float(result.attrs["max_bits"]))
    )
    result, layers = result.sortby("layer"), sorted(result.layer.values.tolist())
    return [
        Chart(
            site_title(site), "Layer", y_label, layers, _site_series(result.sel(site=site)), ceiling
        )
        for site in result.site.values.tolist()
    ]


def usage_charts(result: xr.Dataset) -> list[Chart]:
    """What is encoded, beside what is used."""
    erasure = attribute(result, "erasure")
    erased = result.drop_dims("layer").sortby("erased_layer")
    layers = erased.erased_layer.values.tolist()
    x_label = f"{'First layer' if erasure['onward'] else 'Layer'} erased ({erasure['site']})"

    def curve(name: str, colour: str, variable: str) -> Series:
        parts = (variable, f"{variable}_low", f"{variable}_high")
        return Series(name, colour, *(erased[part].values for part in parts if part in erased))

    encoded = [
        curve("intact", PALETTE[0], "encoded"),
        curve("left after erasure", PALETTE[4], "bits_left"),
    ]
    used = [
        curve("beyond the placebo", PALETTE[1], "used"),
        curve("erasure", PALETTE[3], "effect"),
        curve("placebo", "#777777", "placebo_effect"),
    ]
    possible = float(result.attrs["max_bits"])
    return [
        Chart(
            "Encoded at the last token", x_label, "V-information (bits)", layers, encoded, possible
        ),
        Chart("Used for the answer", x_label, "Fall in log-probability (bits)", layers, used),
    ]


def _mean_over(result: xr.Dataset, positions: np.ndarray) -> list[Float[np.ndarray, " layer"]]:
    # A mean's error is at most the mean of its parts' errors, however they are correlated. The
    # pointwise values would give a band too narrow: they don't show what the folds share.
    kept = result[["bits", "low", "high"]].isel(position=positions)
    return [part.values for part in kept.mean("position", skipna=False).values()]
