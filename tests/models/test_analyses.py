"""Every analysis that runs a model, on every design in docs/models.md, against Hugging Face."""

import json
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import torch

import mechprobe as mp
from tests import oracle
from tests.checkpoints import llama_tokenizer
from tests.models import supported
from tests.models.supported import DESIGNS, IDS

SITES = ["resid_post", "attn_out", "mlp_out"]
COLOURS = ["red", "green"]
TASK = mp.ProbeTask(
    prompts=[f"The note says {colour} and the door is" for colour in COLOURS],
    labels=COLOURS,
    answers=COLOURS,
    rivals=COLOURS[::-1],
    spans={"paint": COLOURS},
)
HEADS_OUT = ("o_proj", "out_proj", "c_proj", "dense")
NEURONS_OUT = ("down_proj", "c_proj", "fc_out", "dense_4h_to_h", "fc2")


class Plain:
    """A design in plain Hugging Face code, on one unpadded prompt at a time."""

    def __init__(self, folder, design):
        self.model, self.design = oracle.load(folder).requires_grad_(False), design
        self.blocks = self.model.get_submodule(design.blocks)
        self.has_post_norms = "norm" in design.attn
        self.has_experts = "num_experts_per_tok" in design.settings

    def projection(self, site, layer):
        """The module that is given the heads' outputs, or the neurons."""
        names = HEADS_OUT if site == "head_out" else NEURONS_OUT
        return next(
            module
            for path, module in self.blocks[layer].named_modules()
            if path.split(".")[-1] in names and ("att" in path) == (site == "head_out")
        )

    def run(self, ids, site=None, layer=None, change=lambda x: x):
        """The last token's logits, and the site's activation [token, width] before `change`."""
        seen, scale = [], self.design.scale if site in ("attn_out", "mlp_out") else 1

        def edited(x):
            seen.append(scale * x.reshape(len(ids), -1))
            return (change(seen[0].clone()) / scale).reshape(x.shape)

        def after(module, inputs, output):
            return (edited(output[0]), *output[1:]) if type(output) is tuple else edited(output)

        with ExitStack() as stack:
            if site in SITES:
                path = ["", self.design.attn, self.design.mlp][SITES.index(site)]
                module = self.blocks[layer].get_submodule(path)
                stack.enter_context(module.register_forward_hook(after))
            elif site:
                module = self.projection(site, layer)
                stack.enter_context(module.register_forward_pre_hook(lambda _, x: edited(x[0])))
            logits = self.model(torch.tensor([ids])).logits[0, -1]
        return logits, seen[0] if seen else None

    def head(self, ids, stream):
        """The logits, were `stream` what the last layer gives."""
        return self.run(ids, "resid_post", 2, lambda x: stream.expand_as(x))[0]


@pytest.fixture(scope="module", params=supported.CASES)
def both(request, tmp_path_factory):
    """mechprobe's model and Hugging Face's."""
    if supported.cell(request.param) == "No":
        pytest.skip("this TransformerLens refuses the design, as test_supported.py checks")
    folder = supported.save(tmp_path_factory.mktemp("checkpoint"), request.param)
    plain = Plain(folder, DESIGNS[request.param])
    if request.param == "Qwen2":  # From a folder, transformers would give it another tokenizer.
        return mp.load_model(plain.model, tokenizer=llama_tokenizer()), plain
    return mp.load_model(folder, device="cpu"), plain


@pytest.fixture(scope="module")
def prompts(llama):
    """Each prompt's ids, which every design's tokenizer shares."""
    return llama.tokenizer(list(TASK.prompts))["input_ids"]


@pytest.fixture(scope="module")
def gap(llama):
    """An example's answer's logit, less its rival's."""
    red, green = llama.tokenizer.convert_tokens_to_ids(["▁red", "▁green"])
    return lambda logits, example: float(logits[red] - logits[green]) * [1, -1][example]


def assert_close(found, expected):
    found, expected = np.squeeze(np.asarray(found)), np.squeeze(np.asarray(expected))
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max()


def put(source, index, x):
    x[index] = source[index]
    return x


def test_capture(both, prompts):
    model, plain = both
    for site in [*SITES, "head_out"]:
        acts = mp.capture(model, TASK, site, [1], "last")
        expected = [plain.run(ids, site, 1)[1][-1] for ids in prompts]
        assert_close(acts.values.flatten(1), torch.stack(expected))


