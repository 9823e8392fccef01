"""A circuit as a plain loop over heads and edges, on Hugging Face's modules and one prompt."""

from contextlib import ExitStack

import torch

# The blocks, and in each: the two norms, the attention's projections in, and its projection out.
_PARTS = {
    "gpt2": ("transformer.h", "ln_1", "ln_2", ["attn.c_attn"], "attn.c_proj"),
    "gpt_neox": (
        "gpt_neox.layers",
        "input_layernorm",
        "post_attention_layernorm",
        ["attention.query_key_value"],
        "attention.dense",
    ),
    "llama": (
        "model.layers",
        "input_layernorm",
        "post_attention_layernorm",
        [f"self_attn.{part}_proj" for part in "qkv"],
        "self_attn.o_proj",
    ),
}


def _during(reference, ids, hooks, before=()):
    with ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(hook))
        for module, hook in before:
            stack.enter_context(module.register_forward_pre_hook(hook))
        return reference(torch.tensor([ids])).logits


def _head(reference, ids, layer, head, inputs):
    """What one head adds to the stream, when its q, k and v read these three inputs."""
    kind, heads = reference.config.model_type, reference.config.num_attention_heads
    blocks, norm, _, ins, out = _PARTS[kind]
    part = reference.get_submodule(blocks)[layer].get_submodule
    normed, seen = [part(norm)(x) for x in inputs], []
    if len(ins) == 3:
        outputs = [part(name)(x) for name, x in zip(ins, normed, strict=True)]
    else:
        shape = (heads, 3, -1) if kind == "gpt_neox" else (1, 3, -1)
        each = [part(ins[0])(x).unflatten(-1, shape)[..., n, :] for n, x in enumerate(normed)]
        outputs = [torch.stack(each, -2).flatten(-3)]
    hooks = [(part(name), lambda *_, y=y: y) for name, y in zip(ins, outputs, strict=True)]
    _during(reference, ids, hooks, [(part(out), lambda _, x: seen.append(x[0]))])
    own = torch.arange(heads).repeat_interleave(seen[0].shape[-1] // heads) == head
    return part(out)(seen[0] * own) - part(out)(seen[0] * 0)


def run(reference, ids, weight=lambda edge: 1, corrupted=None, embedded=None, received=None):
    """The last token's logits, and what each sender gave.

    An edge carries `weight(edge)` of its sender's output, and the rest from `corrupted`.
    `received` is filled with each receiver's input.
    """
    blocks, _, norm, _, out = _PARTS[reference.config.model_type]
    blocks, sent, biases = reference.get_submodule(blocks), {}, 0
    _during(reference, ids, [], [(blocks[0], lambda _, x: sent.update(input=x[0]))])
    sent["input"] = sent["input"] if embedded is None else embedded

    def read(receiver):
        stream = biases
        for sender, output in sent.items():
            share = weight(f"{sender}->{receiver}")
            stream = stream + share * output + (1 - share) * (corrupted or sent)[sender]
        if received is not None:
            received[receiver] = stream
        return stream

    for layer, block in enumerate(blocks):
        names = [f"a{layer}.h{head}" for head in range(reference.config.num_attention_heads)]
        inputs = [[read(f"{name}<{part}>") for part in "qkv"] for name in names]
        parallel = getattr(reference.config, "use_parallel_residual", False)
        entering = read(f"m{layer}") if parallel else None
        sent |= {n: _head(reference, ids, layer, h, inputs[h]) for h, n in enumerate(names)}
        biases = biases + block.get_submodule(out)(0 * sent["input"])
        entering = entering if parallel else read(f"m{layer}")
        sent[f"m{layer}"] = block.mlp(block.get_submodule(norm)(entering))
    final = read("logits")
    return _during(reference, ids, [(blocks[-1], lambda *_: final)])[0, -1], sent


@torch.no_grad()
def logits(reference, clean, corrupted, edges, counterparts=slice(None)):
    """`counterparts` are the corrupted tokens that stand for the clean ones."""
    sent = {name: x[:, counterparts] for name, x in run(reference, corrupted)[1].items()}
    return run(reference, clean, lambda edge: float(edge in edges), sent)[0]


def attribution(reference, clean, corrupted, score, steps):
    """EAP-IG, as Hanna et al. define it. It gives a function from an edge to its score."""
    with torch.no_grad():
        now, before = (run(reference, ids)[1] for ids in (clean, corrupted))
    gradients = {}
    for step in range(1, steps + 1):
        received, blend = {}, torch.lerp(before["input"], now["input"], step / steps)
        found = run(reference, clean, embedded=blend.requires_grad_(), received=received)[0]
        each = torch.autograd.grad(score(found), list(received.values()))
        for name, gradient in zip(received, each, strict=True):
            gradients[name] = gradients.get(name, 0) + gradient / steps

    def of_edge(edge):
        sender, receiver = edge.split("->")
        return float(((now[sender] - before[sender]) * gradients[receiver]).sum())

    return of_edge
