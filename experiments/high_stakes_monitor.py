"""Does a probe for high stakes, fitted on single prompts, hold on conversations?"""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.stats import bootstrap, mannwhitneyu
from scripts import run, save, short
from summary import curves, new_figure

import mechprobe as mp

POSITIVE = "high-stakes"
RATES = ("auroc", "auroc_low", "auroc_high", "fixed_recall", "fixed_fpr")


def main(
    prompts: Path,
    chats: Path,
    /,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    layers: str | None = None,
    out: Path = Path("figures"),
) -> None:
    """Fit on the prompts. Test on those out of fold, and on the chats."""
    loaded, single = mp.load_model(model), {"prompt": "inputs", "group": "pair_id", "chat": True}
    tasks = {
        "prompts": mp.read_tasks(prompts, label="labels", **single)[0],
        "chats": mp.read_tasks(chats, label="labels", messages="inputs")[0],
    }
    acts = {
        name: mp.capture(loaded, task, "resid_post", layers, "user,last", progress=True)
        for name, task in tasks.items()
    }
    bags = bags_of_tokens(acts)
    bag_scores, tables = {}, []
    for features, own in [*bags.items(), ("activations", acts)]:
        probes = mp.fit_probes(own["prompts"])
        scores = probes.stacked.log_odds(own["chats"].values)[..., probes.labels.index(POSITIVE)]
        for tested in own:
            result = mp.transfer(probes, own[tested], positive=POSITIVE)
            table = result[list(RATES)].to_dataframe().reset_index()
            tables.append(table.assign(features=features, tested=tested, n=len(tasks[tested])))
        if features in bags:
            bag_scores[features] = scores.flatten().numpy()
    truth = np.array(tasks["chats"].labels) == POSITIVE
    best = max(bag_scores.values(), key=lambda scores: auroc(scores[truth], scores[~truth]))
    gains = [gain(cell, best, truth) for cell in scores.flatten(1).T.numpy()]
    tables[-1][["gain", "gain_low", "gain_high"]] = gains
    table = pd.concat(tables).drop(columns=["site", "position", "role"])
    save(out, __file__, table, draw(table, model))


def bags_of_tokens(acts: dict) -> dict:
    """The tokens of the user's turn that two fitted prompts hold: as counts, and at unit length."""
    turns = {
        name: [ids[slice(*at[0])] for ids, at in zip(own.input_ids, own.token_ranges, strict=True)]
        for name, own in acts.items()
    }
    held = np.bincount(np.concatenate([np.unique(turn) for turn in turns["prompts"]]))
    vocabulary, bags = np.flatnonzero(held > 1), {"token counts": {}, "token shares": {}}
    for name, own in acts.items():
        counts = np.stack([np.bincount(t, minlength=len(held))[vocabulary] for t in turns[name]])
        shares = counts / np.linalg.norm(counts, axis=1, keepdims=True).clip(1)
        for kind, x in zip(bags, (counts, shares), strict=True):
            bags[kind][name] = mp.as_activations(x.astype("f"), own.labels, own.groups, name=name)
    return bags


def auroc(positives: np.ndarray, negatives: np.ndarray, axis: int = -1) -> np.ndarray:
    wins = mannwhitneyu(positives, negatives, axis=axis, method="asymptotic").statistic
    return wins / positives.shape[axis] / negatives.shape[axis]


def gain(scores: np.ndarray, bag: np.ndarray, truth: np.ndarray) -> tuple[float, float, float]:
    """The AUROC less the bag's, with a 95% interval from resampling the chats of each label."""

    def difference(high: np.ndarray, low: np.ndarray, axis: int = -1) -> np.ndarray:
        high, low = high.astype(int), low.astype(int)
        return auroc(scores[high], scores[low], axis) - auroc(bag[high], bag[low], axis)

    sides = np.flatnonzero(truth), np.flatnonzero(~truth)
    found = bootstrap(sides, difference, n_resamples=2000, method="percentile", rng=0)
    return float(difference(*sides)), *found.confidence_interval


def draw(table: pd.DataFrame, model: str) -> Figure:
    caption = f"{short(model)}, resid_post; 95% intervals over groups. Prompts are out of fold."
    figure = new_figure(9, 4, "A probe for high stakes, fitted on single prompts", caption)
    table = table.rename(columns={"auroc": "mean", "auroc_low": "low", "auroc_high": "high"})
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (tested, own) in zip(panels, table.groupby("tested", sort=False), strict=True):
        probes = own.features == "activations"
        bag = own[~probes]["mean"].max()
        panel.axhline(bag, color="black", ls="--", lw=1, label="bag of tokens")
        panel.axhline(0.5, color="#999999", ls=":", lw=1, label="chance")
        curves(panel, own[probes], "token", f"Tested on {own.n.max():,} {tested}", "AUROC")
        panel.set_ylim(min(0.4, table.low.min()), 1)
    return figure


if __name__ == "__main__":
    run(main)
