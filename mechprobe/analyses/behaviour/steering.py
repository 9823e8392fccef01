"""`dose_response`: what steering does to the answer, and to all else, at each strength."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.analyses.study import Edits, Scope, Study
from mechprobe.arguments import as_indices
from mechprobe.edits.steer import Steer, as_strength
from mechprobe.engine.batches import make_batch
from mechprobe.engine.runtime import Runtime
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import format_positions
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.prompts.answers import Contrast, alias_ids, answer_ids, contrast
from mechprobe.results.schema import versions, with_attributes
from mechprobe.stats.intervals import interval
from mechprobe.stats.seeds import generator
from mechprobe.tasks.task import Task

LogProbabilities = Float[Tensor, "batch d_vocab"]
# From the intact and the steered predictions of some examples to each one's scores.
_Compare = Callable[[list[int], LogProbabilities, LogProbabilities], Float[Tensor, "batch score"]]


def dose_response(
    model: ModelSource,
    task: Task,
    steer: Steer,
    strengths: Iterable[float] = (-2, -1, -0.5, 0, 0.5, 1, 2),
    *,
    answer: str | int | None = None,
    rival: str | int | None = None,
    random: int = 5,
    unrelated: Task | None = None,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Measure how steering at each strength changes the logit difference, and what it damages.

    Args:
        steer: The edit to try. Each of `strengths` multiplies what it adds.
        answer: With `rival`, the two answers to weigh after every prompt, as text or as a token's
            id. The default is each example's own.
        random: How many random vectors of the same norm to try beside it.
        unrelated: Prompts that steering should leave alone.
        edits: Applied first, with and without steering. `template`, `drop_unmatched` and
            `batch_size` are as in `capture`.
        seed: Fixes the random vectors.

    Returns:
        By `strength`: `logit_diff`, the mean change in the answer's logit less the rival's, with
        `low` and `high`; and `kl`, the divergence KL(intact, steered) of the next token, in which
        the two answers count as one outcome. With `unrelated`, `unrelated_kl` is that of their next
        token. All are in nats. Each divergence has a `_low` and a `_high`, and each measure has a
        `random_` twin, by `random` vector. `pointwise` holds each example's change.

    Raises:
        MechprobeError: An example lacks an answer or a rival, or the two can't be told apart.

    Example:
        probe = mp.fit_probes(model, task, sites="resid_post", layers=[12], positions="last").at()
        old, new = probe.labels[:2]
        steer = mp.Steer("resid_post", layers=[12], vector=probe.mean_difference(old, new))
        curve = mp.dose_response(model, task.select(range(6)), steer, answer=new, rival=old)
    """
    if not isinstance(steer, Steer):
        raise MechprobeError(f"steer can't be a {type(steer).__name__}. Give a Steer.")
    listed = strengths if isinstance(strengths, Iterable) else [strengths]
    levels = sorted({as_strength(level) for level in listed})
    if not any(levels):
        raise MechprobeError("strengths has none but 0. Give some, such as [-1, 0, 1].")
    vectors = [steer.vector, *_random_like(steer.vector, random, seed)]
    doses = [
        Steer(steer.site, steer.layers, v, positions=steer.positions, strength=steer.strength * s)
        for v in vectors
        for s in levels
    ]
    loaded, runtime = load_model(model), Runtime(batch_size, progress=progress)
    steer.check(loaded.cfg)

    def study_of(prompts: Task, scope: Scope) -> Study:
        study = Study(loaded, scope.matched(prompts, [steer]), edits, scope, runtime)
        steer.check_prompts(study.prompts)
        return study

    study = study_of(task, Scope(template=template, drop_unmatched=drop_unmatched))
    aside = None if unrelated is None else study_of(unrelated, Scope(drop_unmatched=drop_unmatched))
    contrasts = _contrasts(study, answer, rival)
    tokens = torch.tensor([(each.first, each.second) for each in contrasts])

    def weigh(examples: list[int], intact: LogProbabilities, steered: LogProbabilities) -> Tensor:
        pair = tokens[examples].to(intact.device)
        first, second = (steered.gather(1, pair) - intact.gather(1, pair)).T
        return torch.stack([first - second, _kl(_merged(intact, pair), _merged(steered, pair))], 1)

    scores = _steered(study, doses, [each.shared for each in contrasts], weigh)
    change, damage = scores.unflatten(1, (len(vectors), -1)).unbind(-1)
    variables = _measure("logit_diff", change, study) | _measure("kl", damage, study)
    if aside is not None:
        scores = _steered(aside, doses, [()] * len(aside.task), lambda _, p, q: _kl(p, q)[:, None])
        variables |= _measure(
            "unrelated_kl", scores.unflatten(1, (len(vectors), -1))[..., 0], aside
        )
    variables["pointwise"] = (("example", "strength"), change[:, 0].numpy())
    coords = {"strength": levels, "random": range(len(vectors) - 1), "example": range(len(change))}
    about = study.attributes()
    own = {
        "analysis": "dose_response",
        "steer": steer.describe()["name"],
        "positions": format_positions(steer.positions),
        "norm": float(steer.vector.norm()) * abs(steer.strength),
        "answer": "" if answer is None else str(answer),
        "rival": "" if rival is None else str(rival),
        "notes": _cancelling(contrasts),
        "seed": seed,
        "versions": versions(),
    }
    return with_attributes(xr.Dataset(variables, coords), **about | own)


