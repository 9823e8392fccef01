"""Match probes with a test: its labels, its cells, and the examples that overlap with training."""

import dataclasses
import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechprobe.analyses.probing.examples import rare_notes
from mechprobe.analyses.transfer.frozen import Probes
from mechprobe.arguments import format_indices
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST
from mechprobe.prompts.encode import Prompts
from mechprobe.results.activations import Activations
from mechprobe.results.schema import NAMED_ROLES
from mechprobe.tasks.task import Task
from mechprobe.tasks.twins import effective_groups
from mechprobe.text import visible

# In place of a fold's number. A new example is scored by the probe that was fitted on all folds.
# One that overlaps with several folds is scored by none.
NEW, LEFT_OUT = -1, -2

# The names that mechprobe gives to groups. Each task numbers its own, so equal ones mean nothing.
_AUTOMATIC = re.compile(r"(twins|like|row)-\d+(-test)?|\(example \d+ alone\)")

Folds = Int[np.ndarray, " example"]


class Indices(NamedTuple):
    """Some places along each axis of a map."""

    sites: list[int]
    layers: list[int]
    positions: list[int]


class Match(NamedTuple):
    """Probes and a test. The cells that they share lie at `fitted` and at `tested`.

    `folds` gives each example the fold whose probe scores it, or else NEW or LEFT_OUT.
    """

    probes: Probes
    acts: Activations
    fitted: Indices
    tested: Indices
    folds: Folds
    notes: list[str]

    @property
    def out_of_fold(self) -> float:
        """The share of the scored examples that a fold's probe scores."""
        return float((self.folds[self.folds != LEFT_OUT] != NEW).mean())

    @property
    def scored_labels(self) -> list[str]:
        """The labels of the examples that some probe scores."""
        return [self.acts.labels[example] for example in np.flatnonzero(self.folds != LEFT_OUT)]

    @property
    def warnings(self) -> list[str]:
        """Those of both sides, and of taking probes to another model."""
        both = [*self.acts.attributes["warnings"], *self.probes.attributes["warnings"]]
        return [*other_model(self.probes.attributes, self.acts.attributes), *both]


def match_test(probes: Probes, acts: Activations, match_groups: bool) -> Match:
    """Refuse activations that the probes can't score. Otherwise find which probe scores what."""
    source, name = probes.attributes["task"], acts.attributes["task"]
    check_width(probes, acts.attributes["model"], acts.by_cell.shape[4:])
    rare = probes.attributes.get("rare_labels", {})
    check_labels_known(source, probes.labels, probes.stacked.numeric, name, acts, rare)
    unknown = Counter(acts.labels[i] for i in acts.held_out if rare and acts.labels[i] in rare)
    known = [i for i in acts.held_out if not unknown or acts.labels[i] not in unknown]
    acts = dataclasses.replace(acts, held_out=known)
    fitted, tested = _shared_cells(probes, acts)
    repeats = _repeats(probes, acts, fitted, tested)
    question = acts.attributes["question"]
    folds = _scoring_folds(probes, repeats, acts.groups, question, acts.held_out, match_groups)
    if (folds == LEFT_OUT).all():
        raise MechprobeError(
            f'Every probe has seen every example of "{name}", or its group. '
            "Test on other examples, or fit with groups that keep repeats together."
        )
    notes = _overlap_notes(probes, acts, folds, np.array(list(map(bool, repeats))))
    notes += [*rare_notes(unknown), *_differences(probes, acts, fitted)]
    return Match(probes, acts, fitted, tested, folds, notes)


def check_labels_known(
    source: str,
    labels: Sequence[str],
    numeric: bool,
    name: str,
    tested: Task | Activations,
    rare: Collection[str],
) -> None:
    """Refuse labels or targets that the probes don't predict, but for those too `rare` to fit."""
    given: dict[str, Any] = (
        getattr(tested, "targets", {})
        if numeric
        else {n: None for n in tested.labels if n not in rare}
    )
    known = ", ".join(map(repr, labels[:12])) + ", ..." * (len(labels) > 12)
    probes = f'the probes from "{source}"'
    if numeric:
        for target in labels:
            if len(set(given.get(target, ()))) < 2:
                fault = "no spread in" if target in given else "no"
                raise MechprobeError(
                    f'Task "{name}" has {fault} target {target!r}, and {probes} predict {known}. '
                    "Give each such a column of numbers, under the same name (--target)."
                )
        return
    for label in given:
        if label not in labels:
            row = list(tested.labels).index(label)
            where = (
                f'"{name}", example {row}' if isinstance(tested, Activations) else tested.where(row)
            )
            raise MechprobeError(
                f"{where}: {probes} don't know the label {label!r}. "
                f"Labels match by name: rename it to one of {known}, or drop its examples."
            )
    if len(given) < 2:
        raise MechprobeError(
            f'Task "{name}" has {"one label" if given else "no labels"}, and a test of {probes} '
            f"needs at least two of {known}. To label examples instead, use probes.at(...).predict."
        )


