"""Both lines of TransformerLens must give the numbers in `lanes.json`, which 3.9 wrote."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import mechprobe as mp
from mechprobe.models.loading.from_weights import with_random_weights
from tests.checkpoints import save_checkpoint

IN_A_BLOCK = """hook_resid_pre hook_resid_mid hook_resid_post hook_attn_out hook_mlp_out
ln1.hook_scale ln1.hook_normalized ln2.hook_normalized attn.hook_q attn.hook_k attn.hook_v
attn.hook_attn_scores attn.hook_pattern attn.hook_z mlp.hook_pre mlp.hook_post"""
OWN = {
    "llama": [
        "blocks.0.attn.hook_rot_q",
        "blocks.0.attn.hook_rot_k",
        "blocks.0.mlp.hook_pre_linear",
    ],
    "gpt2": ["hook_pos_embed"],
    "toy": ["hook_pos_embed"],
}


def open_model(design, folder, task):
    if design == "toy":
        (toy,) = mp.train_toy(15, layers=2, steps=0)
        return toy.model, toy.task
    # Drawn here, so that the numbers don't depend on how transformers initialises a model.
    file = save_checkpoint(folder, design) / "model.safetensors"
    generator = torch.Generator().manual_seed(0)
    shapes = {name: weight.shape for name, weight in sorted(load_file(file).items())}
    drawn = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    save_file(drawn, file, {"format": "pt"})
    return mp.load_model(folder), task


def measure(design, folder, task):
    model, task = open_model(design, folder, task)

    def last(model, edits=(), examples=(0, 4)):
        acts = mp.capture(
            model, task.select(examples), "resid_post", model.cfg.n_layers - 1, "last", edits
        )
        return acts.values[1].flatten()[:3].tolist()

    def disturb(x, hook):
        names.append(hook.name)
        return x * torch.linspace(0.5, 1.5, x.shape[-1])

    found = {"intact": last(model), "random": last(with_random_weights(model, 1))}
    for point in ["hook_embed", *(f"blocks.0.{name}" for name in IN_A_BLOCK.split()), *OWN[design]]:
        names = []
        found[point] = last(model, mp.Hook(point, disturb))
        assert set(names) == {point}
        assert found[point] != pytest.approx(found["intact"], rel=2e-4, abs=2e-5)
    found["head"] = last(model, mp.Skip("attn_out", 0, heads=[1], replace="mean"))
    found["erase"] = last(model, mp.Erase(layers=0, positions="last"), range(len(task)))
    adapter = mp.fit_adapter(model, task, edits=[mp.Skip("mlp_out", 0)], steps=3)
    found["adapter"] = last(model, adapter)
    return found


@pytest.mark.parametrize("design", ["llama", pytest.param("gpt2", marks=pytest.mark.slow), "toy"])
def test_every_edit_gives_the_stored_numbers(design, tmp_path, task):
    expected = json.loads(Path(__file__).with_name("lanes.json").read_text())[design]
    found = measure(design, tmp_path, task)
    assert found == {name: pytest.approx(row, rel=2e-4, abs=2e-5) for name, row in expected.items()}
