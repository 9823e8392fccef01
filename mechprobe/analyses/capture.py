"""`capture`: run a task through a model, and keep the activations at some cells."""

import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.study import Edits, Scope, Setup, Study
from mechprobe.edits.edit import held_out
from mechprobe.engine.batches import Batch
from mechprobe.engine.executor import Stream
from mechprobe.engine.memory import allocate
from mechprobe.engine.prefix_cache import Pass, run_with_prefix_cache
from mechprobe.engine.reading import Reader, RowReader, batch_columns
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import PositionsLike
from mechprobe.locations.sites import hook_name, site_shape
from mechprobe.models.backend import Hooks
from mechprobe.models.cache import Cache
from mechprobe.models.devices import dtype_name
from mechprobe.models.fused import PatternReader, PatternRows
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.results.activations import Activations
from mechprobe.tasks.task import Task

_LEAST_CONTEXT = 6
_MOST_SHOWN = 8
_CAPTURED = "activations"
# From this many on, the tokens before the first that is read give the last layer only their keys.
_LEAST_UNREAD = 8


def capture(
    model: ModelSource,
    task: Task,
    sites: str | Iterable[str] | None = None,
    layers: int | str | Iterable[int] | None = None,
    positions: PositionsLike = None,
    edits: Edits = (),
    *,
    template: str | None = None,
    drop_unmatched: bool = False,
    batch_size: int | None = None,
    memory_gb: float = DEFAULT_MEMORY_GB,
    progress: bool = False,
) -> Activations:
    """Read the model's activations on every example of a task.

    Args:
        model: What `load_model` returns, or anything that it takes.
        task: One task.
        sites: From `resid_post`, `mlp_out` and `attn_out`, which are the default, and `resid_pre`.
            Or alone: `head_out`, each head's output, or `neuron`, the MLP's hidden activation.
        layers: A number, several, or text such as `"0-9,20"`. The default is every layer.
        positions: One or several of `"last"`; a span's mean, such as `"city"`, or its
            `"city:first"` or `"city:last"` token; and each token of the `"question"`, or `"all"`.
            The default is the question where the examples share one, and otherwise each span's
            last token and the prompt's.
        edits: Interventions, applied in order. The activations are those that they leave.
        template: For a question and evidence: the prompt, with `{evidence}` and then `{question}`.
        drop_unmatched: Leave out the examples that lack a span, instead of refusing them.
        batch_size: Examples per forward pass. The default goes by their length.
        memory_gb: Larger activations lie in a temporary file instead of memory.
        progress: Show progress on standard error.

    Returns:
        Activations, whose `values` are [example, site, layer, position, d_model]. For `head_out`
        the last axis is replaced by [head, d_head], and for `neuron` by [neuron].

    Raises:
        MechprobeError: The model lacks a site or layer, or a prompt lacks a position.

    Example:
        acts = mp.capture(model, task, "resid_post", layers=[12], positions=["answer", "last"])
        print(acts.values.shape)
    """
    runtime = Runtime(batch_size, memory_gb, progress)
    scope = Scope(sites, layers, positions, template=template, drop_unmatched=drop_unmatched)
    return activations_of(Study(load_model(model), task, edits, scope, runtime))


def activations_of(study: Study) -> Activations:
    """A study's activations, for an analysis's `run`. They are captured on first use.

    Returns:
        What `capture` returns.
    """
    if _CAPTURED not in study.done:
        capture_together([study], [0])
    return study.done[_CAPTURED]


