"""Hanna et al. (2024): GPT-2's circuit for indirect objects, against their published curve."""

from pathlib import Path

import pandas as pd
from scripts import run, save, swept
from summary import curves, new_figure, tiled

import mechprobe as mp

MEASURES = ["faithfulness", "low", "high", "error", "kl", "random_faithfulness"]


def main(
    ioi: Path,
    published: Path,
    /,
    model: str = "gpt2",
    pairs: int = 160,
    sizes: tuple[int, ...] = (50, 100, 200, 500),
    test_edges: bool = True,
    out: Path = Path("figures"),
    runs: Path = Path("runs/figures"),
) -> None:
    """Find circuits on the first rows of their ioi.csv. `published` is their table of results."""
    answers = {"answer_ids": "correct_idx", "rival_ids": "incorrect_idx"}
    (task,) = mp.read_tasks(ioi, prompt="clean", corrupted="corrupted", bos=True, **answers)
    tasks, runs = [task.select(range(pairs))], runs / "circuit"
    (learned,) = swept(model, tasks, runs, analysis="circuit", sizes=sizes, test_edges=test_edges)
    more = [*sizes, 2 * max(sizes), 4 * max(sizes)]
    options = {"method": "eap-ig", "test_edges": False}
    (ranked,) = swept(model, tasks, runs, analysis="circuit", sizes=more, **options)
    ours = [
        result[MEASURES].to_dataframe().reset_index().assign(method=name)
        for name, result in (("learned mask", learned), ("EAP-IG", ranked))
    ]
    theirs = pd.read_csv(published)
    share = (theirs["loss_EAP-IG"] - theirs.corrupted_baseline) / (
        theirs.baseline - theirs.corrupted_baseline
    )
    theirs = pd.DataFrame(
        {"method": "EAP-IG, as published", "size": theirs.edges, "faithfulness": share}
    )
    table = pd.concat([*ours, theirs]).rename(columns={"size": "Edges", "faithfulness": "mean"})

    figure = new_figure(
        5.5, 4, "Faithfulness by size", "Bands are 95% intervals on held-out pairs."
    )
    curves(panel := figure.subplots(), table, "method", "", "Faithfulness", x="Edges")
    panel.set_xscale("log")
    panel.axhline(1, color="#999999", lw=0.7, zorder=0)
    caption = f"Found on {learned.found_on} pairs, and scored on {learned.sizes['pair']} others."
    both = tiled([[figure, mp.plot.circuit(learned)]], "The indirect-object circuit", caption)
    save(out, __file__, table, both)


if __name__ == "__main__":
    run(main)
