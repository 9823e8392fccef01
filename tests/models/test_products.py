"""Matrix products through oneDNN, against Hugging Face's own."""

import pytest
import torch

import mechprobe as mp
from mechprobe.models import products
from tests import oracle
from tests.checkpoints import save_checkpoint

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

IDS = torch.randint(3, 40, (4, 48), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def conversions(monkeypatch):
    calls, convert = [], torch.Tensor.to_mkldnn
    monkeypatch.setattr(products, "_FASTER", True)
    monkeypatch.setattr(products, "_LEAST_WIDTH", 0)
    monkeypatch.setattr(torch.Tensor, "to_mkldnn", lambda x: calls.append(x) or convert(x))
    return calls


# GPT-2's weights are transposed slices, and Pythia's are interleaved.
@pytest.mark.parametrize("design", ["llama", "gpt2", "gpt_neox"])
def test_a_large_batch_gives_hugging_faces_logits(tmp_path, conversions, design):
    folder = save_checkpoint(tmp_path, design)
    model = mp.load_model(str(folder), device="cpu")
    with torch.no_grad():
        expected = oracle.load(folder)(IDS).logits
        found = model.logits(model.run(IDS))
    assert conversions
    assert (found - expected).abs().max() <= 3e-5 * expected.abs().max()


def test_gradients_and_other_dtypes_keep_torchs_own_products(llama_folder, conversions):
    with torch.enable_grad():
        mp.load_model(str(llama_folder), device="cpu").run(IDS)
    with torch.no_grad():
        mp.load_model(str(llama_folder), device="cpu", dtype="float64").run(IDS)
    assert not conversions


@pytest.mark.parametrize(
    ("processor", "gains"),
    [
        ({"cpu_name": "AMD EPYC 9654", "avx512_f": True}, True),
        ({"cpu_name": "AMD EPYC 7763", "avx512_f": False}, False),
        ({"cpu_name": "Intel Xeon 2.60GHz", "avx512_f": True}, False),
        ({"cpu_name": "Apple M2"}, False),
        ({}, False),
    ],
)
def test_only_amds_processors_with_avx512_leave_mkl(processor, gains):
    assert products.gains_on(processor) is gains
