"""The examples in docs/architecture.md work as they are written, with no other change."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest

import mechprobe as mp
from tests import oracle

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def defined():
    """The page's definitions, without the lines that try them on a real model."""
    names = {"__name__": __name__}
    for code in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        for statement in map(ast.unparse, ast.parse(code).body):
            if re.match(r"import |from |@|class |[A-Z_]+ = ", statement):
                exec(statement, names)
    return names


@pytest.mark.slow
def test_a_new_analysis_is_swept_resumed_and_reported(defined, llama, places, tmp_path):
    tasks = [places, dataclasses.replace(places.select(range(12)), name="half")]
    options = {"analysis": defined["Growth"], "layers": "1-2"}
    first = mp.sweep(llama, tasks, tmp_path, shard="1/2", **options)
    both = mp.sweep(llama, tasks, tmp_path, **options)
    assert [run.status for run in (*first.runs, *both.runs)] == ["new", "reused", "new"]
    norms = mp.capture(llama, places, layers="1-2").values.norm(dim=-1).log2()
    result = next(both.results())
    assert result.log_norm.values == pytest.approx(norms.mean(0).numpy(), abs=1e-4)
    assert set(both.table.tasks) == {2}
    assert "Log of the norm" in (tmp_path / "report.html").read_text()


def test_a_new_edit_works_at_any_position(defined, llama, reference, places):
    acts = mp.capture(llama, places, edits=defined["Double"](1, "last"))

    def doubled(x):
        x[-1] *= 2
        return x

    oracle.assert_matches(acts, reference, lambda example: {("mlp_out", 1): doubled})
