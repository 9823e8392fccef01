"""From the `metric` that a user names to one that scores some rows."""

from collections.abc import Sequence

from mechprobe.analyses.study import Setup
from mechprobe.arguments import choose
from mechprobe.engine.metrics import (
    Divergence,
    Function,
    LogitDiff,
    LogProb,
    Metric,
    MetricFunction,
    ProbDiff,
)
from mechprobe.errors import MechprobeError
from mechprobe.prompts.answers import Aliases, contrast, shared_opening
from mechprobe.results.measures import STANDARD, Measure
from mechprobe.results.schema import INFERENCE

METRICS = ("logit_diff", "prob_diff", "log_prob", "kl")
MetricLike = str | MetricFunction | None

# The names that a user's function can't give to a result's variable.
_TAKEN = {*STANDARD, *INFERENCE, "total", "pointwise", "label", "group", "row", "token", "role"}
_TAKEN |= {"site", "layer", "position", "head", "neuron", "pair", "example", "source", "strength"}


def check_metric(metric: MetricLike) -> None:
    """Refuse what is neither a metric's name nor a function."""
    if metric is not None and not callable(metric):
        choose("metric", metric, METRICS)


def needs_answers(metric: MetricLike) -> bool:
    """Whether it reads the answers. The others read the whole prediction."""
    return metric != "kl" and not callable(metric)


def make_metric(
    metric: MetricLike,
    setup: Setup,
    examples: Sequence[int],
    answers: Sequence[Aliases],
    rivals: Sequence[Aliases],
    others: Sequence[int] | None = None,
) -> Metric:
    """Each row is scored as one of `examples`: its answer against its rival, or that of `others`.

    The default is `logit_diff`, or `log_prob` where there are no rivals.
    """
    task = setup.task
    if not needs_answers(metric):
        shared = [shared_opening((*a, *r)) for a, r in zip(answers, rivals, strict=True)]
        if callable(metric):
            return Function(metric, _name_of(metric), shared, examples, task.where)
        return Divergence(shared)
    check_answered(setup, examples, answers)
    if metric == "log_prob" or (metric is None and not any(rivals)):
        return LogProb(answers)
    if lacking := sorted({i for i, rival in zip(examples, rivals, strict=True) if not rival}):
        remedy = "Give every example one, or none" if any(rivals) else "Give --rival, or log_prob"
        raise MechprobeError(f"{task.where_all(lacking)}: the example has no rival. {remedy}.")
    contrasts = list(map(contrast, answers, rivals))
    if bad := [row for row, each in enumerate(contrasts) if each is None]:
        where = task.where_all(
            sorted({side[row] for side in (examples, others or examples) for row in bad})
        )
        raise MechprobeError(f"{where}: {never_part(setup, answers[bad[0]], rivals[bad[0]])}")
    return (ProbDiff if metric == "prob_diff" else LogitDiff)(list(filter(None, contrasts)))


def check_answered(setup: Setup, examples: Sequence[int], answers: Sequence[Aliases]) -> None:
    """Refuse the examples that have no answer."""
    if lacking := sorted({i for i, answer in zip(examples, answers, strict=True) if not answer}):
        raise MechprobeError(
            f"{setup.task.where_all(lacking)}: the example has no answer. Give every example one, "
            "in the answer column: what the model should say after its prompt."
        )


def never_part(setup: Setup, answer: Aliases, rival: Aliases) -> str:
    """Why two answers have no logit difference, and what to do about it."""
    both = next((a, r) for a in answer for r in rival if a[: len(r)] == r[: len(a)])
    short, long = (
        repr(setup.tokenizer.decode(ids).strip()) if setup.task.has_text else ids[0]
        for ids in sorted(both, key=len)
    )
    if both[0] == both[1]:
        return (
            f"the two answers that are weighed against each other are the same, {short}, so there "
            "is no logit difference. Choose two that differ."
        )
    return (
        f"the answer {short} is the start of {long}, so no token tells them apart. "
        "Add another alias, or end each answer with a full stop."
    )


def change_in(metric: Metric, definition: str = "") -> Measure:
    """The measure of a change in this metric, which takes its name."""
    own = metric.measure
    title = own.title if own.title == own.name else own.title[0].lower() + own.title[1:]
    return Measure(own.name, own.unit, f"Change in {title}", True, definition=definition)


def opening_notes(metric: Metric, rows: str) -> list[str]:
    """Where tokens follow the prompt, the reader must know what `last` is."""
    if not (count := len(metric.rows[[bool(more) for more in metric.appended]].unique())):
        return []
    why = "the answer has several tokens" if type(metric) is LogProb else "the answers begin alike"
    return [
        f"In {count:,} of {len(metric.shared):,} {rows} {why}. Those tokens are appended, and the "
        "prompt's last token stands for each one at which the answer is scored."
    ]


def _name_of(function: MetricFunction) -> str:
    name = getattr(function, "__name__", "")
    return name if name.isidentifier() and name not in _TAKEN else "metric"
