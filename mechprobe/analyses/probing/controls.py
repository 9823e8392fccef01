"""Controls: would the same bits be read with no real label, no training, or no model?"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mechprobe.analyses.probing.estimates import Estimates
from mechprobe.arguments import choose
from mechprobe.errors import MechprobeError
from mechprobe.probes.estimate import Estimate
from mechprobe.probes.splits import shuffle_labels
from mechprobe.progress import stage
from mechprobe.results.schema import with_attributes, with_sentences, with_stack

RANDOM_WEIGHTS = "random_weights"
TOKEN_IDENTITY = "token_identity"
_MAPS = ("shuffled_labels", RANDOM_WEIGHTS, "beyond_tokens")
CONTROLS = (*_MAPS, "bag_of_tokens", "prompt_length", TOKEN_IDENTITY)

# By name: a number or a vector per example, or a function that gives one from a prompt's ids.
Baselines = Mapping[str, Any]
Embedding = Float[Tensor, "vocab d_model"]


def as_controls(controls: bool | str | Iterable[str]) -> tuple[str, ...]:
    """All the controls, none, or those that are named."""
    if not isinstance(controls, Iterable):
        return CONTROLS if controls else ()
    named = [controls] if isinstance(controls, str) else controls
    chosen = {choose("controls", name, CONTROLS) for name in named}
    return tuple(name for name in CONTROLS if name in chosen)


def add_controls(
    result: xr.Dataset,
    own: Estimates,
    protocol: str,
    names: Iterable[str],
    baselines: Mapping[str, Float[np.ndarray, "example k"]],
    random: Callable[[], Estimates] | None,
    embedding: Embedding | None,
) -> xr.Dataset:
    """Add the controls that these activations allow. One that fails leaves the map, and says so."""
    # The paper's probe would hardly learn from counts, and a weak baseline flatters the model.
    strong = "calibrated" if protocol.startswith("paper") else protocol
    ids = own.held(own.acts.input_ids) if any(own.acts.input_ids) else None
    maps: dict[str, Callable[[], Estimate]] = {"shuffled_labels": partial(_shuffled, own, protocol)}
    alone: dict[str, Callable[[], Estimate]] = {}
    if random is not None:
        maps[RANDOM_WEIGHTS] = lambda: random().estimate(protocol)
    if ids is not None:
        bag = partial(bag_of_tokens, ids, own.examples.groups)
        maps["beyond_tokens"] = lambda: own.estimate(strong, baseline=bag())
        alone["bag_of_tokens"] = lambda: own.estimate(strong, x=bag(), progress=False)
        alone["prompt_length"] = lambda: own.estimate(strong, x=prompt_length(ids), progress=False)
        alone[TOKEN_IDENTITY] = partial(token_identity, own, strong, embedding)
    maps, alone = ({n: f for n, f in some.items() if n in names} for some in (maps, alone))
    if baselines:
        held = {name: values[own.examples.rows] for name, values in baselines.items()}
        alone |= {name: partial(own.estimate, strong, x=x) for name, x in held.items()}
        together = np.concatenate(list(held.values()), 1)
        maps["beyond_baselines"] = partial(own.estimate, strong, baseline=together)

    failures: list[str] = []
    result = with_stack(result, "control", result.low.dims, _measured(maps, failures))
    result = with_stack(result, "baseline", (), _measured(alone, failures))
    if ids is None and set(names) - {"shuffled_labels"}:
        note = "These activations came with no tokens, so the wording may account for any bits."
        result = with_sentences(result, notes=[note])
    if not failures:
        return result
    return with_attributes(with_sentences(result, warnings=failures), incomplete=" ".join(failures))


def _shuffled(own: Estimates, protocol: str) -> Estimate:
    examples = own.examples
    shuffled = shuffle_labels(examples.y, examples.groups, own.seed, numeric=examples.numeric)
    return own.estimate(protocol, y=shuffled)


def _measured(
    controls: Mapping[str, Callable[[], Estimate]], failures: list[str]
) -> dict[str, dict[str, np.ndarray]]:
    measured = {}
    for name, control in controls.items():
        try:
            with stage(f"Control {name}"):
                measured[name] = control().measures()
        except Exception as error:  # Hours of capture must not go with it, whatever the cause.
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            failures.append(f"The control {name} failed, and is left out: {cause}")
            logging.getLogger(__name__).warning("%s", failures[-1])
    return measured


def token_identity(own: Estimates, protocol: str, embedding: Embedding | None) -> Estimate:
    """The most that the token which is read gives away, at any position, with no context.

    Its id is probed one-hot, and as its embedding, which carries over to tokens that training never
    met. With no model at hand, a cell that depends on its token alone stands in for the embedding.
    """
    ids, ranges = own.held(own.acts.input_ids), own.held(own.acts.token_ranges)
    found = []
    for position, spans in enumerate(zip(*ranges, strict=True)):
        read = [tuple(row[start:stop]) for row, (start, stop) in zip(ids, spans, strict=True)]
        if len(set(read)) == 1:
            continue
        views = [bag_of_tokens(read, own.examples.groups)]
        if embedding is None:
            views += _free_of_context(own.values[:, :, 0, position], read)
        else:
            views.append(torch.stack([embedding[list(tokens)].float().mean(0) for tokens in read]))
        found += [own.estimate(protocol, x=x.detach().cpu(), progress=False) for x in views]
    found = found or [own.estimate(protocol, x=torch.zeros(len(ids), 1), progress=False)]
    return max(found, key=lambda estimate: float(estimate.bits))


def _free_of_context(
    values: Float[Tensor, "example site *feature"], read: Sequence[tuple[int, ...]]
) -> list[Float[Tensor, "example feature"]]:
    """The sites whose activations are the same wherever a token recurs."""
    firsts: dict[tuple[int, ...], int] = {}
    first = [firsts.setdefault(tokens, example) for example, tokens in enumerate(read)]
    sites = values.flatten(2).unbind(1) if len(firsts) < len(read) else ()
    return [x for x in sites if torch.allclose(x, x[first], rtol=1e-3, atol=1e-6)]


def bag_of_tokens(
    input_ids: Sequence[Sequence[int]], groups: Sequence[str] | None = None
) -> Float[Tensor, "example vocabulary"]:
    """How often each prompt holds each token. A token in one prompt alone can teach nothing.

    A prompt that recurs within a group, as a sentence does for each of its words, counts once.
    """
    rows = torch.tensor([row for row, ids in enumerate(input_ids) for _ in ids])
    tokens = torch.tensor([token for ids in input_ids for token in ids])
    (rows, tokens), counts = torch.stack([rows, tokens]).unique(dim=1, return_counts=True)
    prompts = set(zip(groups or range(len(input_ids)), map(tuple, input_ids), strict=True))
    shared = (
        torch.tensor([token for _, ids in prompts for token in set(ids)]).bincount()[tokens] > 1
    )
    vocabulary, columns = tokens[shared].unique(return_inverse=True)
    bag = torch.zeros(len(input_ids), max(len(vocabulary), 1))
    bag[rows[shared], columns] = counts[shared].float()
    return bag


def prompt_length(input_ids: Sequence[Sequence[int]]) -> Float[Tensor, "example 1"]:
    """Each prompt's count of tokens."""
    return torch.tensor([[float(len(ids))] for ids in input_ids])


def own_baselines(
    baselines: Baselines, input_ids: Sequence[Sequence[int]]
) -> dict[str, Float[np.ndarray, "example k"]]:
    """The user's baselines as matrices. A function is called on each prompt's token ids."""
    matrices = {}
    for name, given in baselines.items():
        if callable(given) and not any(input_ids):
            raise MechprobeError(
                f'The baseline "{name}" is a function, and these activations have no token ids '
                "to call it on. Give its values instead."
            )
        values = [given(list(ids)) for ids in input_ids] if callable(given) else given
        try:
            matrix = np.asarray(values.cpu() if isinstance(values, Tensor) else values, np.float64)
        except (TypeError, ValueError):
            matrix = np.empty(())
        if (
            matrix.ndim not in (1, 2)
            or len(matrix) != len(input_ids)
            or not np.isfinite(matrix).all()
        ):
            raise MechprobeError(
                f'The baseline "{name}" must give each of the {len(input_ids)} examples one finite '
                "number, or equally many. Give [example] or [example, k], after any dropped rows."
            )
        matrices[str(name)] = matrix.reshape(len(matrix), -1)
    return matrices
