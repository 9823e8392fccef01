"""`dose_response`: what steering does to the answer, and to all else, at each strength."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.arguments import as_indices
from mechprobe.edits.steer import Steer, as_strength
from mechprobe.engine.batches import make_batch
from mechprobe.engine.executor import Executor
from mechprobe.engine.metrics import LogitDiff, last_tokens
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, format_positions
from mechprobe.models.loading.load import ModelSource
from mechprobe.prompts.answers import Contrast, alias_ids, answer_ids, contrast
from mechprobe.results.measures import Measure
from mechprobe.results.schema import Axis
from mechprobe.stats.intervals import interval
from mechprobe.stats.seeds import generator
from mechprobe.tasks.task import Task

LogProbabilities = Float[Tensor, "batch d_vocab"]

_STRENGTHS = (-2, -1, -0.5, 0, 0.5, 1, 2)
_CHANGE = Measure("logit_diff", "nats", "Change in logit difference", two_sided=True)
_DAMAGE = (
    Measure("kl", "nats", "Damage to other tokens", subtracts=True),
    Measure("unrelated_kl", "nats", "Damage on unrelated prompts", subtracts=True),
)


def dose_response(
    model: ModelSource,
    task: Task,
    steer: Steer,
    strengths: Iterable[float] = _STRENGTHS,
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
    analysis = DoseResponse(
        steer=steer,
        strengths=strengths,
        answer=answer,
        rival=rival,
        random=random,
        unrelated=unrelated,
        template=template,
        drop_unmatched=drop_unmatched,
        seed=seed,
    )
    return analysis(model, task, edits, batch_size, progress=progress)


@dataclass(frozen=True, kw_only=True)
class DoseResponse(Analysis):
    """`dose_response` as a value, with that function's options."""

    steer: Steer
    strengths: Any = _STRENGTHS
    answer: str | int | None = None
    rival: str | int | None = None
    random: int = 5
    unrelated: Task | None = None

    maps_cells: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.steer, Steer):
            raise MechprobeError(f"steer can't be a {type(self.steer).__name__}. Give a Steer.")
        listed = self.strengths if isinstance(self.strengths, Iterable) else [self.strengths]
        vars(self).update(strengths=sorted({as_strength(level) for level in listed}))
        if not any(self.strengths):
            raise MechprobeError("strengths has none but 0. Give some, such as [-1, 0, 1].")
        _random_like(self.steer.vector, self.random, self.seed)

    @property
    def name(self) -> str:
        return "dose_response"

    def positions_used(self) -> list[Positions]:
        return [self.steer.positions]

    def check_model(self, cfg: Any) -> None:
        self.steer.check(cfg)

    def check(self, setup: Setup) -> None:
        self.steer.check_prompts(setup.prompts)
        _contrasts(setup, self.answer, self.rival)

    def cost(self, setup: Setup) -> Cost:
        once = super().cost(setup)
        return once._replace(tokens=once.tokens * len(self.strengths) * (1 + self.random))

    def run(self, study: Study) -> xr.Dataset:
        steer, contrasts = self.steer, _contrasts(study, self.answer, self.rival)
        doses = [
            Steer(
                steer.site, steer.layers, v, positions=steer.positions, strength=steer.strength * s
            )
            for v in [steer.vector, *_random_like(steer.vector, self.random, self.seed)]
            for s in self.strengths
        ]
        by_vector = (1 + self.random, -1)
        change, kl = _steered(study, doses, LogitDiff(contrasts)).unflatten(1, by_vector).unbind(-1)
        damage = {"kl": (kl, study.groups)}
        if self.unrelated is not None:
            scope = dataclasses.replace(self, template=None)
            aside = Study(study.model, self.unrelated, study.edits, scope, study.runtime)
            steer.check_prompts(aside.prompts)
            kl = _steered(aside, doses, None).unflatten(1, by_vector)[..., 1]
            damage["unrelated_kl"] = kl, aside.groups

        values, random = {}, {_CHANGE.name: change[:, 1:].mean(0)}
        for name, (scores, groups) in damage.items():
            mean, low, high = interval(scores, groups)
            values |= {name: mean[0], f"{name}_low": low[0].clamp(min=0), f"{name}_high": high[0]}
            random[name] = mean[1:]
        result = self.result(
            study,
            _CHANGE,
            change[:, 0],
            [Axis("strength", self.strengths)],
            values=values,
            measures=_DAMAGE,
            steer=steer.describe()["name"],
            positions=format_positions(steer.positions),
            norm=float(steer.vector.norm()) * abs(steer.strength),
            answer="" if self.answer is None else str(self.answer),
            rival="" if self.rival is None else str(self.rival),
            notes=_cancelling(contrasts),
        )
        dims = ("random", "strength")
        result = result.assign({f"random_{name}": (dims, v.numpy()) for name, v in random.items()})
        return result.assign_coords(random=range(self.random))


def _random_like(
    vector: Float[Tensor, " d_model"], count: int, seed: int
) -> Float[Tensor, "random d_model"]:
    if not isinstance(count, int | np.integer) or count < 0:
        raise MechprobeError(f"random can't be {count!r}. Give a count of vectors, 0 or more.")
    if not vector.any():
        raise MechprobeError("The steering vector is all zeros. Take it from another cell.")
    drawn = torch.from_numpy(generator(seed, "steering").standard_normal((count, len(vector))))
    return (drawn * vector.norm() / drawn.norm(dim=1, keepdim=True)).float()


def _contrasts(study: Setup, answer: str | int | None, rival: str | int | None) -> list[Contrast]:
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
    study: Study, doses: Sequence[Steer], metric: LogitDiff | None
) -> Float[Tensor, "example dose 2"]:
    """Each dose's change in the metric, if there is one, and the divergence of its next token."""
    intact, head = study.executor, Unembedding(study.executor)
    steered = [intact.under(dose.bind(intact)) if dose.strength else None for dose in doses]
    # The layers before the first that is steered run once for all doses.
    first = min(doses[0].layers or [0]) * (study.cfg.positional_embedding_type != "shortformer")
    stacked = torch.zeros(len(study.task), len(doses), 2, dtype=torch.float64)
    appended = dict(enumerate(metric.appended)) if metric else {}

    def work(examples: list[int]) -> None:
        batch, rows = make_batch(study.prompts, examples, appended=appended), torch.tensor(examples)
        entering = (first, intact.run(batch, stop=first)) if first else None

        def predict(executor: Executor) -> tuple[Tensor | int, LogProbabilities]:
            stream = executor.run(batch, entering=entering)
            log_p = executor.logits(stream, batch, batch.last).cpu().double().log_softmax(-1)
            if metric is None:
                return 0, log_p
            score = metric(head, last_tokens(stream, batch, metric.width), batch, rows)
            return score, _merged(log_p, metric.tokens[rows])

        before, usual = predict(intact)
        for dose, executor in enumerate(steered):
            after, log_p = predict(executor) if executor else (before, usual)
            stacked[rows, dose, 0] = torch.as_tensor(after - before).double()
            stacked[rows, dose, 1] = (usual.exp() * (usual - log_p)).sum(1).clamp(min=0)

    intact.each_batch("Steering", work, appended=appended)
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
