"""The fact-recall write-up's experiment 2: skip components, and repair with an adapter.

python experiments/toy2_skip_and_repair.py
"""

from pathlib import Path

import pandas as pd
import tyro
from matplotlib.figure import Figure

import mechprobe as mp

WIDTHS = (0, 16, 32)
WRITE_UP = {
    "full": (0.720, 0.889, 0.996),
    "no_ff": (0.720, 0.095, 0.115),
    "neither": (0.121, 0.095, 0.101),
    "adapter": (None, 0.204, 0.185),
}
# Differences within a seed, on which the claims turn.
CONTRASTS = [
    ("no_ff", "no_attention"),
    ("adapter", "adapter_random_attention"),
    ("adapter", "adapter_new_facts"),
    ("adapter", "chance_from_j"),
]


def draw(table: pd.DataFrame, title: str) -> Figure:
    figure = Figure(figsize=(11, 5.8), dpi=150, layout="constrained")
    panels = figure.subplots(1, len(WIDTHS), sharey=True)
    for axes, (d_mlp, rows) in zip(panels, table.groupby("d_mlp"), strict=True):
        for shift, (training, row) in enumerate(rows.groupby("training", sort=False)):
            row = row.set_index("condition").loc[list(mp.toy.LABELS)].reset_index()
            y, margin = row.index + 0.3 * shift - 0.15, row.high - row["mean"]
            axes.errorbar(row["mean"], y, xerr=margin, fmt="o", ms=4, capsize=2, label=training)
            axes.plot(row.write_up, y, "kx", label=None if shift else "The write-up (one seed)")
        axes.set(title=f"d_mlp {d_mlp}", xlabel="Share of facts recalled", xlim=(0, 1.05))
        axes.grid(alpha=0.3)
    panels[0].set_yticks(range(len(mp.toy.LABELS)), mp.toy.LABELS.values())
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle(title)
    return figure


def main(
    out: Path = Path("figures"),
    n: int = 15,
    seeds: int = 8,
    steps: int = 1000,
    converged_steps: int = 3000,
    adapter_steps: int = 1500,
) -> None:
    """Print the table, and write it beside its figure.

    Args:
        out: The folder for the .csv and .png.
        n: Each model learns n * n facts.
        seeds: Models per cell.
        steps: Training steps. The default was fitted to the write-up's numbers.
        converged_steps: Steps of the longer training, at a higher rate that decays.
        adapter_steps: Training steps of each adapter.
    """
    longer = {"steps": converged_steps, "learning_rate": 0.01, "schedule": "cosine"}
    cells = {}
    for training, recipe in {"Stopped early": {"steps": steps}, "Converged": longer}.items():
        for d_mlp in WIDTHS:
            toys = mp.train_toy(n, d_mlp=d_mlp, seeds=range(seeds), progress=True, **recipe)
            shares = mp.toy.ablate(toys, controls=True, adapter_steps=adapter_steps, progress=True)
            for first, second in CONTRASTS:
                shares[f"{first} minus {second}"] = shares[first] - shares[second]
            cells[training, d_mlp] = mp.toy.summarize(shares)

    table = pd.concat(cells, names=["training", "d_mlp", "condition"])
    table["write_up"] = {
        ("Stopped early", d_mlp, condition): share
        for condition, row in WRITE_UP.items()
        for d_mlp, share in zip(WIDTHS, row, strict=True)
    }
    table = table.astype(float).reset_index()
    print(table.dropna(subset="mean").to_string(index=False, float_format="%.3f", na_rep=""))
    out.mkdir(parents=True, exist_ok=True)
    table.to_csv(out / "toy2_skip_and_repair.csv", index=False, float_format="%.4f")
    title = f"Recall of {n * n} random facts, 4 heads: mean of {seeds} seeds, with 95% intervals"
    draw(table, title).savefig(out / "toy2_skip_and_repair.png")


if __name__ == "__main__":
    tyro.cli(main)
