"""The forward pass under a mask, which has a weight from 0 to 1 for each edge.

A receiver's input is its input on the corrupted prompt, plus the weighted *changes* of its senders:
what each gives now, less what it gave on that prompt. That is one matrix product for each stage.
The model runs its own attention and MLPs, and hooks hand them their inputs.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import layer_norm, rms_norm

from mechprobe.analyses.circuits.graph import Graph
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor, Stream
from mechprobe.models.cache import Cache, Heads
from mechprobe.models.patches import keys_ungrouped

Mask = Float[Tensor, " edge"]
# `token` runs through the rows of a batch.
Changes = Float[Tensor, "sender token d_model"]
Inputs = Float[Tensor, "receiver token d_model"]
# By hook point, the activations of the corrupted prompts at the tokens of a batch.
Corrupted = Mapping[str, Float[Tensor, "batch token ..."]]


class Outcome(NamedTuple):
    """What the logits receive, and each sender's change."""

    final: Stream
    changes: Changes


class MaskedModel:
    """A model under edits, split into the edges of a graph."""

    def __init__(self, executor: Executor, graph: Graph) -> None:
        self.executor, self.graph, self.cfg = executor, graph, executor.model.cfg
        # TransformerLens 3.9 puts an underscore before the names of grouped keys and values.
        named = executor.model.weights().items()
        self._weights = {name.replace("._", "."): weight.detach() for name, weight in named}
        self.final = f"blocks.{self.cfg.n_layers - 1}.hook_resid_post"
        points = ["hook_resid_pre", "attn.hook_z"]
        points += ["hook_mlp_out"] * graph.has_mlps
        points += ["hook_resid_mid"] * (graph.has_mlps and not graph.parallel)
        self._points = [(layer, point) for layer in range(self.cfg.n_layers) for point in points]

    @property
    def points(self) -> list[str]:
        """The hook points that `run` needs of the corrupted prompts."""
        return [*(f"blocks.{layer}.{point}" for layer, point in self._points), self.final]

    @property
    def needed(self) -> list[str]:
        """All the hook points that `run` uses."""
        layers = range(self.cfg.n_layers)
        return [*self.points, *(f"blocks.{n}.attn.hook_{part}" for n in layers for part in "qkv")]

    def run(
        self,
        batch: Batch,
        cache: Cache,
        corrupted: Corrupted,
        mask: Mask,
        blend: float = 1,
        against: Changes | None = None,
    ) -> Outcome:
        """Run a batch of clean tokens that follow those in `cache`.

        `blend` scales the input's change. With `against`, the mask's gradient is that of each
        receiver times those changes, in place of this run's own.
        """
        device, rows = self.executor.model.device, len(batch.tokens)
        stages = self.graph.stages
        blocks = zip(stages, mask.to(device).split([stage.size for stage in stages]), strict=True)
        shape = len(self.graph.senders), batch.tokens.numel(), self.cfg.d_model
        changes, waiting, heads = torch.empty(shape, device=device), [], {}

        def send(change: Changes) -> None:
            waiting.append(change.to(changes))

        def receive(name: str) -> Inputs:
            nonlocal changes
            stage, block = next(blocks)
            new = torch.cat(waiting) if waiting else changes.new_empty(0, *shape[1:])
            waiting.clear()
            base = corrupted[name].flatten(0, 1).to(changes)
            changes, inputs = _Mix.apply(changes, new, block.view(-1, stage.senders), base, against)
            return inputs

        def at(layer: int, point: str, x: Tensor, hook: Any) -> Tensor | None:
            name = f"blocks.{layer}.{point}"
            if point == "attn.hook_z":
                send(self._head_outputs(layer, x - corrupted[name]))
            elif point == "hook_mlp_out" or (layer, point) == (0, "hook_resid_pre"):
                scale = 1 if point == "hook_mlp_out" else blend
                send(scale * (x.float() - corrupted[name]).flatten(0, 1)[None])
            if point == "hook_resid_pre":
                heads.update(self._projected(layer, receive(name).to(x.device), rows))
                if not self.graph.parallel:
                    return torch.zeros_like(x)  # Nothing may get round the edges.
            # No receiver reads the model's own stream, so it can stand for the MLP's input.
            return receive(name).view_as(x).to(x) if point.startswith("hook_resid") else None

        hooks: list[tuple[str, Any]] = [
            (f"blocks.{n}.{point}", partial(at, n, point)) for n, point in self._points
        ]
        hooks += [
            (name, lambda x, hook, part=name[-1]: heads[part].to(x))
            for name in self.needed[len(self.points) :]
        ]
        with keys_ungrouped(self.executor.model.hooked):
            self.executor.run(batch, hooks, cache=cache.fork())
        final = receive(self.final).view(rows, -1, self.cfg.d_model)
        return Outcome(final, changes.detach())

    def _head_outputs(self, layer: int, z: Heads) -> Changes:
        by_head = rearrange(z, "batch token head d_head -> head (batch token) d_head")
        outputs = by_head @ self._weights[f"blocks.{layer}.attn.W_O"]
        scale = getattr(self.cfg, "residual_multiplier", None) or 1
        return outputs if scale == 1 else scale * outputs

    def _projected(self, layer: int, inputs: Inputs, rows: int) -> dict[str, Heads]:
        """Each head's queries, keys and values, from an input of its own for each."""
        found = {}
        for part, own in zip("qkv", self._normed(layer, inputs).chunk(3), strict=True):
            matrix = self._weights[f"blocks.{layer}.attn.W_{part.upper()}"]
            bias = self._weights.get(f"blocks.{layer}.attn.b_{part.upper()}")
            # The heads of a group go through one matrix.
            out = own.to(matrix.dtype).view(len(matrix), -1, self.cfg.d_model) @ matrix
            out = out if bias is None else out + bias[:, None]
            by_head = out.view(self.cfg.n_heads, rows, -1, self.cfg.d_head)
            found[part] = by_head.movedim(0, 2).contiguous()
        return found

    def _normed(self, layer: int, inputs: Inputs) -> Inputs:
        """The norm before attention. TransformerLens's takes several passes over its input."""
        kind, shape = self.cfg.normalization_type, [self.cfg.d_model]
        if kind is None:
            return inputs
        found = (self._weights.get(f"blocks.{layer}.ln1.{name}") for name in "wb")
        gain, shift = (None if weight is None else weight.float() for weight in found)
        if kind.startswith("RMS"):
            return rms_norm(inputs, shape, gain, self.cfg.eps)
        return layer_norm(inputs, shape, gain, shift, self.cfg.eps)