def _random_like(
    vector: Float[Tensor, " d_model"], count: int, seed: int
) -> Float[Tensor, "random d_model"]:
    if not isinstance(count, int | np.integer) or count < 0:
        raise MechprobeError(f"random can't be {count!r}. Give a count of vectors, 0 or more.")
    if not vector.any():
        raise MechprobeError("The steering vector is all zeros. Take it from another cell.")
    drawn = torch.from_numpy(generator(seed, "steering").standard_normal((count, len(vector))))
    return (drawn * vector.norm() / drawn.norm(dim=1, keepdim=True)).float()


def _contrasts(study: Study, answer: str | int | None, rival: str | int | None) -> list[Contrast]:
    """Where each example's answer and rival part."""
    task, using = study.task, (study.tokenizer, study.cfg)

    def ids(option: str, given: str | int) -> list[list[int]]:
        if isinstance(given, str) and study.prompts.endings and study.tokenizer is not None:
            return alias_ids(study.prompts, [[given]] * len(task), *using)
        (token,) = as_indices(option, [given])  # type: ignore[list-item]
        if not 0 <= token < study.cfg.d_vocab:
            raise MechprobeError(f"{option} can't be {token}. Give text, or a token's id.")
        return [[token]] * len(task)

    rivals = task.rivals
    if (answer is None) != (rival is None) or (rival is None and not rivals):
        raise MechprobeError(
            'Steering is measured between two answers. Give both, as in answer="true", '
            f'rival="false", or read "{task.name}" with an answer and a rival for each example.'
        )
    firsts = answer_ids(study.prompts, *using) if answer is None else ids("answer", answer)
    seconds = alias_ids(study.prompts, rivals, *using) if rival is None else ids("rival", rival)
    found = list(map(contrast, firsts, seconds))
    if None in found:
        raise MechprobeError(
            f"{task.where(found.index(None))}: the answer or its rival is missing, or one is the "
            "start of the other. Give two that differ at some token."
        )
    return [each for each in found if each is not None]


def _cancelling(contrasts: Sequence[Contrast]) -> list[str]:
    pairs = {(each.first, each.second) for each in contrasts}
    if not any(pair[::-1] in pairs for pair in pairs):
        return []
    return [
        "One example's answer is another's rival, so a push towards either cancels in the mean. "
        "Give answer= and rival= to weigh the same two after every prompt."
    ]


@torch.no_grad()
def _steered(
    study: Study, doses: Sequence[Steer], replies: Sequence[Sequence[int]], compare: _Compare
) -> Float[Tensor, "example dose score"]:
    """Compare each dose's next token, after the `replies`, with the intact model's."""
    intact = study.executor
    steered = [intact.under(dose.bind(intact)) if dose.strength else None for dose in doses]
    # The layers before the first that is steered run once for all doses.
    first = min(doses[0].layers or [0]) * (study.cfg.positional_embedding_type != "shortformer")
    scores: dict[int, Tensor] = {}

    def work(examples: list[int]) -> None:
        batch = make_batch(study.prompts, examples, replies=replies)
        entering = (first, intact.run(batch, stop=first)) if first else None

        def predict(executor: Any) -> LogProbabilities:
            stream = executor.run(batch, entering=entering)
            return executor.logits(stream, batch, batch.last).cpu().double().log_softmax(-1)

        usual = predict(intact)
        found = [compare(examples, usual, predict(each) if each else usual) for each in steered]
        scores.update(zip(examples, torch.stack(found, 1), strict=True))

    # A pass for each length of reply, since some edits are never shown padding.
    for length in sorted(set(map(len, replies))):
        intact.each_batch("Steering", work, (i for i, r in enumerate(replies) if len(r) == length))
    stacked = torch.stack([scores[example] for example in range(len(replies))])
    for example, dose, _ in (~stacked.isfinite()).nonzero()[:1].tolist():
        raise MechprobeError(
            f"{study.task.where(example)}: the logits are not finite at a strength of "
            f"{doses[dose].strength:g}. Steer less strongly, or set a wider dtype."
        )
    return stacked


def _merged(log_p: LogProbabilities, pair: Int[Tensor, "batch 2"]) -> LogProbabilities:
    """The two tokens share their probability evenly, so that a move between them costs nothing."""
    half = log_p.gather(1, pair).logsumexp(1, keepdim=True) - np.log(2)
    return log_p.scatter(1, pair, half.expand_as(pair))


def _kl(intact: LogProbabilities, steered: LogProbabilities) -> Float[Tensor, " batch"]:
    return (intact.exp() * (intact - steered)).sum(1).clamp(min=0)


def _measure(
    name: str, scores: Float[Tensor, "example vector strength"], study: Study
) -> dict[str, Any]:
    """The mean and its interval for the first vector, and the means for the random ones."""
    mean, low, high = interval(scores, study.groups)
    prefix = "" if name == "logit_diff" else f"{name}_"
    return {
        name: ("strength", mean[0].numpy()),
        f"{prefix}low": ("strength", (low.clamp(min=0) if prefix else low)[0].numpy()),
        f"{prefix}high": ("strength", high[0].numpy()),
        f"random_{name}": (("random", "strength"), mean[1:].numpy()),
    }
