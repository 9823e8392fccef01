"""Every stored format has a fixture of every version, and older ones are brought up to date."""

from pathlib import Path

import pytest
import xarray as xr

import mechprobe as mp
from mechprobe.storage import formats

# The toy's summary is printed, and never read back.
FIXTURES = {
    name: name.lower()
    for name, value in vars(formats).items()
    if isinstance(value, formats.Format) and name != "TOY_SUMMARY"
} | {"SWEEP_TABLE": "table"}


@pytest.mark.parametrize("name", FIXTURES)
def test_each_version_has_a_fixture(name):
    for version in range(1, getattr(formats, name).version + 1):
        assert list(Path(__file__).parents[1].rglob(f"{FIXTURES[name]}-v{version}.*"))


def test_version_1_activations_are_the_last_tokens_of_each_prompt(stored, tmp_path):
    mp.load_activations(stored / "activations-v1.safetensors").save(tmp_path / "again")
    acts = mp.load_activations(tmp_path / "again")
    ends = [list(range(len(ids)))[-len(acts.positions) :] for ids in acts.input_ids]
    assert acts.token_index.tolist() == ends
    assert mp.probe(acts).attrs["last_position"] == acts.positions[-1]


def test_version_2_keeps_spans(stored):
    acts = mp.load_activations(stored / "activations-v2.safetensors")
    assert (acts.tokens, acts.token_ranges[0][0]) == (["note", "last"], [2, 5])
    assert mp.probe(acts).token.values.tolist() == acts.tokens
    assert mp.load_adapter(stored / "adapter-v2.safetensors").positions == ("note", "last")


def test_version_3_declares_its_axes(stored):
    result = mp.load_result(stored / "result-v3.nc")
    assert result.attrs["axes"].split() == ["site", "layer", "position", "neuron"]
    assert "neuron" in mp.summary_of(result).line()


@pytest.mark.parametrize(
    ("analysis", "axes", "draw"),
    [
        ("dose_response", "strength", "dose_response"),
        ("transfer_by_layer", "fitted tested", "transfer_matrix"),
        ("transfer_by_task", "fitted tested", "transfer_matrix"),
    ],
)
def test_version_2_curves_and_matrices_are_ordinary_results(stored, tmp_path, analysis, axes, draw):
    file = stored / f"{analysis}-v2.nc"
    result = mp.load_result(file)
    assert (result.attrs["analysis"], result.attrs["axes"]) == (analysis, axes)
    for name, written in xr.load_dataset(file, engine="h5netcdf").items():
        assert result[name].variable.equals(written.variable), name
    mp.save_result(result, tmp_path / "again.nc")
    assert mp.load_result(tmp_path / "again.nc").identical(result)
    assert mp.summary_of(result).line()
    assert getattr(mp.plot, draw)(result).axes
