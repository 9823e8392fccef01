"""The executor: a model under edits, on one task's prompts."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from jaxtyping import Bool, Float
from torch import Tensor

from mechprobe.engine.batches import Batch, Batching, for_each_batch
from mechprobe.models.backend import Hooks
from mechprobe.models.cache import Cache
from mechprobe.models.model import Model
from mechprobe.prompts.encode import Prompts

Stream = Float[Tensor, "batch token d_model"]

Binding = Callable[[Batch], Hooks]


@dataclass(frozen=True)
class Executor:
    """A model under edits, on one task's prompts.

    `shareable` is, per example, how many leading tokens the prefix cache may serve: those that the
    edits treat as they do in any other prompt that begins alike.
    """

    model: Model
    prompts: Prompts
    batching: Batching
    shareable: Sequence[int]
    bindings: tuple[Binding, ...] = ()

    def under(self, binding: Binding, shareable: Sequence[int] | None = None) -> "Executor":
        """The same, with one more edit after the others. By default it shares no prefix."""
        limits = list(map(min, self.shareable, shareable or [0] * len(self.shareable)))
        return dataclasses.replace(self, shareable=limits, bindings=(*self.bindings, binding))

    def hooks(self, batch: Batch) -> Hooks:
        """The edits' hooks for a batch, in order."""
        return [hook for binding in self.bindings for hook in binding(batch)]

    def run(
        self,
        batch: Batch,
        watchers: Hooks = (),
        *,
        entering: tuple[int, Stream] | None = None,
        stop: int | None = None,
        cache: Cache | None = None,
    ) -> Stream:
        """Run a batch, from its tokens or from the stream `entering` a layer.

        `watchers` see what the edits leave. A batch that is padded on the left needs a `cache`.
        """
        start, inputs = entering or (None, batch.tokens)
        hooks = [*self.hooks(batch), *watchers]
        return self.model.run(inputs, hooks, start=start, stop=stop, cache=cache, mask=batch.mask)

    @property
    def splits_layers(self) -> bool:
        """Whether layers and tokens may run apart. A user's hook may need to see them all."""
        return self.batching.pad and self.model.cfg.positional_embedding_type != "shortformer"

    def keep_keys(
        self, batch: Batch, layer: int, stream: Stream, cache: Cache, watchers: Hooks = ()
    ) -> None:
        """Add these tokens to one layer's cache, for a last layer that isn't read there."""
        hooks, mask = [*self.hooks(batch), *watchers], batch.mask
        self.model.run(
            stream, hooks, start=layer, stop=layer + 1, cache=cache, mask=mask, keys_only=True
        )

    def logits(
        self, stream: Stream, batch: Batch, scored: Bool[Tensor, "batch token"]
    ) -> Float[Tensor, "scored d_vocab"]:
        """The head at the scored tokens alone, row after row, under any edits that act on it."""
        alone = batch.singly(scored)
        return self.model.logits(stream[scored.to(stream.device)][:, None], self.hooks(alone))[:, 0]

    def each_batch(
        self,
        description: str,
        work: Callable[[list[int]], None],
        examples: Iterable[int] | None = None,
        scale: int = 1,
        appended: Mapping[int, Sequence[int]] = {},
    ) -> None:
        """Call `work` on batches of these examples, or of all."""
        chosen = range(len(self.prompts.task)) if examples is None else examples
        for_each_batch(
            self.prompts, chosen, self.batching, description, work, scale=scale, appended=appended
        )
