"""Does the model use what it encodes? Erase it, a layer at a time, and watch the answer."""

import dataclasses
import itertools
import math
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.analysis import Analysis
from mechprobe.analyses.scoring import check_answered
from mechprobe.analyses.study import Edits, Setup, Study
from mechprobe.edits.edit import held_out
from mechprobe.edits.erase import Erase
from mechprobe.edits.leace import Amounts, Eraser, erasing, fit_erasers, split_point
from mechprobe.edits.selection import Selection
from mechprobe.engine.batches import Batch, make_batch
from mechprobe.engine.executor import Binding, Executor, Stream
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST, Positions
from mechprobe.locations.sites import hook_name
from mechprobe.models.backend import Hooks
from mechprobe.models.cache import Cache
from mechprobe.models.loading.load import ModelSource
from mechprobe.probes.estimate import v_information
from mechprobe.prompts.answers import Aliases, Ids, shared_opening
from mechprobe.prompts.positions import locate
from mechprobe.results.measures import Measure
from mechprobe.results.schema import Axis, label_bits
from mechprobe.stats.seeds import generator
from mechprobe.tasks.task import Task

_DEFAULT_LAYERS = 6


USED = Measure("used", "", "Fall in log2-probability, beyond the placebo's")
_MEASURES = (
    Measure("encoded", "bits", "Held at the last token", decimals=2),
    Measure("bits_left", "bits", "Left after erasure", decimals=2),
    Measure("effect", "", "Fall in log2-probability under erasure"),
    Measure("placebo_effect", "", "Fall in log2-probability under the placebo"),
)


def erasure(
    model: ModelSource,
    task: Task,
    erase: Erase,
    *,
    edits: Edits = (),
    template: str | None = None,
    drop_unmatched: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = False,
) -> xr.Dataset:
    """Erase the label at each of `erase`'s layers in turn, and measure the harm to the answer.

    With no layers, six are tried. `seed` fixes the placebo. The other options are as in `capture`.

    Returns:
        By `erased_layer`: `effect` and `placebo_effect`, the falls in the right answer's
        log2-probability, and `used`, their difference. `encoded` and `bits_left` are a probe's bits
        at the last token, before and after erasure.

    Raises:
        MechprobeError: The labels don't each have one answer of their own.

    Example:
        mp.erasure(model, task, mp.Erase(layers=[12], positions="last")).used
    """
    analysis = Erasure(erase=erase, template=template, drop_unmatched=drop_unmatched, seed=seed)
    return analysis(model, task, edits, batch_size, progress=progress)


@dataclass(frozen=True, kw_only=True)
class Erasure(Analysis):
    """`erasure` as a value, with that function's options."""

    erase: Erase

    maps_cells: ClassVar[bool] = False
    fits_probes: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.erase, Erase):
            raise MechprobeError(f"erase can't be {self.erase!r}. Give an Erase.")

    def positions_used(self) -> list[Positions]:
        return [self.erase.positions]

    def check_model(self, cfg: Any) -> None:
        self.erase.check(cfg)

    def check(self, setup: Setup) -> None:
        self.erase.check_prompts(setup.prompts)
        rival_answers(setup)

    def run(self, study: Study) -> xr.Dataset:
        task, erase, depth = study.task, self.erase, study.cfg.n_layers
        spread = np.linspace(0, depth - 1, _DEFAULT_LAYERS).round().astype(int).tolist()
        layers, test = (
            list(erase.layers or dict.fromkeys(spread)),
            held_out(task, [*study.edits, erase]),
        )
        log2, states = _erased(study, erase, layers, test, self.seed)
        intact, erased, placebo = log2.unbind(1)
        used = torch.full((len(task), len(layers)), torch.nan, dtype=torch.float64)
        used[test] = placebo - erased
        groups = study.groups and [study.groups[example] for example in test]
        read = v_information(states, task.select(test).labels, groups=groups, seed=self.seed)
        values = {
            "encoded": read.bits[0],
            "encoded_low": read.low[0],
            "encoded_high": read.high[0],
            "bits_left": read.bits[1],
            "effect": (intact - erased).mean(0),
            "placebo_effect": (intact - placebo).mean(0),
        }
        ends = study.under([erase]).at_positions(locate(study.prompts, LAST))["edited"]
        about = {key: getattr(erase, key) for key in ("site", "positions", "onward", "seed")}
        about |= {"n_layers": depth, "held_out": len(test), "intact": float(intact.mean())}
        return self.result(
            study,
            USED,
            used,
            [Axis("erased_layer", layers)],
            values=values,
            measures=_MEASURES,
            erasure=about | {"reaches_last": bool(ends[0])},
            max_bits=label_bits(task.labels),
            warnings=list(erase.warnings(study.model, task)),
        )