def test_accuracy(both, prompts, gap):
    model, plain = both
    found = mp.accuracy(model, TASK, max_new_tokens=1).replies.logit_diff
    assert_close(found, [gap(plain.run(ids)[0], i) for i, ids in enumerate(prompts)])


def test_patching(both, prompts, gap):
    model, plain = both
    donor, recipient = prompts
    paint = int(np.flatnonzero(np.not_equal(donor, recipient))[0])
    before = gap(plain.run(recipient)[0], 0)

    def effect(site, layer, index):
        swap = partial(put, plain.run(donor, site, layer)[1], index)
        return gap(plain.run(recipient, site, layer, swap)[0], 0) - before

    found = mp.patch(model, TASK, SITES, [0, 1], ["paint", "last"], pairs=[(0, 1)])
    expected = [[[effect(s, n, token) for token in (paint, -1)] for n in (0, 1)] for s in SITES]
    assert_close(found.pointwise, expected)
    assert_close(found.total, gap(plain.run(donor)[0], 0) - before)

    found = mp.patch(model, TASK, "head_out", [1], "last", pairs=[(0, 1)])
    columns = torch.arange(4 * model.cfg.d_head).view(4, -1)
    assert_close(found.pointwise, [effect("head_out", 1, (-1, head)) for head in columns])


def test_screened_patching_is_exact_or_the_first_order_estimate(both, prompts):
    model, plain = both
    donor, recipient = prompts
    red, green = model.tokenizer.convert_tokens_to_ids(["▁red", "▁green"])
    found = mp.patch(model, TASK, SITES, None, "all", pairs=[(0, 1)], method="screened")
    exact = mp.patch(model, TASK, SITES, None, "all", pairs=[(0, 1)])
    estimates = torch.zeros(3, 3, len(donor))
    for s, layer in np.ndindex(3, 3):
        donated = plain.run(donor, SITES[s], layer)[1]
        nudge = torch.zeros_like(donated, requires_grad=True)
        logits, own = plain.run(recipient, SITES[s], layer, nudge.add)
        (gradient,) = torch.autograd.grad(logits[red] - logits[green], nudge)
        estimates[s, layer] = (gradient * (donated - own)).sum(1)
    estimates = estimates[..., -found.sizes["position"] :]
    assert_close(found.pointwise, np.where(found.measured, exact.pointwise[0], estimates))


def test_the_logit_lens(both, prompts, gap):
    model, plain = both
    logits = [
        [plain.head(ids, plain.run(ids, "resid_post", layer)[1][-1]) for layer in range(3)]
        for ids in prompts
    ]
    expected = [[gap(each, example) for each in logits[example]] for example in (0, 1)]
    assert_close(mp.lens(model, TASK).pointwise, expected)
    alone = mp.ProbeTask(prompts=TASK.prompts, labels=COLOURS, answers=COLOURS)
    answers = model.tokenizer.convert_tokens_to_ids(["▁red", "▁green"])
    expected = [[each.log_softmax(0)[answers[i]] for each in logits[i]] for i in (0, 1)]
    assert_close(mp.lens(model, alone).pointwise, expected)


def test_direct_contributions_add_up_to_the_logits(both, prompts, gap):
    model, plain = both
    logits = [plain.run(ids)[0] for ids in prompts]
    found = mp.lens(model, TASK, ["attn_out", "mlp_out"])
    assert_close(found.total, [gap(logits[i], i) for i in (0, 1)])
    cap = getattr(plain.model.config, "final_logit_softcapping", None)
    assert model.caps_logits == bool(cap)
    uncapped = [cap * (each / cap).atanh() if cap else each for each in logits]

    def summed(result):
        return result.pointwise.sum(["site", "layer"]) + result.embedding + result.bias

    assert_close(summed(found), [gap(uncapped[i], i) for i in (0, 1)])
    alone = mp.ProbeTask(prompts=TASK.prompts, labels=COLOURS, answers=COLOURS)
    answers = model.tokenizer.convert_tokens_to_ids(["▁red", "▁green"])
    expected = [uncapped[i][answers[i]] - uncapped[i].mean() for i in (0, 1)]
    assert_close(summed(mp.lens(model, alone, ["attn_out", "mlp_out"])), expected)


