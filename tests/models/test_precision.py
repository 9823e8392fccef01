"""What half precision costs, against a second model in float32."""

import pytest
import torch

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.models.checks.trial import in_float32
from tests.checkpoints import save_checkpoint
from tests.models import supported
from tests.models.supported import IDS

PYTHIA = "EleutherAI/pythia-70m"


@pytest.mark.parametrize("design", ["llama", "gpt2", "gpt_neox", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_computing_in_float32_equals_a_float32_copy_and_leaves_no_trace(tmp_path, design, dtype):
    folder = save_checkpoint(tmp_path, design, dtype=dtype)
    half, full = mp.load_model(folder, dtype=dtype), mp.load_model(folder)
    rounded, fingerprint = half.run(IDS), half.fingerprint()
    with in_float32(half) as wide:
        found = wide.logits(wide.run(IDS))
    assert supported.exactly(found, full.logits(full.run(IDS)))
    assert half.fingerprint() == fingerprint and torch.equal(half.run(IDS), rounded)


@pytest.mark.slow
def test_a_router_that_rounding_flips_does_not_fail_the_trial(tmp_path):
    """With many experts, some token's best two are always close."""
    settings = {"num_local_experts": 64, "num_experts_per_tok": 1, "num_hidden_layers": 6}
    folder = save_checkpoint(tmp_path, "mixtral", dtype=torch.bfloat16, **settings)
    half, full = mp.load_model(folder, dtype="bfloat16"), mp.load_model(folder)
    with torch.no_grad():
        assert (half.run(IDS) - full.run(IDS)).abs().max() > 0.1 * full.run(IDS).abs().max()


@pytest.mark.slow
def test_a_large_cost_is_in_the_result_and_a_small_one_is_not(task, llama_folder):
    examples = task.select([0, 4])
    half, full = (mp.capture(mp.load_model(PYTHIA, dtype=d), examples) for d in ("bf16", "fp32"))
    shares = (half.values - full.values).norm(dim=-1) / full.values.norm(dim=-1)
    assert shares[:, :, 4].median() > 0.2 and shares[:, :, :2].median() < 0.05
    (warning,) = [text for text in half.attributes["warnings"] if "float32" in text]
    # Layer 5 lies near the limit, on a side that depends on the processor's rounding.
    assert (
        "layers 3-4" in warning or "layers 3-5" in warning
    ) and "Set dtype to float32" in warning
    assert not [text for text in full.attributes["warnings"] if "float32" in text]
    assert not mp.load_model(llama_folder, dtype="bfloat16").warnings


@pytest.mark.slow
def test_an_overflow_recommends_float32_alone(task):
    model = mp.load_model(PYTHIA, dtype="float16")
    with pytest.raises(mp.MechprobeError, match=r"overflowed\. Set dtype to float32\."):
        mp.capture(model, task.select([0]))
    assert "overflows" in model.warnings[0]


def test_doctor_compares_with_float32(llama_folder, capsys):
    assert main(["doctor", "--model", str(llama_folder), "--dtype", "bfloat16"]) == 0
    assert capsys.readouterr().out.count(" ok") == 7


@pytest.mark.slow
def test_doctor_tells_rounding_from_a_wrong_design(capsys):
    assert main(["doctor", "--model", PYTHIA, "--dtype", "bfloat16"]) == 1
    design, rounding = capsys.readouterr().out.split("Difference from float32")
    assert design.count(" ok") == 4 and rounding.count("DIFFERS") == 3
