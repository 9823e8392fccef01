"""`capture`: run a task through a model, and keep the activations at some cells."""

import math
from collections.abc import Collection, Iterable, Sequence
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
from mechprobe.engine.reading import batch_columns, read_positions
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import PositionsLike
from mechprobe.locations.sites import hook_name, site_shape
from mechprobe.models.cache import Cache
from mechprobe.models.devices import dtype_name
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.results.activations import Activations
from mechprobe.tasks.task import Task

_MOST_SHOWN = 8
_CAPTURED = "activations"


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

    def work(number: int, batch: Batch, cache: Cache) -> None:
        if number in captured:
            _fill(captured[number], studies[number], batch, cache)
        else:
            studies[number].executor.run(batch, stop=max(studies[number].layers) + 1, cache=cache)

    passes = [
        Pass(s.executor, range(len(s.task)), partial(work, n), n in wanted, s.located.first_tokens)
        for n, s in enumerate(studies)
    ]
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


def _fill(acts: Activations, study: Study, batch: Batch, cache: Cache) -> None:
    """Run one batch on top of its cache, and write what it holds into `acts`."""
    examples, past, columns = batch.examples, cache.mask, batch_columns(study.located, batch)
    silent = {
        hook_name(site, layer): (s, n)
        for n, layer in enumerate(acts.layers)
        for s, site in enumerate(acts.sites)
    }
    patterns = {
        examples.index(example): pattern
        for example, pattern in zip(acts.shown, acts.attention, strict=True)
        if example in examples
    }

    def keep(point: str, x: Stream, hook: Any) -> None:
        kept = read_positions(x, columns).cpu()
        if not (finite := kept.isfinite().flatten(1).all(1)).all():
            raise MechprobeError(
                f"{study.task.where(examples[int(finite.int().argmin())])}: {point} is "
                "not finite. Check the edits, or set a wider dtype than "
                f"{dtype_name(acts.values.dtype)}."
            )
        s, n = silent.pop(point)
        acts.values[examples, s, n] = kept.to(acts.values.dtype)

    def attend(n: int, pattern: Float[Tensor, "batch head query key"], hook: Any) -> None:
        for row, kept in patterns.items():
            rows = read_positions(pattern[row, None].transpose(1, 2), columns[row, None])[0]
            kept[n] = rows.transpose(0, 1)[..., torch.cat([past[row], batch.mask[row]])]

    watchers = [(point, partial(keep, point)) for point in silent]
    if patterns:
        watchers += [
            (f"blocks.{layer}.attn.hook_pattern", partial(attend, n))
            for n, layer in enumerate(acts.layers)
        ]
    study.executor.run(batch, watchers, stop=max(acts.layers) + 1, cache=cache)
    if silent:
        raise MechprobeError(
            f"{next(iter(silent))} never fired in {study.model.name}. Choose other sites."
        )


def _shortest_per_label(setup: Setup, examples: Sequence[int]) -> list[int]:
    """Those that state their answer come first: the very shortest are often a writer's refusals."""
    task, labels = setup.task, setup.task.labels or [""] * len(setup.task)

    def rank(example: int) -> tuple[bool, int]:
        return not task.states_answer(example), len(setup.prompts.input_ids[example])

    members: dict[str, list[int]] = {}
    for example in examples:
        members.setdefault(labels[example], []).append(example)
    return [min(same, key=rank) for same in members.values()][:_MOST_SHOWN]
