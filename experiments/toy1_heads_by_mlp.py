"""The fact-recall write-up's experiment 1: how many facts fit, by heads and feed-forward width?

python experiments/toy1_heads_by_mlp.py
"""

from pathlib import Path
from typing import Any

import pandas as pd
import tyro
from matplotlib.figure import Figure

import mechprobe as mp

WIDTHS = (0, 16, 32)
WRITE_UP = {2: (0.46, 0.69, 0.90), 4: (0.53, 0.77, 0.87), 8: (0.58, 0.81, 0.86)}


def recall(n: int, seeds: int, **recipe: Any) -> list[float]:
    toys = mp.train_toy(n, seeds=range(seeds), progress=True, **recipe)
    return [float(mp.accuracy(toy.model, toy.task)) for toy in toys]


def draw(table: pd.DataFrame, title: str) -> Figure:
    figure = Figure(figsize=(9, 4), dpi=150, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (training, rows) in zip(panels, table.groupby("training", sort=False), strict=True):
        for shift, heads in enumerate(WRITE_UP):
            row, colour = rows[rows.heads == str(heads)], f"C{shift}"
            x = row.d_mlp + 1.5 * (shift - 1)
            margin, label = row.high - row["mean"], f"{heads} heads"
            axes.errorbar(x, row["mean"], margin, fmt="o", color=colour, capsize=3, label=label)
            axes.plot(x, row.write_up, "x", color=colour)
        axes.set(title=training, xlabel="Feed-forward width (d_mlp)", xticks=WIDTHS, ylim=(0, 1.05))
        axes.grid(axis="y", alpha=0.3)
    panels[0].plot([], [], "kx", label="The write-up (one seed)")
    panels[0].set_ylabel("Share of facts recalled")
    panels[0].legend(loc="lower right")
    figure.suptitle(title)
    return figure


def main(
    out: Path = Path("figures"),
    n: int = 20,
    seeds: int = 8,
    steps: int = 2250,
    converged_steps: int = 3000,
) -> None:
    """Print the table, and write it beside its figure.

    Args:
        out: The folder for the .csv and .png.
        n: Each model learns n * n facts.
        seeds: Models per cell.
        steps: Training steps. The default was fitted to the write-up's numbers.
        converged_steps: Steps of the longer training, at a higher rate that decays.
    """
    longer = {"steps": converged_steps, "learning_rate": 0.01, "schedule": "cosine"}
    cells = {}
    for training, recipe in {"Stopped early": {"steps": steps}, "Converged": longer}.items():
        for d_mlp in WIDTHS:
            by_heads = {h: recall(n, seeds, heads=h, d_mlp=d_mlp, **recipe) for h in WRITE_UP}
            cells |= {(training, str(heads), d_mlp): shares for heads, shares in by_heads.items()}
            # A seed has the same facts at every size, so the difference is paired.
            cells[training, "8 minus 2", d_mlp] = pd.Series(by_heads[8]) - by_heads[2]
    cells["Converged", "8 of width 8", 0] = recall(n, seeds, heads=8, d_head=8, d_mlp=0, **longer)

    table = mp.toy.summarize(pd.DataFrame(cells))
    table["write_up"] = {
        ("Stopped early", str(heads), d_mlp): share
        for heads, shares in WRITE_UP.items()
        for d_mlp, share in zip(WIDTHS, shares, strict=True)
    }
    table = table.rename_axis(["training", "heads", "d_mlp"]).reset_index()
    print(table.to_string(index=False, float_format="%.3f", na_rep=""))
    out.mkdir(parents=True, exist_ok=True)
    table.to_csv(out / "toy1_heads_by_mlp.csv", index=False, float_format="%.4f")
    title = f"Recall of {n * n} random facts: mean of {seeds} seeds, with 95% intervals"
    draw(table, title).savefig(out / "toy1_heads_by_mlp.png")


if __name__ == "__main__":
    tyro.cli(main)
