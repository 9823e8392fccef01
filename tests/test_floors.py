"""One path through every dependency. `make test-floors` runs it on the oldest that are allowed."""

import pandas as pd
import pytest

import mechprobe as mp
from mechprobe.cli import main


@pytest.mark.slow
def test_files_become_a_result_and_a_report(llama_folder, llama, doors, tmp_path):
    table = pd.DataFrame({"prompt": doors.prompts, "answer": doors.labels, "group": doors.groups})
    table = table.assign(prompt="Café: " + table.prompt, label=table.answer)
    table.to_csv(tmp_path / "doors.csv", index=False, encoding="cp1252")
    table.to_excel(tmp_path / "doors.xlsx", index=False)
    table.to_parquet(tmp_path / "doors.parquet", index=False)
    for file in tmp_path.glob("doors.*"):
        assert list(mp.read_tasks(file)[0].prompts) == list(table.prompt)

    options = ["--model", str(llama_folder), "--out", str(out := tmp_path / "runs"), "--patch"]
    assert main(["probe", str(tmp_path / "doors.xlsx"), "--positions", "last", *options]) == 0
    result = mp.load_result(next(out.glob("*/result.nc")))
    expected = mp.probe(llama, *mp.read_tasks(tmp_path / "doors.csv"), positions="last")
    assert result.bits.values == pytest.approx(expected.bits.values, abs=1e-3)
    assert "Café" in (out / "report.html").read_text(encoding="utf-8")
    erased = mp.capture(llama, doors, edits=mp.Erase(layers=1, positions="last"))
    assert erased.values.isfinite().all()