class _Mix(torch.autograd.Function):
    """Append `new` to the changes so far, and give a stage's inputs: `base + block @ changes`.

    All stages share one buffer of changes, and one of their gradients. With `torch.cat`, each stage
    would keep a copy, and memory would grow with the square of the depth.
    """

    @staticmethod
    def forward(
        ctx: Any,
        changes: Changes,
        new: Changes,
        block: Float[Tensor, "receiver sender"],
        base: Float[Tensor, "token d_model"],
        against: Changes | None,
    ) -> tuple[Changes, Inputs]:
        count = block.shape[1]
        ctx.new = slice(count - len(new), count)
        changes[ctx.new] = new
        ctx.mark_dirty(changes)
        # `save_for_backward` would refuse a buffer that later stages append to.
        ctx.block = block.detach()
        ctx.sent = (changes if against is None else against).detach()[:count].flatten(1)
        inputs = torch.addmm(base.flatten(), block, changes[:count].flatten(1))
        return changes, inputs.view(len(block), *base.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Changes, Changes, Tensor, None, None]:
        of_changes, of_inputs = gradients[0], gradients[1].flatten(1)
        of_changes[: ctx.new.stop].flatten(1).addmm_(ctx.block.T, of_inputs)
        return of_changes, of_changes[ctx.new], of_inputs @ ctx.sent.T, None, None