@torch.no_grad()
def capture_together(studies: Sequence[Study], wanted: Collection[int]) -> None:
    """Capture the `wanted` among studies whose prompts begin alike. What they share runs once."""
    assert len(studies) == 1 or all(edit.same_across_tasks for edit in studies[0].edits)
    captured = {number: _blank(studies[number]) for number in wanted}

    sharing = [_sharing(study) for study in studies]

    def work(number: int, batch: Batch, cache: Cache) -> None:
        if number in captured:
            _fill(captured[number], studies[number], sharing[number], batch, cache)
        else:
            studies[number].executor.run(batch, stop=max(studies[number].layers) + 1, cache=cache)

    passes = []
    for n, study in enumerate(studies):
        own = study.located.first_tokens
        first = [min(own[i] for i in sharing[n].get(each, [each])) for each in range(len(own))]
        passes.append(Pass(study.executor, list(sharing[n]), partial(work, n), n in wanted, first))
    run_with_prefix_cache(passes, "Capturing")
    for number, activations in captured.items():
        studies[number].done[_CAPTURED] = activations


def activation_bytes(setup: Setup) -> int:
    """The size of a setup's activations."""
    return math.prod(_shape(setup)) * setup.cfg.dtype.itemsize


def attention_weights(setup: Setup) -> int:
    """At most how many attention weights are kept with them."""
    shown = min(len(set(setup.task.labels)) or 1, _MOST_SHOWN)
    rows = len(setup.layers) * setup.cfg.n_heads * len(setup.located.numbers)
    return shown * rows * max(setup.prompts.lengths)


def _shape(setup: Setup) -> tuple[int, ...]:
    return (len(setup.task), *setup.map_shape[:3], *site_shape(setup.sites[0], setup.cfg))


def _blank(study: Study) -> Activations:
    """A study's activations, with room for their values and attention."""
    task, prompts, located = study.task, study.prompts, study.located
    usable = held_out(task, study.edits)
    shown = _shortest_per_label(study, usable)
    rows = (len(study.layers), study.cfg.n_heads, len(located.numbers))
    return Activations(
        values=allocate(_shape(study), study.cfg.dtype, study.runtime.memory_gb),
        input_ids=prompts.input_ids,
        token_ranges=located.ranges.tolist(),
        targets=study.targets,
        is_test=study.is_test,
        digests=task.example_digests(),
        held_out=usable,
        shown=shown,
        shown_tokens=[prompts.pieces[example] for example in shown],
        attention=[torch.zeros(*rows, len(prompts.input_ids[i])).half() for i in shown],
        attributes=study.attributes(shown[0]) | study.at_positions(located),
        sites=study.sites,
        layers=study.layers,
        positions=located.numbers,
        tokens=located.tokens,
        roles=list(located.roles),
        labels=list(task.labels),
        groups=study.groups,
        rows=list(task.rows) if task.rows else None,
        excerpts=study.excerpts,
    )


def _sharing(study: Study) -> dict[int, list[int]]:
    """The examples that run, each with all that are read from its pass: those of the same prompt.

    An edit may tell them apart, so under one they share only the tokens that it treats alike.
    """
    executor, ends = study.executor, study.located.ranges[..., 1].amax(1).tolist()
    plain = executor.batching.pad and not executor.bindings
    alike: dict[Hashable, list[int]] = {}
    for example, ids in enumerate(study.prompts.input_ids):
        shares = plain or ends[example] <= executor.shareable[example]
        alike.setdefault(tuple(ids) if shares else example, []).append(example)
    return {max(same, key=executor.shareable.__getitem__): same for same in alike.values()}


