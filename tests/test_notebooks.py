"""The notebooks, run at a small size in one real kernel."""

import ast
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import mechprobe as mp

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def code_cells(path):
    cells = nbformat.read(path, as_version=4).cells
    return [cell for cell in cells if cell.cell_type == "code"]


@pytest.fixture(scope="module")
def run(llama_folder, tmp_path_factory):
    """Each notebook's executed cells, and the folder in which they ran."""
    small = f"MODEL = {str(llama_folder)!r}; STEPS = ADAPTER_STEPS = 20; SEEDS = 2"
    folder, executed, cells = tmp_path_factory.mktemp("notebooks"), {}, []
    for path in NOTEBOOKS:
        parameters, *executed[path] = code_cells(path)
        assert parameters.metadata.tags == ["parameters"]
        # Forgetting every name shows that a notebook needs nothing from the one before.
        parameters.source = f"%reset -f\n{parameters.source}\n{small}"
        cells += [parameters, *executed[path]]
    for number, cell in enumerate(cells):
        cell.id = str(number)
    book = nbformat.v4.new_notebook()
    book.cells = cells
    NotebookClient(book, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return executed, folder


@each_notebook
def test_a_notebook_is_stored_without_outputs_and_uses_public_names(path):
    cells = code_cells(path)
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    for node in ast.walk(ast.parse("\n".join(cell.source for cell in cells))):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("mechprobe")
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "mp":
            assert node.attr in mp.__all__


@each_notebook
@pytest.mark.slow
def test_a_notebook_runs_and_shows_each_figure_inline_once(run, path):
    plots = [cell for cell in run[0][path] if "mp.plot." in cell.source]
    assert len(plots) >= 2
    for cell in plots:
        shown = [output.get("data", {}) for output in cell.outputs]
        if "mp.plot.attention" in cell.source or "mp.plot.transcripts" in cell.source:
            assert sum("<iframe" in data.get("text/html", "") for data in shown) == 1
        else:
            assert sum("image/png" in data for data in shown) == 1


@pytest.mark.slow
def test_the_notebooks_write_their_reports(run):
    reports = run[1].glob("runs/*/report.html")
    assert sorted(report.parent.name for report in reports) == ["ablation", "monitor", "own-facts"]
