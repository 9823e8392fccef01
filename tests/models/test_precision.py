"""What half precision costs, against a second model in float32."""

import pytest
import torch

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.models import devices, head
from mechprobe.models.checks import precision
from mechprobe.models.checks.trial import in_float32
from tests import oracle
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


@pytest.mark.parametrize("design", ["llama", "gpt2", "gemma2"])
def test_the_head_computes_in_float32_and_keeps_no_copy(tmp_path, design, monkeypatch):
    monkeypatch.setattr(head, "_WEIGHTS_AT_ONCE", 3000)
    folder = save_checkpoint(tmp_path, design, dtype=torch.bfloat16, head_dim=8)
    half, theirs = mp.load_model(folder, dtype="bfloat16"), oracle.load(folder)
    stream, saved = half.run(IDS).detach().float().requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        found = half.logits(stream)
    decoder = theirs.get_decoder()
    expected = theirs.lm_head((decoder.ln_f if design == "gpt2" else decoder.norm)(stream))
    if design == "gemma2":
        expected = 30 * (expected / 30).tanh()
    # On 3.9, Gemma's norm holds 1 + w, rounded.
    close = {"rtol": 0, "atol": 3e-2 if design == "gemma2" else 2e-5}
    torch.testing.assert_close(found, expected, **close)
    torch.testing.assert_close(half.logits_at(stream, IDS[:, :3]), found[..., IDS[0, :3]])
    slopes = (torch.autograd.grad(each[..., 300].sum(), stream)[0] for each in (found, expected))
    torch.testing.assert_close(*slopes, **close)
    assert all(each.shape[:2] == IDS.shape or each.ndim < 2 for each in saved)


def test_a_costly_half_precision_is_the_users_choice_alone(llama_folder, monkeypatch, caplog):
    monkeypatch.setattr(devices, "_LARGEST_IN_FLOAT32", 0)
    assert mp.load_model(llama_folder).cfg.dtype == torch.bfloat16 and not caplog.text
    monkeypatch.setattr(precision, "LARGE_COST", 1e-3)
    ours = mp.load_model(llama_folder)
    assert ours.fingerprint() == mp.load_model(llama_folder, dtype="float32").fingerprint()
    assert not ours.warnings and "runs in float32" in caplog.text
    theirs = mp.load_model(llama_folder, dtype="bfloat16")
    assert theirs.cfg.dtype == torch.bfloat16 and theirs.warnings[0] in caplog.text
    monkeypatch.setattr(devices, "free_bytes", lambda device: 1000)
    with pytest.raises(mp.MechprobeError, match=r"needs float32.*setting dtype to bfloat16"):
        mp.load_model(llama_folder)


def test_doctor_compares_with_float32(llama_folder, capsys):
    assert main(["doctor", "--model", str(llama_folder), "--dtype", "bfloat16"]) == 0
    assert capsys.readouterr().out.count(" ok") == 7


@pytest.mark.slow
def test_doctor_tells_rounding_from_a_wrong_design(capsys):
    assert main(["doctor", "--model", PYTHIA, "--dtype", "bfloat16"]) == 1
    design, rounding = capsys.readouterr().out.split("Difference from float32")
    assert design.count(" ok") == 4 and rounding.count("DIFFERS") == 3
