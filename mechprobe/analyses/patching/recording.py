"""A recording: what some prompts left in the model, kept so that parts of them can run again.

Everything is aligned at the right, so that column -1 is where the answer is read.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.memory import allocate
from mechprobe.engine.metrics import Rows
from mechprobe.errors import MechprobeError, is_out_of_memory
from mechprobe.locations.sites import STREAM, hook_name, site_shape
from mechprobe.models.cache import Cache

Activation = Float[Tensor, "batch token *feature"]


class Text(NamedTuple):
    """An example's prompt, followed by the tokens that its metric appends."""

    example: int
    appended: tuple[int, ...]


def in_slices(count: int, size: Callable[[int], int], work: Callable[[slice], None]) -> None:
    """Call `work` on slices of `size(start)` items, and on halves of one that doesn't fit."""
    start, fitting = 0, count
    while start < count:
        taken = max(1, min(size(start), fitting, count - start))
        try:
            work(slice(start, start + taken))
            start += taken
        except (RuntimeError, MemoryError) as error:
            if taken == 1 or not is_out_of_memory(error):
                raise
            fitting = taken // 2


def needs_whole_passes(cfg: Any, accepts_padding: bool) -> bool:
    """A user's hook may index tokens or carry state between layers, so it must see them all."""
    return not accepts_padding or cfg.positional_embedding_type == "shortformer"


def recorded_bytes(cfg: Any, sites: Sequence[str], layers: int, length: int, window: int) -> int:
    """At most what a recording holds of one text."""
    keys = 2 * cfg.n_layers * length * (cfg.n_key_value_heads or cfg.n_heads) * cfg.d_head
    at_sites = layers * sum(math.prod(site_shape(site, cfg)) for site in sites)
    return (keys + (at_sites + (cfg.n_layers + 1) * cfg.d_model) * window) * cfg.dtype.itemsize


class Recording:
    """Each text's keys and values, and its activations over its last `window` tokens.

    `values` goes by site and layer. The stream of layer -1 is the embeddings. On a CPU, a
    recording that needs more than `memory` bytes lies in a temporary file.
    """

    def __init__(
        self,
        executor: Executor,
        texts: Sequence[Text],
        sites: Sequence[str],
        layers: Sequence[int],
        window: int,
        memory: float,
        advance: Callable[[float], None],
    ) -> None:
        self.executor, self.sites, self.layers, self.window = executor, sites, layers, window
        self.cfg, prompts = executor.model.cfg, executor.prompts
        self.whole = needs_whole_passes(self.cfg, executor.batching.pad)
        ids = [torch.tensor([*prompts.input_ids[i], *more]) for i, more in texts]
        self.examples = [text.example for text in texts]
        self.lengths = torch.tensor(list(map(len, ids)))
        self._tokens = pad_sequence(ids, batch_first=True, padding_side="left")
        self._origins = torch.tensor([prompts.origins[i] for i in self.examples])
        self.values: dict[tuple[str, int], Activation] = {}
        self._keys: dict[tuple[int, int], Activation] = {}
        size = recorded_bytes(self.cfg, sites, len(layers), self._tokens.shape[1], window)
        spills = len(texts) * size > memory and executor.model.device.type == "cpu"
        numbers = len(texts) * size // self.cfg.dtype.itemsize if spills else 0
        self._file = allocate([numbers], self.cfg.dtype, 0)
        self._record_all(advance)

    @property
    def final(self) -> Float[Tensor, "text token d_model"]:
        """The last layer's stream."""
        return self.values[STREAM, self.cfg.n_layers - 1]

    def batch(self, texts: Rows, tokens: int) -> Batch:
        """These texts' last tokens."""
        index = self.lengths[texts, None] + torch.arange(-tokens, 0)
        examples = [self.examples[text] for text in texts.tolist()]
        position = index - self._origins[texts, None]
        return Batch(examples, self._tokens[texts, -tokens:], index >= 0, index, position, math.inf)

    def cache(self, texts: Rows, tokens: int, layers: Sequence[int]) -> Cache:
        """What comes before those tokens, in these layers."""
        longest = int(self.lengths[texts].max())
        past = slice(-longest, -tokens)
        cache = Cache(torch.arange(-longest, -tokens) >= -self.lengths[texts, None])
        for layer in layers if longest > tokens else ():
            keys, values = (self._keys[layer, kind][texts, past] for kind in range(2))
            cache.layers[layer] = keys, values
        return cache

    def _zeros(self, like: Activation, shape: torch.Size) -> Activation:
        if shape.numel() > len(self._file) or like.dtype != self._file.dtype:
            return like.new_zeros(shape)
        taken, self._file = self._file[: shape.numel()], self._file[shape.numel() :]
        return taken.view(shape)

    def _record_all(self, advance: Callable[[float], None]) -> None:
        lengths, order = self.lengths.sort(descending=True, stable=True)
        batching = self.executor.batching

        def size(start: int) -> int:
            longest = int(lengths[start])
            alike = lengths[start:] >= longest * (1 if self.whole else 0.85)
            return min(batching.size or batching.tokens // longest, int(alike.sum()))

        def work(part: slice) -> None:
            self._record(order[part])
            advance(int(lengths[part].sum()))

        in_slices(len(order), size, work)

    def _record(self, texts: Rows) -> None:
        executor, depth = self.executor, self.cfg.n_layers
        batch = self.batch(texts, int(self.lengths[texts].max()))
        silent = set(itertools.product(self.sites, self.layers)) | {(STREAM, depth - 1)}
        if not self.whole:
            silent |= {(STREAM, layer - 1) for layer in self.layers}

        def store(into: dict[Any, Activation], key: Any, width: int, x: Activation) -> None:
            if key not in into:
                into[key] = self._zeros(x, torch.Size([len(self.examples), width, *x.shape[2:]]))
            into[key][texts, -x.shape[1] :] = x[:, -width:]

        def keep(point: tuple[str, int], x: Activation, hook: Any = None) -> None:
            store(self.values, point, self.window, x)
            silent.discard(point)

        def new_cache() -> Cache | None:
            return None if self.whole else Cache.empty(len(texts))

        if (STREAM, -1) in silent:
            keep((STREAM, -1), executor.run(batch, stop=0, cache=new_cache()))
        cache = new_cache()
        executor.run(batch, [(hook_name(*at), partial(keep, at)) for at in silent], cache=cache)
        if silent:
            raise MechprobeError(
                f"{hook_name(*min(silent))} never fired in {executor.model.name}. "
                "Choose other sites."
            )
        for layer in range(min(self.layers), depth) if cache else ():
            for kind, heads in enumerate(cache.layers.pop(layer) if cache else ()):
                store(self._keys, (layer, kind), self._tokens.shape[1], heads)
