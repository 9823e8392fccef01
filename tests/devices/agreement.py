"""Every analysis on a device, held to its results on the CPU. `make gpu-check` runs this too."""

import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import mechprobe as mp
from tests.checkpoints import save_checkpoint

CELLS = {"layers": [0, 2], "positions": ["answer:last", "last"]}
# In float32, as a share of the largest value. A probe's choices can turn on rounding.
TOLERANCE, BITS_TOLERANCE = 2e-3, 2e-2


def doors():
    """Model-written twins."""
    colours = ["red", "green"] * 12
    evidence = [
        f"The note {i // 2} says {'that ' * (i // 2 % 3)}{c} door." for i, c in enumerate(colours)
    ]
    named = {"name": "doors", "answers": colours, "rivals": colours[::-1]}
    return mp.ProbeTask("What colour?", evidence, colours, **named)


def _edited(model, task):
    edits = [
        mp.Skip("attn_out", 0, heads=1, positions="answer"),
        mp.Skip("mlp_out", 0, replace="mean"),
        mp.Hook("blocks.1.hook_mlp_out", lambda x, hook: 2 * x, positions="last"),
        mp.Steer("resid_post", layers=[1], vector=torch.ones(32), positions=["last"]),
        mp.Knockout(1, sources="answer"),
        *[mp.Gap(2)] * (model.cfg.positional_embedding_type == "rotary"),
    ]
    return mp.capture(model, task, edits=edits, **CELLS).values


def _controls(model, task):
    result = mp.probe(model, task, controls=True, **CELLS)
    assert "incomplete" not in result.attrs, result.attrs["incomplete"]
    return np.append(result.bits, result.control_bits)


def _steering(model, task):
    steer = mp.Steer("resid_post", layers=[1], vector=torch.linspace(-1, 1, 32))
    return mp.dose_response(model, task, steer, [1], random=1).pointwise


def _replies(model, task):
    edit = mp.Project("resid_post", [1], torch.linspace(-1, 1, 32), positions="last,reply")
    greedy, sampled = (mp.reply(model, task.select(range(4)), 3, t, edits=edit) for t in (0, 1))
    return [token for ids in (*greedy.reply_ids, *sampled.reply_ids) for token in ids]


def _directions(model, task):
    along = ["mean", "probe", "learned", "random", torch.linspace(-1, 1, 32)]
    result = mp.patch(model, task, "resid_post", [1], ["twins_differ", "last"], along=along)
    return [result[f"{name}_share"] for name in result.along.split()]


def _circuits(model, task):
    """Which edges a long search keeps can turn on rounding, so this one takes two steps."""
    options = {"pairs": [(n, n + 1) for n in range(0, 10, 2)]}
    with (
        patch("mechprobe.analyses.circuits.search._STEPS", 2),
        # An untrained model doesn't know the answers.
        patch("mechprobe.analyses.circuits.circuit.check_contrast"),
    ):
        found = mp.circuit(model, task, [261], test_edges=False, **options)
        given = mp.circuit(model, task, edges=["input->a0.h1<v>", "a0.h1->logits"], **options)
    return np.concatenate([found.attribution, found.faithfulness, given.kl, given.effect])


ANALYSES = {
    "capture": lambda m, t: mp.capture(m, t, positions=["answer", "question"]).values,
    "edits": _edited,
    "shared prompts": lambda m, t: mp.capture(m, t.select([0, 1, 0]), positions="answer").values,
    "transfer by layer": lambda m, t: mp.transfer_by_layer(m, t).bits,
    "kl": lambda m, t: mp.patch(m, t, metric="kl", max_pairs=2, **CELLS).pointwise,
    "log_prob": lambda m, t: mp.patch(m, t, metric="log_prob", max_pairs=2, **CELLS).pointwise,
    "accuracy": lambda m, t: mp.accuracy(m, t, max_new_tokens=2).replies.logit_diff,
    "probe and controls": _controls,
    "erasure": lambda m, t: (
        mp.probe(m, t, usage=mp.Erase(layers=1, positions="last"), **CELLS).effect
    ),
    "adapter": lambda m, t: mp.fit_adapter(m, t.select(range(8)), layer=1, steps=1).b_out,
    "exact patching": lambda m, t: mp.patch(m, t, max_pairs=4, **CELLS).pointwise,
    "screened heads": lambda m, t: (
        mp.patch(m, t, "head_out", method="screened", max_pairs=4, **CELLS).pointwise
    ),
    "sources": lambda m, t: mp.patch(m, t, sources="answer", max_pairs=2, **CELLS).pointwise,
    "tracing": lambda m, t: (
        mp.patch(m, t, noise="answer", draws=2, window=2, max_pairs=2, **CELLS).pointwise
    ),
    "knockout": lambda m, t: mp.knockout(m, t, [1], sources="answer", window=2).pointwise,
    "verdicts": lambda m, t: mp.probe(m, t, patch=True, max_pairs=4, **CELLS).patch_logit_diff,
    "directions": _directions,
    "lens": lambda m, t: mp.lens(m, t, ["resid_post", "mlp_out"]).pointwise,
    "lens by head": lambda m, t: mp.lens(m, t, "head_out").pointwise,
    "lens by neuron": lambda m, t: mp.lens(m, t, "neuron", [1]).pointwise,
    "patched neurons": lambda m, t: mp.patch(m, t, "neuron", [1], "last", max_pairs=2).pointwise,
    "circuits": _circuits,
    "transfer": lambda m, t: mp.transfer(mp.fit_probes(m, t, **CELLS), m, t).bits,
    "steering": _steering,
    "replies": _replies,
    "monitor": lambda m, t: mp.monitor(mp.fit_probes(m, t, "mlp_out", 0, "last"), m, t).token_score,
}


def differences(device, design="llama"):
    """Each analysis's name, its largest difference from the CPU, and the most that is allowed."""
    with tempfile.TemporaryDirectory() as folder:
        save_checkpoint(Path(folder), design)
        models, task = [mp.load_model(folder, device=d) for d in ("cpu", device)], doors()
        for name, analysis in ANALYSES.items():
            expected, found = (np.asarray(analysis(model, task), float) for model in models)
            assert (np.isnan(expected) == np.isnan(found)).all(), name
            share = np.nanmax(abs(found - expected)) / max(np.nanmax(abs(expected)), 1e-12)
            yield (
                name,
                share,
                BITS_TOLERANCE
                if name.startswith(("probe and controls", "transfer", "directions", "monitor"))
                else TOLERANCE,
            )