def check_width(probes: Probes, model: str, shape: Sequence[int]) -> None:
    """Refuse activations of another width. `shape` is that of one position's."""
    weight = probes.stacked.weight.shape
    if (own := (*weight[3:-2], weight[-1])) != tuple(shape):
        widths = (" by ".join(map(str, each)) for each in (own, shape))
        raise MechprobeError(
            f"The probes from {probes.attributes['model']} read activations that are "
            f"{next(widths)} wide, and those of {model} are {next(widths)}. Fit probes on this "
            "model."
        )


def other_model(fitted: Mapping[str, Any], tested: Mapping[str, Any]) -> list[str]:
    """A warning, if the attributes of probes and of their test name different models."""
    # A folder's revision is a hash of its files, so the path that leads to it doesn't matter.
    same = fitted["model_revision"] == tested["model_revision"]
    if same and (fitted["model_revision"] or fitted["model"] == tested["model"]):
        if fitted["dtype"] == tested["dtype"]:
            return []
        return [f"The probes were fitted in {fitted['dtype']}, and applied in {tested['dtype']}."]
    one, other = (
        f"{each['model']} (revision {each['model_revision'][:19] or 'unknown'})"
        for each in (fitted, tested)
    )
    return [
        f"The probes were fitted on {one}, and are applied to another model, {other}. That means "
        "something only if the two share their coordinates, as a model and its fine-tune may."
    ]


def folds_of_prompts(probes: Probes, prompts: Prompts, usable: Iterable[int]) -> Folds:
    """As `Match.folds`, for a task whose activations aren't kept."""
    task, by_key = prompts.task, _folds_by(probes.training.digests, probes.training.folds)
    own = zip(task.example_digests(), map(_digest, prompts.input_ids), strict=True)
    repeats, groups = [by_key[text] | by_key[ids] for text, ids in own], effective_groups(task)[0]
    return _scoring_folds(probes, repeats, groups, task.shared_question, usable, True)


def digests_of(acts: Activations) -> list[list[str]]:
    """Per example, a hash of its text and one of its tokens, where the activations have them."""
    tokens = list(map(_digest, acts.input_ids)) if any(acts.input_ids) else []
    columns = [column for column in (acts.digests, tokens) if column]
    return [[column[example] for column in columns] for example in range(len(acts.values))]


def _digest(ids: Sequence[int]) -> str:
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:16]


def fingerprints_of(
    values: Float[Tensor, "example site layer position *rest"],
) -> Int[Tensor, "example site layer position"]:
    """A hash of each activation's bits in float32. Integer arithmetic makes it portable."""
    factors = torch.arange(1, values[0, 0, 0, 0].numel() + 1) ** 2 * 2654435761 % 65521 * 2 + 1
    rows = (row.float().flatten(3).contiguous().view(torch.int32) for row in values)
    return torch.stack([((row * factors).sum(-1) % (2**31 - 1)).int() for row in rows])


def _shared_cells(probes: Probes, acts: Activations) -> tuple[Indices, Indices]:
    pairs = (
        [(probes.sites.index(s), i) for i, s in enumerate(acts.sites) if s in probes.sites],
        [(probes.layers.index(n), i) for i, n in enumerate(acts.layers) if n in probes.layers],
        list(_shared_positions(probes, acts)),
    )
    if not all(pairs):
        raise MechprobeError(
            f"{probes!r} and {acts!r} have no cell in common. Capture at the probes' sites, layers "
            "and positions. Where the questions differ, only the last token and named spans match."
        )
    fitted, tested = (
        Indices(*([pair[side] for pair in axis] for axis in pairs)) for side in (0, 1)
    )
    return fitted, tested


def _shared_positions(probes: Probes, acts: Activations) -> Iterator[tuple[int, int]]:
    """Named positions match by name. A token matches the same one as far from either end."""
    places = {key: index for index, keys in enumerate(_position_keys(probes)) for key in keys}
    for index, keys in enumerate(_position_keys(acts)):
        if found := [places[key] for key in keys if key in places]:
            yield found[0], index


def _position_keys(grid: Probes | Activations) -> Iterator[list[tuple[object, ...]]]:
    """For each position, the keys by which it can match another, the best first."""
    last = grid.attributes["last_position"]
    named = [role in NAMED_ROLES for role in grid.roles]
    # A distance from the end is known only if the last token is numbered along with the others.
    from_end = last in (
        n for n, is_named in zip(grid.positions, named, strict=True) if not is_named
    )
    for number, token, is_named in zip(grid.positions, grid.tokens, named, strict=True):
        keys: list[tuple[object, ...]] = [(LAST,)] if number == last else []
        if is_named:
            keys.insert(0, (token,))
        else:
            # A token in brackets varies between prompts, and matches any other that does.
            text = "[]" if token[:1] + token[-1:] == "[]" else token
            keys.append((number, text))
            if from_end:
                keys.append((number - last - 1, text))
        yield keys


