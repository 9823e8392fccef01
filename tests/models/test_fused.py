"""Fused attention, against TransformerLens's own."""

import pytest
import torch

import mechprobe as mp
from mechprobe.models.cache import Cache
from tests.checkpoints import ON_BRIDGE, hooked_only, save_checkpoint

IDS = torch.tensor([[0, 0, 0, 9, 4, 7, 5, 8, 3], [6, 3, 9, 4, 7, 7, 5, 0, 0]])
WATCHING = [(f"blocks.{layer}.attn.hook_pattern", lambda x, hook: None) for layer in range(3)]


@pytest.fixture
def fused_calls():
    calls = []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                calls.append(func)
            return func(*args, **kwargs or {})

    with Counting():
        yield calls


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"design": "mistral", "sliding_window": 3},
        {"design": "qwen3", "head_dim": 8},
        pytest.param(
            {"design": "gpt2", "scale_attn_by_inverse_layer_idx": True}, marks=hooked_only
        ),
    ],
    ids=str,
)
def test_outputs_and_gradients_are_those_of_plain_attention(
    tmp_path, settings, fused_calls, monkeypatch
):
    model = mp.load_model(save_checkpoint(tmp_path, **settings))

    def run(hooks, fused):
        fused_calls.clear()
        nudges = {name: torch.zeros(8, requires_grad=True) for name in "qkvz"}
        nudging = [
            (f"blocks.1.attn.hook_{n}", lambda x, hook, v=v: x + v) for n, v in nudges.items()
        ]
        cache = Cache.empty(2)
        parts = [model.run(p, hooks + nudging, cache=cache, mask=p > 0) for p in IDS.split(5, 1)]
        real = torch.cat(parts, 1)[IDS > 0]
        assert len(fused_calls) == fused
        return [real, *torch.autograd.grad(real.square().mean(), list(nudges.values()))]

    found = [run([], 6), run(WATCHING, 0), run(WATCHING[:1], 4)]
    home = "running" if ON_BRIDGE else "faster"
    monkeypatch.setattr(f"{model.backend.__name__}.{home}.can_fuse", lambda *parts: False)
    torch.testing.assert_close(found, [run([], 0)] * 3, atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_reading_a_pattern_changes_no_digit_and_editing_it_in_place_counts(llama):
    def mute(pattern, hook):
        pattern[:, 1] = 0

    def drop(z, hook):
        z[:, :, 1] = 0

    assert torch.equal(llama.run(IDS, WATCHING), llama.run(IDS))
    muted = llama.run(IDS, [("blocks.1.attn.hook_pattern", mute)])
    torch.testing.assert_close(
        muted, llama.run(IDS, [("blocks.1.attn.hook_z", drop)]), atol=1e-4, rtol=0
    )


def test_a_hook_added_through_torch_still_sees_the_pattern(llama):
    seen, point = [], llama.hooked.hook_dict["blocks.1.attn.hook_pattern"]
    with point.register_forward_hook(lambda module, inputs, pattern: seen.append(pattern.shape)):
        llama.run(IDS)
    assert seen == [(2, 4, 9, 9)]


@torch.no_grad()
def test_the_kernel_is_not_cudnns_and_gets_no_row_that_sees_nothing(llama):
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is torch.nn.functional.scaled_dot_product_attention:
                assert (kwargs["attn_mask"] == 0).any(-1).all()
                seen.append(torch.backends.cuda.cudnn_sdp_enabled())
            return func(*args, **kwargs or {})

    with Watching():
        llama.run(IDS, cache=Cache.empty(2), mask=IDS > 0)
    assert seen == [False] * 3 and torch.backends.cuda.cudnn_sdp_enabled()
