"""Refusing what would give a wrong circuit, or a meaningless one."""

from collections.abc import Sequence
from typing import Any

import torch

from mechprobe.analyses.circuits.recording import PerPair, Recording
from mechprobe.analyses.circuits.runner import Runner
from mechprobe.errors import MechprobeError, is_out_of_memory
from mechprobe.models.checks.trial import relative_error, tolerance

_NEEDS = (
    "That takes a stream which is the plain sum of the heads' and MLPs' outputs, and heads that "
    "read it through one norm, as in GPT-2, Pythia and LLaMA. Use patch, which takes any design."
)


def check_design(cfg: Any) -> None:
    """Refuse, by its configuration, a design that has no exact edges."""
    olmo = str(getattr(cfg, "original_architecture", "")).startswith(("Olmo2", "Olmo3"))
    if olmo or getattr(cfg, "use_normalization_before_and_after", False):
        raise _inexact(cfg, "it puts the sum of a layer's heads through a norm")
    if cfg.positional_embedding_type == "shortformer":
        raise _inexact(cfg, "it adds positions inside every layer")


@torch.no_grad()
def check_exact(runner: Runner, pair: int) -> None:
    """All edges must give the clean run; and with none into heads, those must not change."""
    study, graph, plan = runner.study, runner.graph, runner.plan
    most = tolerance(study.cfg.dtype)
    if absent := sorted(set(runner.model.needed) - set(study.model.hook_points)):
        raise _inexact(study.cfg, f"TransformerLens gives it no {absent[0]}")

    def work(recording: Recording) -> None:
        real = recording.batch.mask.to(study.model.device)
        try:
            whole, changes = recording.run(torch.ones(graph.size))
        except (RuntimeError, KeyError) as failure:
            if is_out_of_memory(failure):
                raise
            raise _inexact(study.cfg, "its heads can't be given inputs of their own") from failure
        error = relative_error([(whole[real], recording.final.to(whole)[real])])
        if error > most and (study.edits or study.model.left_hooks):
            raise MechprobeError(
                f"Under its edits or hooks, {study.model.name} with all of its edges is off by "
                f"{error:.1%}. A circuit takes those that act on heads or MLPs, or add the same to "
                "the stream of both prompts. Leave out any other."
            )
        if error > most:
            raise _inexact(study.cfg, f"with all of its edges, its output is off by {error:.1%}")
        if pair not in plan.unequal:
            parts = [torch.full([s.size], float(len(s.receivers) == 1)) for s in graph.stages]
            heads = [name.startswith("a") for name in graph.senders]
            left = recording.run(torch.cat(parts)).changes[heads][:, real.flatten()]
            if left.abs().max() > most * changes[:, real.flatten()].abs().max() + 1e-6:
                raise _inexact(study.cfg, "its heads ignore the inputs that hooks give them")

    runner.each([pair], work)


def check_contrast(runner: Runner, pairs: Sequence[int], total: PerPair) -> None:
    """Faithfulness is a share of the mean `total`, so that must stand clear of zero."""
    if not (plan := runner.plan).tells_apart(pairs, total):
        raise MechprobeError(
            f"{runner.study.model.name} doesn't tell apart the pairs of task "
            f'"{plan.setup.task.name}": '
            f"between their two prompts, {plan.metric.measure.name} differs by {total.mean():z.2g} "
            f"on average over {len(pairs):,}, which is too little or could be chance. So there is "
            "no behaviour for a circuit to explain. Check the answers with accuracy, or use more "
            "pairs or a larger model."
        )


def _inexact(cfg: Any, reason: str) -> MechprobeError:
    return MechprobeError(f"{cfg.model_name} can't be split exactly into edges: {reason}. {_NEEDS}")