def _differences(probes: Probes, acts: Activations, fitted: Indices) -> Iterator[str]:
    """Notes on the cells and edits that differ between the fit and the test."""
    lacking = [site for site in probes.sites if site not in acts.sites]
    if layers := [layer for layer in probes.layers if layer not in acts.layers]:
        lacking.append(f"layers {format_indices(layers)}")
    if unmatched := len(probes.tokens) - len(set(fitted.positions)):
        lacking.append(f"{unmatched} of their {len(probes.tokens)} positions")
    if lacking:
        yield f"These activations lack cells that the probes have: {'; '.join(lacking)}."
    names = [
        visible(" + ".join(edit["name"] for edit in side.attributes["edits"])) or "no edit"
        for side in (probes, acts)
    ]
    if names[0] != names[1]:
        yield f"The probes were fitted under {names[0]}, and tested under {names[1]}."


def _repeats(probes: Probes, acts: Activations, fitted: Indices, tested: Indices) -> list[set[int]]:
    """For each example, the folds that hold a copy of it."""
    training = probes.training
    theirs: Sequence[Sequence[Hashable]] = training.digests
    own: Sequence[Sequence[Hashable]] = digests_of(acts)
    if not (any(acts.input_ids) and training.digests[0]):
        # One side came from an array and has no text, so compare activations at the shared cells.
        sides = (training.fingerprints, fitted), (fingerprints_of(acts.values), tested)
        theirs, own = (
            [[row.numpy()[np.ix_(*cells)].tobytes()] for row in prints] for prints, cells in sides
        )
    by_key = _folds_by(theirs, training.folds)
    return [set[int]().union(*(by_key[key] for key in keys)) for keys in own]


def _scoring_folds(
    probes: Probes,
    repeats: list[set[int]],
    given: list[str] | None,
    question: str,
    usable: Iterable[int],
    match_groups: bool,
) -> Folds:
    """Give each usable example the probe that saw neither it nor its `given` group."""
    groups: Sequence[Hashable] = given or range(len(repeats))
    by_name = _folds_by(([name] for name in probes.training.groups or ()), probes.training.folds)
    by_member = defaultdict[Hashable, set[int]](set)
    for group, found in zip(groups, repeats, strict=True):
        by_member[group] |= found
    # A variant of a task, such as one with irrelevant evidence, asks the same question and keeps
    # the automatic names of its groups.
    variant = bool(question) and question == probes.attributes["question"]

    def overlapping(example: int) -> set[int]:
        group = groups[example]
        named = by_name[group] if match_groups and given else set[int]()
        if _AUTOMATIC.fullmatch(str(group)):
            return repeats[example] or by_member[group] or (named if variant else set())
        return repeats[example] or named or by_member[group]

    folds = np.full(len(repeats), LEFT_OUT)
    for example in usable:
        if len(found := overlapping(example)) < 2:
            folds[example] = min(found, default=NEW)
    return folds


def _folds_by(keys: Iterable[Sequence[Hashable]], folds: Sequence[int]) -> dict[Hashable, set[int]]:
    found = defaultdict[Hashable, set[int]](set)
    for own, fold in zip(keys, folds, strict=False):
        for key in own:
            found[key].add(fold)
    return found


def _overlap_notes(
    probes: Probes, acts: Activations, folds: Folds, repeats: np.ndarray
) -> list[str]:
    source, count = f'"{visible(probes.attributes["task"])}"', len(acts.held_out)
    met, notes = folds >= 0, []
    if met.any():
        kinds = []
        if copies := int((met & repeats).sum()):
            kinds.append(f"{copies:,} are among its examples")
        if (by_group := np.flatnonzero(met & ~repeats)).size:
            first = visible((acts.groups or [])[by_group[0]])
            kinds.append(f'{len(by_group):,} share a group with it, such as "{first}"')
        notes.append(
            f"{int(met.sum()):,} of {count:,} examples overlap with {source}: "
            f"{' and '.join(kinds)}. They were scored out of fold, each by a probe that was fitted "
            "without it and its group."
        )
        if by_group.size and all((acts.groups or [])[i].isdigit() for i in by_group):
            notes.append(
                "The shared groups have only numbers for names. If each task counts its own, they "
                "are not the same groups, and transfer(match_groups=False) uses the full probes."
            )
    if left_out := int((folds[acts.held_out] == LEFT_OUT).sum()):
        notes.append(
            f"{left_out:,} of {count:,} examples were left out: they or their groups occur in "
            f"several folds of {source}, so every probe has seen them."
        )
    if not notes:
        notes.append(f"No example or group is known to overlap with {source}.")
    named = (
        any(not _AUTOMATIC.fullmatch(name) for name in groups or ())
        for groups in (acts.groups, probes.training.groups)
    )
    if not all(named) and (folds == NEW).any():
        notes.append(
            "Examples that are related but not the same, such as a statement and its negation, are "
            "recognised only if both tasks name their groups (--group)."
        )
    return notes
