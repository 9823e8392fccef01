"""`mechprobe toy`."""

import math
from dataclasses import asdict, dataclass
from json import dumps
from typing import TYPE_CHECKING, Any, Literal

import mechprobe as mp
from mechprobe.errors import MechprobeError
from mechprobe.storage.formats import TOY_SUMMARY

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class Toy:
    """Train small transformers on random facts, then skip attention or the feed-forward layer."""

    n: int = 15  # Each model learns n * n facts, with n possible answers.
    heads: int = 4  # Attention heads per layer.
    d_mlp: int = 32  # Hidden units of the feed-forward layer, or 0 for none.
    steps: int = 1000  # Training steps. The default stops before convergence.
    seeds: int = 8  # How many models to train.
    seed: int = 0  # The first model's seed. The others count up from it.
    layers: int = 1  # How many transformer blocks.
    d_model: int = 8  # The width of the residual stream.
    d_head: int | None = None  # The width of a head. The default is d-model / heads.
    learning_rate: float = 1e-3  # Adam's.
    # Keep the learning rate, or decay it to 0.
    schedule: Literal["constant", "cosine"] = "constant"
    controls: bool = False  # Add mean ablations and four controls for the adapter.
    json: bool = False  # Print the results as JSON.

    def run(self) -> int:
        how = dict(vars(self))
        seeds, seed, controls, json = map(how.pop, ("seeds", "seed", "controls", "json"))
        if seeds < 1:
            raise MechprobeError(f"--seeds can't be {seeds}. It counts the models: give 1 or more.")
        toys = mp.train_toy(**how, seeds=range(seed, seed + seeds), progress=True)
        table = mp.toy.ablate(toys, controls=controls, progress=True)
        if json:
            about = {"format_version": TOY_SUMMARY.version, "recipe": asdict(toys[0].recipe)}
            print(dumps(about | _data(table), indent=2))
        else:
            over = f"seed {seed}" if seeds == 1 else f"mean of {seeds} seeds, with a 95% interval"
            print(f"Share of {self.n**2} facts recalled ({over})", *_lines(table), sep="\n")
        return 0


def _data(table: "DataFrame") -> dict[str, Any]:
    from mechprobe.toy.study import CONDITIONS, summarize

    rows = summarize(table).to_dict("index")
    means = {name: None if math.isnan(row["mean"]) else row["mean"] for name, row in rows.items()}
    return {
        "seeds": table.index.tolist(),
        "accuracy": {name: means[name] for name in CONDITIONS},
        "controls": {name: mean for name, mean in means.items() if name not in CONDITIONS},
        "interval": {
            name: None if math.isnan(row["low"]) else [row["low"], row["high"]]
            for name, row in rows.items()
        },
        "per_seed": {name: None if means[name] is None else table[name].tolist() for name in rows},
    }


def _lines(table: "DataFrame") -> list[str]:
    from mechprobe.toy.study import LABELS, summarize

    width = max(map(len, LABELS.values()))
    lines = []
    for name, mean, _, high in summarize(table).itertuples():
        margin = "" if math.isnan(high) else f" +/- {high - mean:.3f}"
        value = "n/a (no FF)" if math.isnan(mean) else f"{mean:.3f}{margin}"
        lines.append(f"  {LABELS[name]:{width}}  {value}")
    return lines