def rival_answers(setup: Setup) -> tuple[list[Aliases], list[int]]:
    """The labels' distinct answers, and which of them is right for each example."""
    task, answers = setup.task, setup.answers.own
    check_answered(setup, range(len(task)), answers)
    by_label: dict[str, Aliases] = {}
    for example, (label, answer) in enumerate(zip(task.labels, answers, strict=True)):
        if by_label.setdefault(label, answer)[0] not in answer:
            raise MechprobeError(
                f'{task.where(example)}: the label "{label}" has another answer in an earlier '
                "example. Erasure weighs the labels' answers against each other: give each one."
            )
    rivals = list(dict.fromkeys(by_label.values()))
    if len(rivals) < 2:
        raise MechprobeError(
            f'Every label of "{task.name}" has the same answer, so erasing the label can\'t change '
            "which is right. Give the labels different answers, or leave erasure out."
        )
    for short, long in itertools.permutations([aliases[0] for aliases in rivals], 2):
        if long[: len(short)] == short:
            texts = (repr(setup.tokenizer.decode(answer).strip()) for answer in (short, long))
            raise MechprobeError(
                f'In "{task.name}", the answer {" is the start of ".join(texts)}, so it is always '
                "the likelier. Put another alias first, or end each answer with a full stop."
            )
    return rivals, [rivals.index(by_label[label]) for label in task.labels]


@torch.no_grad()
def _erased(
    study: Study, erase: Erase, layers: list[int], test: list[int], seed: int
) -> tuple[Float[Tensor, "example 3 layer"], Float[Tensor, "example 2 layer d_model"]]:
    """What erasing each of these layers does to the `test` examples.

    It gives the right answer's log2-probability when intact, erased and under the placebo; and the
    last token's activation before and after erasure.
    """
    executor, task, depth = study.executor, study.task, study.cfg.n_layers
    answers, right = rival_answers(study)
    rivals = [alias for aliases in answers for alias in aliases]
    chains = [range(layer, depth if erase.onward else layer + 1) for layer in layers]
    fitted = fit_erasers(
        executor, erase.site, chains, erase.positions, sorted(erase.fitted_on(task))
    )
    placebos = [{n: _turned(e, seed, n) for n, e in erasers.items()} for erasers in fitted]
    signs = torch.from_numpy(generator(seed, "placebo signs").choice([-1.0, 1.0], len(task)))

    scores = torch.zeros(len(task), 3, len(layers), len(rivals), dtype=torch.float64)
    states = torch.zeros(len(task), 2, len(layers), executor.model.cfg.d_model)

    def work(examples: list[int]) -> None:
        batch = make_batch(executor.prompts, examples, left=True)
        batch = dataclasses.replace(batch, opening=len(shared_opening(rivals)))
        trial = _Trial(executor, erase, batch, rivals, layers)
        scores[examples, 0] = trial.run(None, 0)[:, None]
        states[examples, 0] = torch.stack([trial.last_token[layer] for layer in layers], 1)
        for n, layer in enumerate(layers):
            real, placebo = _paired(erase.site, fitted[n], placebos[n], signs)
            scores[examples, 1, n] = trial.run(real, layer)
            states[examples, 1, n] = trial.last_token[layer]
            scores[examples, 2, n] = trial.run(placebo, layer)

    executor.each_batch("Erasing", work, test, scale=2)
    if not scores.isfinite().all():
        raise MechprobeError("Under erasure the logits are not finite. Set a wider dtype.")
    by_answer = scores.split(list(map(len, answers)), -1)
    scores = torch.stack([aliases.logsumexp(-1) for aliases in by_answer], -1)
    log2 = scores.log_softmax(-1)[test, ..., [right[example] for example in test]] / math.log(2)
    return log2, states[test]


