"""How fast are the estimators on real cells? Contenders take turns on one thread, by CPU time.

python benchmarks/estimators.py TASK_FILE_OR_ACTIVATIONS [--model M] [--rounds 3]
"""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import tyro
from jaxtyping import Float, Int
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import mechprobe as mp
from mechprobe.probes import paper
from mechprobe.probes.splits import assign_folds, shuffle_labels
from mechprobe.stats.groups import Codes, encode, encode_groups

# Cells per round. The first few are the same for every contender.
PAPER_CELLS = 140
CALIBRATED_CELLS = 24
SLOW_CELLS = 4


def plain_loop(
    x: Float[Tensor, "example d"],
    labels: Int[Tensor, " example"],
    schedule: paper.Schedule,
    twice: bool,
) -> tuple[Float[Tensor, " test"], float]:
    """Ju et al.'s probe on one cell: each test example's log2(p + 0.01), and the accuracy.

    It takes only the split, the order and the initial weights from `schedule`.
    """
    probe = torch.nn.Linear(x.shape[1], len(schedule.weights))
    probe.load_state_dict({"weight": schedule.weights[:, :-1], "bias": schedule.weights[:, -1]})
    optimiser = torch.optim.Adam(probe.parameters(), lr=1e-4)
    for epoch in range(15):
        for batch in schedule.epochs[epoch].split(4):
            output = probe(x[batch]).softmax(1) if twice else probe(x[batch])
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(output, labels[batch]).backward()
            optimiser.step()
    p, truth = probe(x[schedule.test]).detach().softmax(1), labels[schedule.test]
    return (p[range(len(p)), truth] + 0.01).log2(), (p.argmax(1) == truth).double().mean().item()


def nested_logistic(x: Float[np.ndarray, "example d"], labels: Codes, groups: Codes) -> float:
    """One cell's bits by scikit-learn, on `calibrated`'s folds, with 5 inner folds of its own."""
    folds, bits = assign_folds(labels, groups, 0), np.empty(len(labels))
    for fold in np.unique(folds):
        train, test = folds != fold, folds == fold
        inner = PredefinedSplit(assign_folds(labels[train], encode("groups", groups[train])[0], 0))
        search = LogisticRegressionCV(cv=inner, scoring="neg_log_loss", max_iter=200)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", FutureWarning)
            probe = make_pipeline(StandardScaler(), search).fit(x[train], labels[train])
        shares = np.bincount(labels[train]) / train.sum()
        bits[test] = np.log2(
            (probe.predict_proba(x[test]) / shares)[range(test.sum()), labels[test]]
        )
    return bits.mean()


def main(source: Path, /, model: str | None = None, rounds: int = 3) -> None:
    """Time the estimators on cells drawn at random from a map.

    Args:
        source: Saved activations (.safetensors), or a task file whose first task is captured.
        model: The model to capture from, if not the default.
        rounds: How many turns each contender takes, on new cells each time.
    """
    if source.suffix == ".safetensors":
        acts = mp.load_activations(source)
    else:
        loaded = mp.load_model(model) if model else mp.load_model()
        acts = mp.capture(loaded, mp.read_tasks(source)[0], progress=True)
    torch.set_num_threads(1)
    cells = acts.values.flatten(1, -2)
    examples, count, d = cells.shape
    labels, groups = encode("y", acts.labels)[0], encode_groups(acts.groups, examples)
    schedule = paper.make_schedule(labels, groups, d, 0, False, torch.device("cpu"))
    seconds, bits = defaultdict(list), defaultdict(list)

    @contextmanager
    def timed(name: str, x: Float[Tensor, "example cell d"]) -> Iterator[None]:
        started = time.process_time()
        yield
        seconds[name].append((time.process_time() - started) / x.shape[1])

    def run(x: Float[Tensor, "example cell d"], slow: int) -> None:
        some, few = x[:, :CALIBRATED_CELLS], x[:, :slow]
        with timed("loop", few):
            for cell in few.unbind(1):
                plain_loop(cell.contiguous(), torch.from_numpy(labels), schedule, twice=False)
        with timed("paper", x):
            mp.v_information(x, labels, "paper", groups)
        with timed("calibrated", some):
            estimate = mp.v_information(some, labels, "calibrated", groups)
        with timed("sklearn", few):
            theirs = [nested_logistic(c.double().numpy(), labels, groups) for c in few.unbind(1)]
        bits["sklearn"] += theirs
        bits["calibrated"] += estimate.bits[:slow].tolist()
        shuffled = shuffle_labels(labels, groups, seed=len(seconds["loop"]))
        bits["shuffled"] += mp.v_information(some, shuffled, groups=groups).bits.tolist()

    run(cells[:, -2:].float().cpu(), slow=1)
    seconds.clear()
    bits.clear()
    random = np.random.default_rng(0)
    for _ in range(rounds):
        run(cells[:, random.choice(count, PAPER_CELLS)].float().cpu(), SLOW_CELLS)

    print(f"{examples} examples by {d} dimensions, CPU time per cell on one thread\n")
    print("| Protocol | Time | Against | Its time | Faster by |\n| --- | --- | --- | --- | --- |")
    for ours, rival, name in [
        ("paper", "loop", "A plain PyTorch loop"),
        ("calibrated", "loop", "That loop"),
        ("calibrated", "sklearn", "Nested `LogisticRegressionCV`"),
    ]:
        fast, slow = np.mean(seconds[ours]), np.mean(seconds[rival])
        print(f"| `{ours}` | {fast:.4f} s | {name} | {slow:.2f} s | {slow / fast:.1f}× |")
    gaps = np.subtract(bits["calibrated"], bits["sklearn"])
    print(
        f"\nOn {len(gaps)} cells, calibrated read {np.mean(bits['calibrated']):.3f} bits and "
        f"scikit-learn {np.mean(bits['sklearn']):.3f} ({gaps.min():+.3f} to {gaps.max():+.3f}).\n"
        f"With shuffled labels, on {len(bits['shuffled'])} cells: {np.mean(bits['shuffled']):.3f} "
        f"({min(bits['shuffled']):.3f} to {max(bits['shuffled']):.3f})."
    )


if __name__ == "__main__":
    tyro.cli(main)
