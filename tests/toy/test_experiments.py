import runpy
from pathlib import Path

import pandas as pd
import pytest

import mechprobe as mp

ROOT = Path(__file__).parents[2]
FIRST, SECOND = "toy1_heads_by_mlp", "toy2_skip_and_repair"


def run(name, folder, **options):
    main = runpy.run_path(str(ROOT / "experiments" / f"{name}.py"))["main"]
    main(out=folder, n=4, seeds=2, steps=5, converged_steps=5, **options)
    assert (folder / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    return pd.read_csv(folder / f"{name}.csv").set_index("training").loc["Stopped early"]


def mean_accuracy(edits=(), **size):
    toys = mp.train_toy(4, seeds=[0, 1], steps=5, **size)
    return sum(float(mp.accuracy(toy.model, toy.task, edits)) for toy in toys) / 2


@pytest.mark.slow
def test_experiment_1(tmp_path):
    table = run(FIRST, tmp_path).set_index(["heads", "d_mlp"])
    eight, two = (mean_accuracy(heads=heads, d_mlp=16) for heads in (8, 2))
    assert table.loc[("8", 16), "mean"] == pytest.approx(eight, abs=1e-4)
    assert table.loc[("8 minus 2", 16), "mean"] == pytest.approx(eight - two, abs=1e-4)
    assert table.loc[("8", 16), "write_up"] == 0.81


@pytest.mark.slow
def test_experiment_2(tmp_path):
    table = run(SECOND, tmp_path, adapter_steps=3).set_index(["condition", "d_mlp"])
    expected = mean_accuracy([mp.Skip("mlp_out")], d_mlp=32)
    assert table.loc[("no_ff", 32), "mean"] == pytest.approx(expected, abs=1e-4)
    assert table.loc[("no_ff", 32), "write_up"] == 0.115
    assert table.loc[("adapter", 0)].isna().all()
