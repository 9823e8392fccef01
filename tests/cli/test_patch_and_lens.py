import re
import shlex

import numpy as np
import pandas as pd
import pytest

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.models.model import Model
from tests.sweeps.helpers import stored


@pytest.fixture
def table(doors, tmp_path):
    answers = [aliases[0] for aliases in doors.answers]
    columns = {"prompt": doors.prompts, "answer": answers, "rival": answers[1:] + answers[:1]}
    pd.DataFrame(columns).to_csv(tmp_path / "doors.csv", index=False)
    return tmp_path / "doors.csv"


@pytest.fixture
def command(llama_folder, table, tmp_path, capsys):
    def run(name, *options):
        words = (name, table, *options, "--model", llama_folder, "--out", tmp_path / "out")
        capsys.readouterr()
        return main(list(map(str, words))), *capsys.readouterr()

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "flags", "options"),
    [
        (
            "patch",
            "--pairs 0:1,4:3 --positions all",
            {"pairs": [(0, 1), (4, 3)], "positions": "all"},
        ),
        (
            "patch",
            "--sites head_out --method screened --max-pairs 12",
            {"sites": "head_out", "method": "screened", "max_pairs": 12},
        ),
        ("patch", "--sites neuron --layers 2", {"sites": "neuron", "layers": 2}),
        ("lens", "--sites neuron", {"sites": "neuron"}),
        ("lens", "--skip mlp_out:1", {"edits": mp.Skip("mlp_out", 1)}),
    ],
)
def test_a_command_gives_its_functions_result_and_resumes(
    command, llama, table, tmp_path, capsys, beside_the_model, name, flags, options
):
    assert command(name, *flags.split())[0] == 0
    (result,) = stored(tmp_path / "out").values()
    expected = getattr(mp, name)(llama, *mp.read_tasks(table), **options)
    np.testing.assert_array_equal(result.pointwise, expected.pointwise)
    assert (tmp_path / "out" / "report.html").is_file()
    assert main(shlex.split(result.attrs["command"])[1:]) == 0
    assert "0 new, 1 already done" in capsys.readouterr().out


@pytest.mark.slow
def test_a_dry_run_gives_about_the_tokens_that_patching_then_runs(command, monkeypatch):
    out = command("patch", "--positions", "all", "--dry-run")[1]
    planned, counted = int(re.search(r"([\d,]+) to run", out)[1].replace(",", "")), []
    run = Model.run

    def counting(self, inputs, hooks=(), *, start=None, stop=None, **named):
        layers = (3 if stop is None else stop) - (start or 0)
        counted.append(inputs.shape[0] * inputs.shape[1] * layers / 3)
        return run(self, inputs, hooks, start=start, stop=stop, **named)

    monkeypatch.setattr(Model, "run", counting)
    assert command("patch", "--positions", "all")[0] == 0
    assert planned == pytest.approx(sum(counted), rel=0.3)


def test_bad_pairs_are_refused_before_any_weights_are_loaded(command):
    status, out, _ = command("patch", "--pairs", "0:3", "--dry-run")
    assert status == 2 and "doors.csv, rows 2, 5: the two answers" in out
    status, _, err = command("patch", "--pairs", "0-3")
    assert status == 2 and "DONOR:RECIPIENT" in err
