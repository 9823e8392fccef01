"""Sites: the places in a layer that can be read. A new site is one more row of the table."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from mechprobe.arguments import check_range
from mechprobe.errors import MechprobeError


class Site(NamedTuple):
    """A place in every layer."""

    # TransformerLens's hook point within a block.
    point: str
    title: str
    definition: str
    # The shape of one token's activation, as names in the model's configuration.
    shape: tuple[str, ...] = ("d_model",)
    # With an axis, each step along the first of those dimensions is a cell of its own.
    axis: str = ""
    # For a site with an axis: the sublayer, `attn` or `mlp`, whose output its parts add up to.
    part_of: Any = ""
    # Whether it lies before its layer's attention, and so reaches later tokens within that layer.
    reaches_later_tokens: bool = False
    needs_mlp: bool = False
    by_default: bool = False


SITE_TABLE = {
    "resid_post": Site(
        "hook_resid_post", "Residual stream", "the residual stream after a layer", by_default=True
    ),
    "mlp_out": Site(
        "hook_mlp_out",
        "MLP",
        "what a layer's MLP adds to the stream",
        needs_mlp=True,
        by_default=True,
    ),
    "attn_out": Site(
        "hook_attn_out", "Attention", "what a layer's attention adds to the stream", by_default=True
    ),
    "resid_pre": Site(
        "hook_resid_pre",
        "Stream entering the layer",
        "the residual stream before a layer",
        reaches_later_tokens=True,
    ),
    "head_out": Site(
        "attn.hook_z",
        "Attention heads",
        "one attention head's output",
        shape=("n_heads", "d_head"),
        axis="head",
        part_of="attn",
    ),
    "neuron": Site(
        "mlp.hook_post",
        "MLP neurons",
        "one unit of an MLP's hidden activation",
        shape=("d_mlp",),
        axis="neuron",
        part_of="mlp",
        needs_mlp=True,
    ),
}
# Those that are read unless others are named.
SITES = tuple(name for name, site in SITE_TABLE.items() if site.by_default)
STREAM = "resid_post"
STREAMS = ("resid_pre", STREAM)


def hook_name(site: str, layer: int) -> str:
    """TransformerLens's name for the hook point at `site` in `layer`."""
    return f"blocks.{layer}.{SITE_TABLE[site].point}"


def site_shape(site: str, cfg: Any) -> tuple[int, ...]:
    """The shape of one token's activation, in a model of this configuration."""
    return tuple(getattr(cfg, size) for size in SITE_TABLE[site].shape)


def by_cell(site: str, activation: Any) -> Any:
    """An activation with each cell's features last. A neuron is a cell of one feature."""
    row = SITE_TABLE[site]
    return activation[..., None] if row.axis and len(row.shape) == 1 else activation


def site_axis(site: str) -> str:
    """The axis that a site adds to a map, if any. An array's own name for its site adds none."""
    return SITE_TABLE[site].axis if site in SITE_TABLE else ""


def site_title(site: str) -> str:
    """A site in words, with the name that options take."""
    return f"{SITE_TABLE[site].title} ({site})" if site in SITE_TABLE else site


def default_sites(cfg: Any) -> list[str]:
    """Those of `SITES` that a model of this configuration has."""
    return [site for site in SITES if not (SITE_TABLE[site].needs_mlp and cfg.attn_only)]


def check_site(cfg: Any, site: str, layers: Iterable[int] | None) -> None:
    """Refuse a site or layer that the model lacks."""
    if SITE_TABLE[site].needs_mlp and cfg.attn_only:
        raise MechprobeError(
            f"{cfg.model_name} has no MLP, so it has no {site}. Choose attn_out or resid_post."
        )
    check_range("layer", layers or (), cfg.n_layers, cfg.model_name)
