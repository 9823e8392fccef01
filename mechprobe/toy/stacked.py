"""Many toys as one model: the same function as each `HookedTransformer`, in far fewer operations.

Three things make it fast. Seeds are a batch axis. Features come before facts, so that sums over
a handful of features run along long rows. And a token's stream is computed once for all the facts
that share it: the streams lie side by side on one `token` axis, first the begin token's, then one
for each i, then the last position's, which has one for each j until attention brings in i.
"""

import functools
import math
from collections.abc import Sequence

import torch
from einops import rearrange
from fancy_einsum import einsum
from jaxtyping import Float
from torch import Tensor

from mechprobe.toy.recipe import CONTEXT, Recipe, Weights

Stream = Float[Tensor, "seed feature token"]
# One position's part of a stream, by head. An axis that it doesn't depend on has length 1.
Grid = Float[Tensor, "seed head d_head #i #j"]

_EPSILON = 1e-5  # TransformerLens's default.
# Matrix products round by the alignment of their rows. Rows of whole vectors are faster, and are
# aligned alike wherever a seed stands in the stack.
VECTOR = 16


def stacked_logits(recipe: Recipe, weights: Weights) -> Float[Tensor, "seed d_vocab token"]:
    """The logits after `[begin, i, j]` at `i * n + j`, then padding. Weights lead with `seed`."""
    stream = _embed(recipe, weights)
    for layer in range(recipe.layers):
        block = f"blocks.{layer}"
        stream = _add_attention(recipe, weights, layer, stream)
        if recipe.d_mlp:
            normed = _norm(weights, f"{block}.ln2", stream)
            hidden = _linear(normed, weights[f"{block}.mlp.W_in"], weights[f"{block}.mlp.b_in"])
            stream = stream + _linear(
                hidden.relu_(), weights[f"{block}.mlp.W_out"], weights[f"{block}.mlp.b_out"]
            )
    return unembed(weights, stream)


def unembed(weights: Weights, stream: Stream) -> Float[Tensor, "seed d_vocab token"]:
    """The final norm and the logits."""
    normed = _norm(weights, "ln_final", stream)
    return _linear(normed, weights["unembed.W_U"], weights["unembed.b_U"])


def stack(each: Sequence[Weights]) -> Weights:
    """Give every weight a leading `seed` axis."""
    return {name: torch.stack([weights[name] for weights in each]) for name in each[0]}


def _embed(recipe: Recipe, weights: Weights) -> Stream:
    table = torch.cat([weights["embed.W_E"], weights["pos_embed.W_pos"]], dim=1)
    chosen = _rows_of_tokens(recipe, table.dtype).expand(len(table), -1, -1)
    return einsum("seed row feature, seed row token -> seed feature token", table, chosen)


@functools.lru_cache(maxsize=1)
def _rows_of_tokens(recipe: Recipe, dtype: torch.dtype) -> Float[Tensor, "1 row token"]:
    """For each token of the first stream, 1 at the rows of its id and its position."""
    rows = torch.eye(recipe.d_vocab + CONTEXT, dtype=dtype)[None, :, :, None]
    ids = [[recipe.begin], range(recipe.n), range(recipe.n)]
    return _join([rows[:, :, at] + rows[:, :, [recipe.d_vocab + p]] for p, at in enumerate(ids)])


def _add_attention(recipe: Recipe, weights: Weights, layer: int, stream: Stream) -> Stream:
    """The stream after attention. The last layer keeps only the last position."""
    block = f"blocks.{layer}"
    wanted = [2] if layer == recipe.layers - 1 else [0, 1, 2]
    sizes = [1, recipe.n, recipe.n**2 if layer else recipe.n]
    projected = _linear(
        _norm(weights, f"{block}.ln1", stream),
        rearrange(
            [weights[f"{block}.attn.W_{part}"] for part in "QKV"],
            "part seed head feature d_head -> seed feature (part head d_head)",
        ),
        torch.cat([weights[f"{block}.attn.b_{part}"] for part in "QKV"], dim=1).flatten(1),
    )
    by_head = projected.unflatten(1, (3, recipe.heads, recipe.d_head))
    queries, keys, values = zip(*(at.unbind(1) for at in _split(by_head, sizes)), strict=True)
    mixed = [_attend(queries[at], keys[: at + 1], values[: at + 1]).flatten(1, 2) for at in wanted]
    before = _split(stream, sizes)
    kept = [before[at].expand(-1, -1, *m.shape[2:]) for at, m in zip(wanted, mixed, strict=True)]
    w_out = weights[f"{block}.attn.W_O"].flatten(1, 2)
    return _join(kept) + _linear(_join(mixed), w_out, weights[f"{block}.attn.b_O"])


def _join(positions: Sequence[Float[Tensor, "seed feature #i #j"]]) -> Stream:
    """Lay positions side by side, and pad them with zeros to whole vectors."""
    parts = [position.flatten(2) for position in positions]
    spare = -sum(part.shape[2] for part in parts) % VECTOR
    return torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:2], spare)], dim=2)


def _split(
    stream: Float[Tensor, "*axes token"], sizes: list[int]
) -> list[Float[Tensor, "*axes #i #j"]]:
    """The three positions of a stream, shaped to broadcast against each other."""
    begin, i, j, _ = stream.split([*sizes, stream.shape[-1] - sum(sizes)], dim=-1)
    return [begin.unsqueeze(-1), i.unsqueeze(-1), j.unflatten(-1, (-1, sizes[1]))]


def _attend(query: Grid, keys: Sequence[Grid], values: Sequence[Grid]) -> Grid:
    query = query / math.sqrt(query.shape[2])
    # As matrix products these would be thousands of tiny ones, and several times slower.
    scores = [(query * key).sum(2, keepdim=True) for key in keys]
    pattern = torch.cat(torch.broadcast_tensors(*scores), dim=2).softmax(dim=2)
    first, *others = map(torch.mul, pattern.split(1, dim=2), values)
    return sum(others, first)


def _linear(
    stream: Stream, weight: Float[Tensor, "seed feature out"], bias: Float[Tensor, "seed out"]
) -> Float[Tensor, "seed out token"]:
    # An einsum's views, forward and back, would add a sixth to every step.
    return torch.baddbmm(bias.unsqueeze(2), weight.mT, stream)


def _norm(weights: Weights, name: str, stream: Stream) -> Stream:
    """LayerNorm over the middle axis. It sums, since the gradient of a mean takes another pass."""
    width = stream.shape[1]
    centred = stream.sub(stream.sum(1, keepdim=True), alpha=1 / width)
    unit = centred * ((centred * centred).sum(1, keepdim=True) + width * _EPSILON).rsqrt()
    gain = weights[f"{name}.w"].unsqueeze(2) * math.sqrt(width)
    return torch.addcmul(weights[f"{name}.b"].unsqueeze(2), unit, gain)
