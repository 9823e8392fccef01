"""`dose_response`: what steering does to the answer, and to all else, at each strength."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.analysis import Analysis, Cost
from mechprobe.analyses.behaviour.answering import reply_text
from mechprobe.analyses.scoring import (
    MetricLike,
    change_in,
    check_metric,
    make_metric,
    needs_answers,
    opening_notes,
)
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.arguments import as_count, as_indices
from mechprobe.edits.selection import Selection
from mechprobe.edits.steer import Steer, as_strength
from mechprobe.engine.batches import make_batch
from mechprobe.engine.decode import decode
from mechprobe.engine.executor import Executor
from mechprobe.engine.metrics import Divergence, Metric, last_tokens
from mechprobe.engine.unembedding import Unembedding
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import Positions, format_positions
from mechprobe.models.loading.load import ModelSource
from mechprobe.prompts.answers import Answers, Ids
from mechprobe.results.measures import Measure
from mechprobe.results.schema import Axis, as_column
from mechprobe.stats.intervals import interval
from mechprobe.stats.seeds import generator
from mechprobe.tasks.task import Task

LogProbabilities = Float[Tensor, "batch d_vocab"]

_STRENGTHS = (-2, -1, -0.5, 0, 0.5, 1, 2)
_SHOWN_REPLIES, _SHOWN_TOKENS = 3, 32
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
    metric: MetricLike = None,
    random: int = 5,
    unrelated: Task | None = None,
    replies: int = _SHOWN_REPLIES,
    max_new_tokens: int = _SHOWN_TOKENS,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Measure how steering at each strength changes a metric of the answer, and what it damages.

    Args:
        steer: The edit to try. Each of `strengths` multiplies what it adds.
        answer: With `rival`, the two answers to weigh after every prompt, as text or as a token's
            id. The default is each example's own.
        metric: As in `patch`. `kl` is measured from the prediction with no steering, and is the
            default where there are no answers.
        random: How many random vectors of the same norm to try beside it.
        unrelated: Prompts that steering should leave alone.
        replies: For so many evenly spaced examples, the report shows a greedy reply of up to
            `max_new_tokens` at each strength, beside that under the first random vector.
        edits: Applied first, with and without steering. `template`, `drop_unmatched` and
            `batch_size` are as in `capture`.
        seed: Fixes the random vectors.

    Returns:
        By `strength`: the metric's mean change under its own name, such as `logit_diff`, with
        `low` and `high`; and under any other metric `kl`,
        the divergence KL(intact, steered) of the next token, in which
        the two answers count as one outcome. With `unrelated`, `unrelated_kl` is that of their next
        token. All are in nats. Each divergence has a `_low` and a `_high`, and each measure has a
        `random_` twin, by `random` vector. `pointwise` holds each example's change, and
        `replies_steered` and `replies_random` the replies.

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
        metric=metric,
        random=random,
        unrelated=unrelated,
        replies=replies,
        max_new_tokens=max_new_tokens,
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
    metric: MetricLike = None
    random: int = 5
    unrelated: Task | None = None
    replies: int = _SHOWN_REPLIES
    max_new_tokens: int = _SHOWN_TOKENS

    maps_cells: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.steer, Steer):
            raise MechprobeError(f"steer can't be a {type(self.steer).__name__}. Give a Steer.")
        check_metric(self.metric)
        listed = self.strengths if isinstance(self.strengths, Iterable) else [self.strengths]
        vars(self).update(strengths=sorted({as_strength(level) for level in listed}))
        if not any(self.strengths):
            raise MechprobeError("strengths has none but 0. Give some, such as [-1, 0, 1].")
        _random_like(self.steer.vector, self.random, self.seed)
        vars(self).update(
            replies=as_count("replies", self.replies, 0),
            max_new_tokens=as_count("max_new_tokens", self.max_new_tokens),
        )

    @property
    def writes_replies(self) -> bool:
        return True

    @property
    def name(self) -> str:
        return "dose_response"

    def positions_used(self) -> list[Positions]:
        return [self.steer.positions]

    def check_model(self, cfg: Any) -> None:
        self.steer.check(cfg)

    def check(self, setup: Setup) -> None:
        self.steer.check_prompts(setup.prompts)
        self._weighed(setup)

    def cost(self, setup: Setup) -> Cost:
        once = super().cost(setup)
        return once._replace(tokens=once.tokens * len(self.strengths) * (1 + self.random))

    def run(self, study: Study) -> xr.Dataset:
        steer, (answers, metric) = self.steer, self._weighed(study)
        doses = [
            Steer(
                steer.site, steer.layers, v, positions=steer.positions, strength=steer.strength * s
            )
            for v in [steer.vector, *_random_like(steer.vector, self.random, self.seed)]
            for s in self.strengths
        ]
        by_vector = (1 + self.random, -1)
        change, kl = _steered(study, doses, metric).unflatten(1, by_vector).unbind(-1)
        score = change_in(metric)
        damage = {} if score.name == "kl" else {"kl": (kl, study.groups)}
        if self.unrelated is not None:
            scope = dataclasses.replace(self, template=None)
            aside = Study(study.model, self.unrelated, study.edits, scope, study.runtime)
            steer.check_prompts(aside.prompts)
            kl = _steered(aside, doses, Divergence([()] * len(aside.task))).unflatten(1, by_vector)[
                ..., 1
            ]
            damage["unrelated_kl"] = kl, aside.groups

        values, random = dict[str, Tensor](), {score.name: change[:, 1:].mean(0)}
        for name, (scores, groups) in damage.items():
            mean, low, high = interval(scores, groups)
            values |= {name: mean[0], f"{name}_low": low[0].clamp(min=0), f"{name}_high": high[0]}
            random[name] = mean[1:]
        result = self.result(
            study,
            score,
            change[:, 0],
            [Axis("strength", self.strengths)],
            values=values,
            measures=[measure for measure in _DAMAGE if measure.name in damage],
            steer=steer.describe()["name"],
            positions=format_positions(steer.positions),
            norm=float(steer.vector.norm()) * abs(steer.strength),
            answer="" if self.answer is None else str(self.answer),
            rival="" if self.rival is None else str(self.rival),
            join=answers.join,
            notes=[*answers.notes, *opening_notes(metric, "examples"), *_cancelling(answers)],
            warnings=_too_late(study, steer),
        )
        dims = ("random", "strength")
        result = result.assign({f"random_{name}": (dims, v.numpy()) for name, v in random.items()})
        return result.assign(self._replies(study, doses)).assign_coords(random=range(self.random))

    def _replies(self, study: Study, doses: Sequence[Steer]) -> dict[str, Any]:
        """Some examples' replies, by strength: under the vector, and under the first random one."""
        task, intact = study.task, study.executor
        if not (count := min(self.replies, len(task)) * task.has_text):
            return {}
        examples = [len(task) * number // count for number in range(count)]

        @cache
        def written(dose: Steer | None) -> list[str]:
            under = (
                intact.under(dose.bind(intact), dose.shareable(study.prompts)) if dose else intact
            )
            ids = decode(under, examples, self.max_new_tokens)
            return [reply_text(study.tokenizer, ids[example]) for example in examples]

        found: dict[str, Any] = {
            "replies_prompt": ("asked", as_column(list(map(task.text_of, examples))))
        }
        each = len(self.strengths)
        for name, own in (("steered", doses[:each]), ("random", doses[each : 2 * each])):
            if texts := [as_column(written(dose if dose.strength else None)) for dose in own]:
                found[f"replies_{name}"] = (("asked", "strength"), np.stack(texts, 1))
        return found

    def _weighed(self, setup: Setup) -> tuple[Answers, Metric]:
        """The answers that steering is measured by, and their metric."""
        given = [_checked(option, getattr(self, option), setup) for option in ("answer", "rival")]
        answers = setup.answers if given == [None, None] else setup.encode_answers(given)
        metric = "kl" if self.metric is None and not any(answers.own) else self.metric
        if needs_answers(metric) and not any(answers.own):
            raise MechprobeError(
                'Steering is measured by an answer. Give one, as in answer="true", rival="false", '
                f'or read "{setup.task.name}" with an answer and a rival for each example.'
            )
        examples = range(len(setup.task))
        return answers, make_metric(metric, setup, examples, answers.own, answers.rivals)


def _random_like(
    vector: Float[Tensor, " d_model"], count: int, seed: int
) -> Float[Tensor, "random d_model"]:
    if not isinstance(count, int | np.integer) or count < 0:
        raise MechprobeError(f"random can't be {count!r}. Give a count of vectors, 0 or more.")
    if not vector.any():
        raise MechprobeError("The steering vector is all zeros. Take it from another cell.")
    drawn = torch.from_numpy(generator(seed, "steering").standard_normal((count, len(vector))))
    return (drawn * vector.norm() / drawn.norm(dim=1, keepdim=True)).float()


def _checked(option: str, given: str | int | None, setup: Setup) -> str | int | None:
    if given is None or (isinstance(given, str) and setup.task.has_text):
        return given
    (token,) = as_indices(option, [given])  # type: ignore[list-item]
    if not 0 <= token < setup.cfg.d_vocab:
        raise MechprobeError(f"{option} can't be {token}. Give text, or a token's id.")
    return token


def _too_late(setup: Setup, steer: Steer) -> list[str]:
    if Selection.of(setup.prompts, steer.positions).reaches(setup.prompts):
        return []
    return [
        "The reply's first token is predicted before steering at the reply begins, so its numbers "
        'show nothing. Read the replies, or steer at "last,reply".'
    ]


def _cancelling(answers: Answers) -> list[str]:
    pairs = {(own, rival) for own, rival in zip(answers.own, answers.rivals, strict=True) if rival}
    if not any(pair[::-1] in pairs for pair in pairs):
        return []
    return [
        "One example's answer is another's rival, so a push towards either cancels in the mean. "
        "Give answer= and rival= to weigh the same two after every prompt."
    ]


@torch.no_grad()
def _steered(
    study: Study, doses: Sequence[Steer], metric: Metric
) -> Float[Tensor, "example dose 2"]:
    """Each dose's change in the metric, and the divergence of the first token that it scores."""
    intact, head = study.executor, Unembedding(study.executor)
    steered = [intact.under(dose.bind(intact)) if dose.strength else None for dose in doses]
    # The layers before the first that is steered run once for all doses.
    first = min(doses[0].layers or [0]) * (study.cfg.positional_embedding_type != "shortformer")
    before = torch.zeros(len(metric.rows))
    changes, damage = torch.zeros(2, len(metric.rows), len(doses), dtype=torch.float64)

    def work(run_of: dict[int, int], examples: list[int]) -> None:
        runs = torch.tensor([run_of[example] for example in examples])
        appended = {example: metric.appended[run_of[example]] for example in examples}
        batch = make_batch(study.prompts, examples, appended=appended)
        entering = (first, intact.run(batch, stop=first)) if first else None
        places = [[len(study.prompts.input_ids[i]) + len(metric.shared[i]) - 1] for i in examples]

        def predict(executor: Executor) -> tuple[Tensor, LogProbabilities]:
            stream = executor.run(batch, entering=entering)
            logits = executor.logits(stream, batch, batch.index == torch.tensor(places))
            ends = last_tokens(stream, batch, metric.width)
            if executor is intact:
                metric.refer(runs, ends)
            log_p = _merged(
                logits.cpu().double().log_softmax(-1), [metric.weighed[i] for i in examples]
            )
            return metric(head, ends, batch, runs), log_p

        before[runs], usual = predict(intact)
        for dose, executor in enumerate(steered):
            after, log_p = predict(executor) if executor else (before[runs], usual)
            changes[runs, dose] = (after - before[runs]).double()
            damage[runs, dose] = (usual.exp() * (usual - log_p)).sum(1).clamp(min=0)

    for run_of in metric.rounds(range(len(study.task))):
        appended = {example: metric.appended[run] for example, run in run_of.items()}
        intact.each_batch("Steering", partial(work, run_of), run_of, appended=appended)
    firsts = torch.searchsorted(metric.rows, torch.arange(len(study.task)))
    stacked = torch.stack(
        [metric.change(before, changes, torch.arange(len(before))), damage[firsts]], -1
    )
    for example, dose, _ in (~stacked.isfinite()).nonzero()[:1].tolist():
        raise MechprobeError(
            f"{study.task.where(example)}: the logits are not finite at a strength of "
            f"{doses[dose].strength:g}. Steer less strongly, or set a wider dtype."
        )
    return stacked


def _merged(log_p: LogProbabilities, weighed: Sequence[Ids]) -> LogProbabilities:
    """A row's weighed tokens share their probability evenly, so a move among them costs nothing."""
    for row, tokens in zip(log_p, map(list, weighed), strict=True):
        if tokens:
            row[tokens] = row[tokens].logsumexp(0) - np.log(len(tokens))
    return log_p
