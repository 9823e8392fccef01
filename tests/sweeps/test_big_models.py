import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import mechprobe as mp
from mechprobe.cli import main
from mechprobe.locations.sites import SITES, hook_name
from mechprobe.models.loading.load import open_checkpoint
from mechprobe.models.model import backend
from tests.checkpoints import save_checkpoint
from tests.sweeps.llama2 import SHAPES, save_config

# Embeddings and final norm, then each layer's attention, MLP and norms.
PARAMETERS = {
    size: 2 * 32000 * d
    + d
    + layers * (2 * d * d + 2 * d * d * shared // heads + 3 * d * mlp + 2 * d)
    for size, (d, mlp, layers, heads, shared) in SHAPES.items()
}


@pytest.mark.slow
@pytest.mark.parametrize("size", ["13b", "70b"])
def test_llama_2_assembles_and_runs_on_the_meta_device(size, tmp_path):
    config = save_config(tmp_path, size)
    checkpoint = open_checkpoint(tmp_path, device="cpu")
    cfg = checkpoint.cfg
    assert (checkpoint.parameters, cfg.dtype) == (PARAMETERS[size], torch.bfloat16)

    cfg.device = "meta"
    shapes = {}
    points = [hook_name(site, layer) for site in SITES for layer in range(cfg.n_layers)]
    hooks = [(point, lambda x, hook: shapes.update({hook.name: x.shape})) for point in points]
    with torch.device("meta"), torch.no_grad():
        reference = AutoModelForCausalLM.from_config(
            config, dtype=cfg.dtype, attn_implementation="eager"
        )
        hooked = backend.convert(size, reference, cfg, None)
        with backend.hooking(hooked, hooks):
            logits = hooked(torch.zeros(2, 9, dtype=torch.long))
    assert shapes == dict.fromkeys(points, (2, 9, config.hidden_size))
    assert logits.shape == (2, 9, 32000)
    # All but the biases, which TransformerLens adds as zeros.
    held = [weight for name, weight in backend.weights(hooked).items() if "b_" not in name]
    assert sum(weight.numel() for weight in held) == PARAMETERS[size]
    assert {weight.dtype for weight in held} == {torch.bfloat16}


def test_a_dry_run_sizes_70b_without_its_weights(task_file, tmp_path, capsys):
    save_config(tmp_path / "70b", "70b")
    options = ["--model", str(tmp_path / "70b"), "--out", str(tmp_path / "out"), "--gpus", "4"]
    assert main(["probe", str(task_file), *options, "--dry-run"]) == 0
    assert f"{2 * PARAMETERS['70b'] / 1e9:.1f} GB of weights" in capsys.readouterr().out


def test_weights_that_are_converted_as_they_load_keep_their_values(tmp_path):
    save_checkpoint(tmp_path, dtype=torch.float16)
    stored = load_file(tmp_path / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    loaded = mp.load_model(tmp_path, device="cpu", dtype="bfloat16").hooked.blocks[1].mlp.W_out
    assert torch.equal(loaded, stored.T.bfloat16())