def _turned(eraser: Eraser, seed: int, layer: int) -> Eraser:
    """The eraser with random orthonormal directions in place of the label's."""
    drawn = generator(seed, f"placebo {layer}").normal(size=eraser.directions.mT.shape)
    directions = torch.linalg.qr(torch.from_numpy(drawn)).Q.mT
    return dataclasses.replace(eraser, directions=directions.to(eraser.directions))


def _paired(
    site: str,
    erasers: dict[int, Eraser],
    placebos: dict[int, Eraser],
    signs: Float[Tensor, " example"],
) -> tuple[Binding, Binding]:
    """An erasure, and a placebo that then moves each token as far as the erasure did.

    The placebo can't measure for itself: it leaves the label in, so in later layers it would find
    more to remove than the erasure does. The amounts follow the label, so each example gets a
    random sign. Without it, a lucky direction would help or harm every example alike.
    """
    record: deque[Amounts] = deque()

    def measure(eraser: Eraser, x: Stream, batch: Batch) -> Amounts:
        record.append(eraser.amounts(x, batch))
        return record[-1]

    def replay(eraser: Eraser, x: Stream, batch: Batch) -> Amounts:
        amounts = record.popleft()
        return amounts * signs[batch.examples, None, None].to(amounts)

    return erasing(site, erasers, measure), erasing(site, placebos, replay)


class _Trial:
    """One batch, scored again and again. The first run is intact, and the others start from it."""

    def __init__(
        self,
        executor: Executor,
        erase: Erase,
        batch: Batch,
        rivals: list[Ids],
        layers: list[int],
    ) -> None:
        self.executor, self.site, self.rivals, self.layers = executor, erase.site, rivals, layers
        self.cache = Cache.empty(len(batch.examples))
        if cut := split_point(executor, Selection.of(executor.prompts, erase.positions), batch):
            executor.run(batch.columns(slice(cut)), cache=self.cache)
        self.prompt = batch.columns(slice(cut, None))
        self.entering: dict[tuple[Ids, int], Stream] = {}
        self.last_token: dict[int, Float[Tensor, "batch d_model"]] = {}

    def run(self, binding: Binding | None, start: int) -> Float[Tensor, "batch rival"]:
        """Each whole answer's log-probability, under a change that begins at layer `start`."""
        under = self.executor if binding is None else self.executor.under(binding)

        def keep_last(layer: int, x: Stream, hook: Any) -> None:
            self.last_token[layer] = x[:, -1].to("cpu", torch.float32, copy=True)

        def keep_entering(key: tuple[Ids, int], x: Stream, hook: Any) -> None:
            self.entering[key] = x.clone()

        def forward(part: Ids, batch: Batch, cache: Cache, watchers: Hooks = ()) -> Stream:
            if binding is None:
                watchers = [*watchers] + [
                    (hook_name("resid_post", layer - 1), partial(keep_entering, (part, layer)))
                    for layer in self.layers
                    if layer
                ]
            entering = (start, self.entering[part, start]) if start else None
            return under.run(batch, watchers, entering=entering, cache=cache)

        cache, size = self.cache.fork(), len(self.prompt.examples)
        watchers = [(hook_name(self.site, n), partial(keep_last, n)) for n in self.layers]
        last = self.prompt.last
        first = under.logits(forward((), self.prompt, cache, watchers), self.prompt, last)
        totals = first.log_softmax(-1)[:, [answer[0] for answer in self.rivals]].cpu().double()
        for r, answer in enumerate(self.rivals):
            if len(answer) > 1:
                batch = self.prompt.then(torch.tensor([answer[:-1]] * size))
                logits = under.logits(forward(answer, batch, cache.fork()), batch, batch.mask)
                following = torch.tensor(answer[1:] * size, device=logits.device)[:, None]
                totals[:, r] += (
                    logits.log_softmax(-1).gather(1, following).view(size, -1).sum(1).cpu()
                )
        return totals