def test_each_head_contributes_its_part_unless_a_norm_follows(both, prompts, gap):
    model, plain = both
    if plain.has_post_norms:
        with pytest.raises(mp.MechprobeError, match="no direct contribution"):
            mp.lens(model, TASK, "head_out", [1])
        return
    ids, projection = prompts[0], plain.projection("head_out", 1)
    final, heads = (plain.run(ids, *cell)[1][-1] for cell in [("resid_post", 2), ("head_out", 1)])
    alone = torch.eye(4).repeat_interleave(model.cfg.d_head, 1) * heads
    added = plain.design.scale * (projection(alone) - projection(0 * alone))
    # The final norm divides by a stream's spread, so that is multiplied back in.
    centres = "RMS" not in type(getattr(plain.model.get_decoder(), "norm", None)).__name__
    spread = partial(torch.std, correction=0) if centres else lambda x: x.square().mean().sqrt()
    bias = gap(plain.head(ids, 0 * final), 0)
    unit = [100 * x / spread(x) for x in added]
    expected = [
        (gap(plain.head(ids, long), 0) - bias) * spread(x) / spread(final)
        for long, x in zip(unit, added, strict=True)
    ]
    assert_close(mp.lens(model, TASK, "head_out", [1]).pointwise[0], expected)


@pytest.mark.parametrize("site", SITES)
def test_dose_response(both, prompts, gap, site):
    model, plain = both
    vector = torch.randn(32, generator=torch.Generator().manual_seed(0))
    steer = mp.Steer(site, [1], vector, positions="last")
    found = mp.dose_response(model, TASK, steer, [0.5], random=0)

    def push(x):
        x[-1] += 0.5 * vector
        return x

    changes = [plain.run(ids, site, 1, push)[0] - plain.run(ids)[0] for ids in prompts]
    assert_close(found.pointwise, [gap(changes[i], i) for i in (0, 1)])


def test_erasure_starts_from_the_models_own_probabilities(both, doors):
    model, plain = both
    erase = mp.Erase(layers=[1], positions="last")
    found = mp.probe(model, doors, sites="resid_post", layers=[1], positions="last", usage=erase)
    answers = model.tokenizer.convert_tokens_to_ids(["▁red", "▁green", "▁blue"])
    nats = [
        plain.run(model.tokenizer(doors.prompts[i])["input_ids"])[0][answers].log_softmax(0)[i % 3]
        for i in erase.held_out(doors)
    ]
    assert_close(json.loads(found.attrs["erasure"])["intact"], np.mean(nats) / np.log(2))


@torch.no_grad()
def test_neurons_are_read_and_written_or_refused(both):
    model, plain = both
    point, rows, seen = "blocks.1.mlp.hook_post", IDS.view(2, -1), []

    def flip(x, hook=None):
        seen.append(x)
        return x.flip(-1)

    if plain.has_experts:
        assert model.projection("mlp", 1) is None
        with pytest.raises(mp.MechprobeError, match="has no neurons in layer 1"):
            model.run(rows, [(point, flip)])
        return
    logits = model.logits(model.run(rows, [(point, flip)]))
    (neurons,) = seen
    assert neurons.shape == (*rows.shape, model.cfg.d_mlp)
    for row, ids in enumerate(rows.tolist()):
        expected_logits, expected = plain.run(ids, "neuron", 1, flip)
        assert_close(neurons[row], expected)
        assert_close(logits[row, -1], expected_logits)
    weights, output = model.weights(), plain.projection("neuron", 1)(neurons)
    matrix, bias = weights["blocks.1.mlp.W_out"], weights.get("blocks.1.mlp.b_out", 0)
    assert_close(neurons @ matrix + bias, output)
    matrix, bias = model.projection("mlp", 1)
    assert_close(neurons @ matrix + bias, plain.design.scale * output)


def test_a_few_tokens_logits_and_gradients_are_those_of_the_whole_head(both, prompts):
    model, plain = both
    stream = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0), requires_grad=True)
    tokens = torch.tensor([[5, 9], [7, 5]])
    found = model.logits_at(stream, tokens)[1, 2]
    expected = plain.head(prompts[0], stream[1, 2])[tokens[1]]
    assert_close(found.detach(), expected.detach())
    assert_close(*(torch.autograd.grad(x.sum(), stream)[0] for x in (found, expected)))