def _fill(
    acts: Activations, study: Study, sharing: dict[int, list[int]], batch: Batch, cache: Cache
) -> None:
    """Run one batch on top of its cache, and write what it holds into `acts`.

    All that is read stays on the device until the batch has run, so that it is waited for once.
    """
    executor, top, device = study.executor, max(acts.layers), study.model.device
    examples = [example for leader in batch.examples for example in sharing[leader]]
    rows = [row for row, leader in enumerate(batch.examples) for _ in sharing[leader]]
    columns = batch_columns(study.located, replace(batch.rows(rows), examples=examples))
    keys = torch.cat([cache.mask, batch.mask], 1)
    values, places = acts.values, torch.tensor(examples)
    if device.type != "cpu":
        values = values.new_empty(len(examples), *values.shape[1:], device=device)
        places = torch.arange(len(examples), device=device)
    # By hook point, in the order of firing: each example's sum, which is finite if all of it is.
    sums: dict[str, Float[Tensor, " example"]] = {}
    shown = [examples.index(example) for example in acts.shown if example in examples]
    patterns = values.new_empty(len(shown), *acts.attention[0].shape[:-1], keys.shape[1]).float()
    silent = {
        hook_name(site, layer): (s, n)
        for n, layer in enumerate(acts.layers)
        for s, site in enumerate(acts.sites)
    }

    def watchers(layers: Collection[int], first: int) -> Hooks:
        """For a run of these layers, on the batch's tokens from the column `first` on."""
        read = Reader(columns - first, rows, batch.tokens.shape[1] - first)
        readers = [RowReader(columns[place] - first, rows[place]) for place in shown]

        def keep(point: str, x: Stream, hook: Any) -> None:
            (s, n), kept = silent.pop(point), read(x).to(values)
            values[:, s, n].index_copy_(0, places, kept)
            sums[point] = kept.flatten(1).sum(1, dtype=torch.float32)

        def attend(n: int, pattern: PatternRows, device: torch.device) -> None:
            for kept, reader in zip(patterns, readers, strict=True):
                kept[n] = reader(pattern, device)

        chosen = [n for n, layer in enumerate(acts.layers) if layer in layers]
        hooks: list[Any] = [(at, partial(keep, at)) for at, (_, n) in silent.items() if n in chosen]
        return hooks + [
            (f"blocks.{acts.layers[n]}.attn.hook_pattern", PatternReader(partial(attend, n)))
            for n in (chosen if shown else ())
        ]

    first = int(columns.min())
    if first >= _LEAST_UNREAD and executor.splits_layers:
        below = cache.fork()
        stream = executor.run(batch, watchers(range(top), 0), stop=top, cache=below)
        executor.keep_keys(batch.columns(slice(first)), top, stream[:, :first], cache)
        late, entering = batch.columns(slice(first, None)), (top, stream[:, first:])
        executor.run(late, watchers([top], first), entering=entering, stop=top + 1, cache=cache)
        cache.layers |= {layer: below.layers[layer] for layer in range(top)}
    else:
        executor.run(batch, watchers(acts.layers, 0), stop=top + 1, cache=cache)
    if silent:
        raise MechprobeError(
            f"{next(iter(silent))} never fired in {study.model.name}. Choose other sites."
        )
    _check_finite(study, examples, sums)
    if values is not acts.values:
        acts.values[examples] = values.cpu()
    for place, pattern in zip(shown, patterns.cpu(), strict=True):
        acts.attention[acts.shown.index(examples[place])][:] = pattern[..., keys[rows[place]]]


def _check_finite(study: Study, examples: list[int], sums: dict[str, Tensor]) -> None:
    for point, row in (~torch.stack(list(sums.values())).cpu().isfinite()).nonzero()[:1].tolist():
        raise MechprobeError(
            f"{study.task.where(examples[row])}: {list(sums)[point]} is not finite. Check the "
            f"edits, or set a wider dtype than {dtype_name(study.cfg.dtype)}."
        )


def _shortest_per_label(setup: Setup, examples: Sequence[int]) -> list[int]:
    """Those that state their answer come first: the very shortest are often a writer's refusals.

    Next come those with some tokens to attend to, before the first that is read.
    """
    task, labels = setup.task, setup.task.labels or [""] * len(setup.task)
    lengths, firsts = setup.prompts.lengths, setup.located.first_tokens

    def rank(example: int) -> tuple[bool, int, int]:
        lacking = max(0, _LEAST_CONTEXT - firsts[example])
        return not task.states_answer(example), lacking, lengths[example]

    members: dict[str, list[int]] = {}
    for example in examples:
        members.setdefault(labels[example], []).append(example)
    return [min(same, key=rank) for same in members.values()][:_MOST_SHOWN]
