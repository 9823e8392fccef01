"""`Cells`: the sites, layers and positions that an analysis looks at."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mechprobe.arguments import as_indices, choose
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import as_positions
from mechprobe.locations.sites import SITE_TABLE, SITES, check_site, default_sites, site_axis

SitesLike = str | Iterable[str] | None
LayersLike = int | str | Iterable[int] | None


@dataclass(frozen=True)
class Cells:
    """Each field takes what `capture` does, and is kept in its normal form.

    None is whatever suits the model and the task.
    """

    sites: Any = None
    layers: Any = None
    positions: Any = None

    def __post_init__(self) -> None:
        vars(self).update(
            sites=None if self.sites is None else _as_sites(self.sites),
            layers=None if self.layers is None else as_indices("layers", self.layers),
            positions=as_positions(self.positions),
        )

    def of_model(self, cfg: Any) -> tuple[list[str], list[int]]:
        """The sites and layers, in the order given, if a model of this configuration has them."""
        sites = list(self.sites or default_sites(cfg))
        layers = list(self.layers or range(cfg.n_layers))
        for site in sites:
            check_site(cfg, site, layers)
        return sites, layers


def _as_sites(sites: Any) -> tuple[str, ...]:
    listed = sites if isinstance(sites, Iterable) and not isinstance(sites, str) else [sites]
    names = tuple(dict.fromkeys(choose("sites", site, list(SITE_TABLE)) for site in listed))
    if not names:
        raise MechprobeError(f"sites is empty. Choose from {', '.join(SITES)}, or leave it out.")
    if len(set(map(site_axis, names))) > 1:
        odd = next(filter(site_axis, names))
        raise MechprobeError(
            f"{odd} gives a map with a {site_axis(odd)} axis, which the other sites lack. "
            "Ask for it in a run of its own."
        )
    return names
