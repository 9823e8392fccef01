"""Patching with plain Hugging Face hooks: one whole pass for each pair and cell."""

import itertools
from contextlib import ExitStack

import numpy as np
import torch

from tests import oracle

_PROJECTIONS = {"gpt2": "attn.c_proj", "gpt_neox": "attention.dense"}
_DOWN = {"gpt2": "mlp.c_proj", "gpt_neox": "mlp.dense_4h_to_h"}


@torch.no_grad()
def run(reference, ids, changes=(), **options):
    """The last logits, and each (site, layer)'s activation after `changes`, in their order."""
    config, seen = reference.config, {}

    def changed(key, x):
        seen[key] = x[0].clone()
        if key[0] == "head_out":
            seen[key] = seen[key].unflatten(1, (config.num_attention_heads, -1))
        for at, change in changes:
            if at == key:
                change(seen[key])
        return seen[key].reshape(x.shape)

    def before(key):
        return lambda _, inputs: (changed(key, inputs[0]), *inputs[1:])

    def after(key):
        return lambda _, inputs, out: (
            (changed(key, out[0]), *out[1:]) if isinstance(out, tuple) else changed(key, out)
        )

    with ExitStack() as stack:
        for layer in range(config.num_hidden_layers):
            block = oracle.module(reference, "resid_post", layer)
            projection = block.get_submodule(
                _PROJECTIONS.get(config.model_type, "self_attn.o_proj")
            )
            down = block.get_submodule(_DOWN.get(config.model_type, "mlp.down_proj"))
            for site, part in (("resid_pre", block), ("head_out", projection), ("neuron", down)):
                stack.enter_context(part.register_forward_pre_hook(before((site, layer))))
            for site in ("resid_post", "mlp_out", "attn_out"):
                part = oracle.module(reference, site, layer)
                stack.enter_context(part.register_forward_hook(after((site, layer))))
        return reference(torch.tensor([ids]), **options).logits[0, -1], seen


def answer_tokens(tokenizer, *answers):
    """The tokens that the answers share, and then the first of each that differs."""
    lead = len(tokenizer("is")["input_ids"])
    one, other = (tokenizer(f"is {answer}")["input_ids"][lead:] for answer in answers)
    shared = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[:shared], one[shared], other[shared]


def patched(reference, tokenizer, task, result, ids, tokens, edit=lambda i: (), options=None):
    """`pointwise` and `total`. `tokens(example, position)` lists a position's tokens."""
    scores, totals = np.full(result.pointwise.shape, np.nan), []
    axes = [result[axis].values.tolist() for axis in result.low.dims]
    for pair, (d, r) in enumerate(zip(result.donor.values, result.recipient.values, strict=True)):
        shared, wanted, own = answer_tokens(tokenizer, task.answers[d][0], task.answers[r][0])

        def difference(i, *changes, shared=shared, wanted=wanted, own=own):
            extra = options(i, len(ids[i] + shared)) if options else {}
            logits, seen = run(reference, ids[i] + shared, [*edit(i), *changes], **extra)
            return float(logits[wanted] - logits[own]), seen

        (start, _), (end, donated) = difference(r), difference(d)
        totals.append(end - start)
        for index in itertools.product(*(range(len(axis)) for axis in axes)):
            key = axes[0][index[0]], axes[1][index[1]]
            source, target = (tokens(i, index[2]) for i in (d, r))
            if len(source) == len(target):
                if all(own[-1] in (-1, len(ids[i]) - 1) for i, own in ((d, source), (r, target))):
                    # The last token covers those that the answers share.
                    source, target = (
                        [*own, *range(len(ids[i]), len(ids[i] + shared))]
                        for i, own in ((d, source), (r, target))
                    )
                value = donated[key][(source, *index[3:])]

                def swap(x, at=(target, *index[3:]), value=value):
                    x[at] = value

                scores[(pair, *index)] = difference(r, (key, swap))[0] - start
    return scores, np.array(totals)
