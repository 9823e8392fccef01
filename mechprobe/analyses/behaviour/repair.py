"""`fit_adapter`: train a tiny adapter on a frozen model, to give a task's answers under edits."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from mechprobe.analyses.behaviour.accuracy import DEFAULT_NEW_TOKENS, check_scorable, scored_replies
from mechprobe.analyses.scoring import check_answered
from mechprobe.analyses.study import Scope, Study
from mechprobe.arguments import as_indices
from mechprobe.edits.adapter import Adapter, initial_weights
from mechprobe.edits.edit import Edit, apply_edits, as_edits, unseen
from mechprobe.edits.selection import Selection, edit_positions
from mechprobe.edits.skip import Skip
from mechprobe.engine.batches import Batch, make_batch
from mechprobe.engine.executor import Executor, Stream
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError, within_memory
from mechprobe.locations.positions import PositionsLike
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.probes import splits
from mechprobe.progress import progress_bar
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import effective_groups

_TEXT_BATCH = 4


class _Lesson(NamedTuple):
    """A batch with its answers after it, run as far as the adapter."""

    batch: Batch
    stream: Stream
    scored: Bool[Tensor, "batch token"]
    targets: Int[Tensor, " answer_token"]


def fit_adapter(
    model: ModelSource,
    task: Task,
    edits: Edit | Iterable[Edit] = (),
    layer: int | None = None,
    hidden: int = 2,
    *,
    positions: PositionsLike = None,
    steps: int | None = None,
    learning_rate: float = 0.01,
    holdout: float | None = None,
    batch_size: int | None = None,
    template: str | None = None,
    seed: int = 0,
    progress: bool = False,
) -> Adapter:
    """Train an adapter with Adam, and score it. Use it as `edits=[*edits, adapter]`.

    The defaults differ for a task of token ids, whose facts are memorised and so can't be held out:
    1,500 steps on all the examples. For text they are 100 steps on 4 examples each.

    Args:
        model: What `load_model` returns, or anything that it takes. It is not changed.
        task: One task, with an answer for every example.
        edits: The interventions to repair.
        layer: The adapter follows this layer. The default is the last whose `mlp_out` is skipped.
        hidden: Its hidden units.
        positions: The tokens that it acts on, as in `Skip`.
        steps: Steps of training.
        learning_rate: Adam's.
        holdout: The share of examples to score on and not train on: by default 0.2 for text.
        batch_size: Examples per step.
        template: The prompt, with `{evidence}` and then `{question}` in it.
        seed: Fixes the split, the order and the first weights.
        progress: Show progress on standard error.

    Returns:
        The adapter, which is an edit. Its `scores` give the accuracy before and after.

    Raises:
        MechprobeError: The task has no answers, no layer is named or skipped, or memory runs out.

    Example:
        adapter = mp.fit_adapter(model, task, [mp.Skip("mlp_out", 10)], steps=2)
    """
    model = load_model(model)
    edits = as_edits(edits, model.cfg)
    study = Study(model, task, (), Scope(template=template), Runtime())
    prompts = study.prompts
    check_scorable(prompts, model.cfg, DEFAULT_NEW_TOKENS)
    check_answered(study, range(len(task)), study.answers.own)
    answers = [list(aliases[0]) for aliases in study.answers.own]
    memorised = not task.has_text
    if not memorised and model.tokenizer.eos_token_id is not None:
        # Or a reply would run on, until it had named every answer.
        answers = [[*answer, model.tokenizer.eos_token_id] for answer in answers]
    steps = (1500 if memorised else 100) if steps is None else steps
    batch_size = (len(task) if memorised else _TEXT_BATCH) if batch_size is None else batch_size
    holdout = (0 if memorised else 0.2) if holdout is None else holdout
    for option, value in {"hidden": hidden, "steps": steps, "batch_size": batch_size}.items():
        if as_indices(option, [value])[0] < 1:
            raise MechprobeError(f"{option} can't be {value}. Give 1 or more.")
    if not learning_rate > 0:
        raise MechprobeError(f"learning_rate can't be {learning_rate}. Give more than 0.")
    layer = _last_skipped(edits, model.cfg.n_layers) if layer is None else layer
    weights = initial_weights(model.cfg.d_model, hidden, seed)
    adapter = Adapter(
        as_indices("layer", [layer])[0], *weights, positions=edit_positions(positions)
    )
    adapter.check(model.cfg)
    adapter.check_prompts(prompts)
    train = test = list(range(len(task)))
    if holdout:
        labels = task.labels or [""] * len(task)
        train, test = (
            rows.tolist()
            for rows in splits.holdout(labels, effective_groups(task)[0], seed, holdout)
        )
        test = sorted(set(test).intersection(unseen(task, edits)))
        if not test:
            raise MechprobeError("The edits are fitted on every held-out example. Raise holdout.")

    executor = apply_edits(model, prompts, edits, Runtime(progress=progress))
    order = splits.generator(seed, "adapter order").permutation(train).tolist()
    groups = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]
    _train(adapter, executor, answers, groups, steps, learning_rate)
    right = "follows * (1 - hedges)"
    before, after = (
        float(scored_replies(under, study.answers, test, DEFAULT_NEW_TOKENS).eval(right).mean())
        for under in (executor, executor.under(adapter.bind(executor), adapter.shareable(prompts)))
    )
    training = {
        "model": model.name,
        "model_revision": model.revision,
        "task": task.name,
        "task_digest": task.digest(),
        "examples": train,
        "example_digests": task.select(train).example_digests(),
        "edits": [edit.describe()["name"] for edit in edits],
        "steps": steps,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
    }
    scores = {"before": before, "after": after, "examples": len(test), "held_out": bool(holdout)}
    return dataclasses.replace(adapter, training=training, scores=scores)


def _last_skipped(edits: Sequence[Edit], depth: int) -> int:
    skips = [edit for edit in edits if isinstance(edit, Skip) and edit.site == "mlp_out"]
    if not skips and depth > 1:
        raise MechprobeError(
            "No edit skips mlp_out, so the adapter has no place to stand. Give it one with layer=."
        )
    return max((max(skip.layers or [depth - 1]) for skip in skips), default=0)


@within_memory("train the adapter", "Lower batch_size, or put the adapter after a later layer")
@torch.inference_mode(False)
@torch.enable_grad()
def _train(
    adapter: Adapter,
    executor: Executor,
    answers: Sequence[Sequence[int]],
    groups: Sequence[list[int]],
    steps: int,
    learning_rate: float,
) -> None:
    """Train the adapter's weights in place, on each group of examples in turn."""
    model, weights = executor.model, list(adapter.weights.values())
    lessons = [_lessons(executor, adapter.layer, answers, group) for group in groups[:steps]]
    selection = Selection.of(executor.prompts, adapter.positions).in_prompts()
    optimiser = torch.optim.Adam([weight.requires_grad_() for weight in weights], learning_rate)
    with progress_bar("Training the adapter", steps, executor.batching.progress) as advance:
        for step in range(steps):
            optimiser.zero_grad()
            parts = lessons[step % len(lessons)]
            for batch, stream, scored, targets in parts:
                stream = adapter.on(stream, selection.touched(batch))
                if adapter.layer + 1 < model.cfg.n_layers:
                    stream = executor.run(batch, entering=(adapter.layer + 1, stream))
                logits = executor.logits(stream, batch, scored)
                loss = cross_entropy(logits, targets.to(logits.device), reduction="sum")
                # Naming the inputs keeps gradients off the model's own weights.
                (loss / sum(len(part.targets) for part in parts)).backward(inputs=weights)
            optimiser.step()
            advance(1)
    for weight in weights:
        weight.requires_grad_(False).grad = None
    if not all(weight.isfinite().all() for weight in weights):
        raise MechprobeError("The adapter's training diverged. Lower learning_rate.")


@torch.no_grad()
def _lessons(
    executor: Executor, layer: int, answers: Sequence[Sequence[int]], examples: list[int]
) -> list[_Lesson]:
    prompts, lessons = executor.prompts, []
    appended = {example: answers[example][:-1] for example in examples}
    # With no padding allowed, each example goes alone, since answers differ in length.
    for chosen in [examples] if executor.batching.pad else [[example] for example in examples]:
        batch = make_batch(prompts, chosen, appended=appended)
        lengths = torch.tensor([[len(prompts.input_ids[example])] for example in chosen])
        scored = batch.mask & (batch.index >= lengths - 1)
        targets = torch.tensor([token for example in chosen for token in answers[example]])
        lessons.append(_Lesson(batch, executor.run(batch, stop=layer + 1), scored, targets))
    return lessons
