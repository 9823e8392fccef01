"""`as_activations`: an array from anywhere, in the form that `probe` and `fit_probes` take."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechprobe.arguments import as_indices
from mechprobe.errors import MechprobeError
from mechprobe.locations.positions import LAST
from mechprobe.probes.features import as_features
from mechprobe.probes.targets import read_numbers
from mechprobe.results.activations import Activations
from mechprobe.stats.groups import encode
from mechprobe.stats.shared_values import value_keys


def as_activations(
    x: Any,
    labels: Any,
    groups: Any = None,
    *,
    numeric: bool = False,
    is_test: Any = None,
    site: str = "resid_post",
    layers: int | str | Iterable[int] | None = None,
    positions: str | Sequence[str] | None = None,
    texts: Sequence[str] | None = None,
    name: str = "array",
    model: str = "unnamed model",
) -> Activations:
    """Wrap your own array, so that it gets the full result, figures and report.

    Args:
        x: Shaped [example, layer, position, d], [example, layer, d] or [example, d]. Floats on
            the CPU are not copied, so the array may lie on disk.
        labels: A class per example, which is kept as text.
        groups: A group per example. No group straddles a split.
        numeric: `labels` holds quantities: [example], [example, target], or named columns.
        is_test: A split of your own: whether each example is held out.
        site: What the array is called in results, like `layers`, which count from 0 by default.
        positions: A name for each, such as `["city:last", "last"]`. By default they are numbered,
            and the final one is taken for the prompt's last token.
        texts: Each example's text, for the list of the hardest.
        name: What results call the task, like `model`.

    Returns:
        Activations, as `capture` gives them.

    Raises:
        MechprobeError: The lengths don't agree, or a value is missing or not finite.

    Example:
        import numpy as np
        x = np.random.default_rng(0).normal(size=(40, 3, 16))  # example, layer, feature
        mp.probe(mp.as_activations(x, ["a", "b"] * 20))
    """
    targets = _targets(labels) if numeric else {}
    classes = [] if numeric else _classes(labels)
    count = len(classes or next(iter(targets.values()), []))
    values = _values(x, count)
    numbers = list(range(values.shape[2]) if layers is None else as_indices("layers", layers))
    names = None if positions is None else _texts("positions", np.atleast_1d(positions))
    members = None if groups is None else _texts("groups", groups)
    excerpts = [""] * count if texts is None else _texts("texts", texts)
    sides = None if is_test is None else _sides(is_test)
    if targets and members is None and sides is None:
        keys = value_keys(zip(*targets.values(), strict=True))
        members = [f"like-{key}" for key in keys] if len(set(keys)) < count else None
    for option, given, needed in (
        ("layers", numbers, values.shape[2]),
        ("positions", names and set(names), values.shape[3]),
        ("groups", members, count),
        ("texts", excerpts, count),
        ("is_test", sides, count),
    ):
        if given is not None and len(given) != needed:
            raise MechprobeError(
                f"{option} has {len(given)} entries, and x needs {needed}. Give one for each"
                f"{', with no repeats' * (option in ('layers', 'positions'))}."
            )
    tokens = names or [str(position) for position in range(values.shape[3])]
    last = len(tokens) - 1 if names is None else names.index(LAST) if LAST in names else -1
    digest = hashlib.sha256(json.dumps([classes, targets, members, sides, excerpts]).encode())
    return Activations(
        values=values,
        input_ids=[[]] * count,
        token_ranges=[],
        sites=[str(site)],
        layers=numbers,
        positions=list(range(len(tokens))),
        tokens=tokens,
        roles=["other" if names is None else LAST if t == LAST else "span" for t in tokens],
        labels=classes,
        targets=targets,
        groups=members,
        is_test=sides,
        rows=None,
        excerpts=excerpts,
        held_out=list(range(count)),
        shown=[],
        shown_tokens=[],
        attention=[],
        attributes=dict.fromkeys(
            ("question", "task_source", "model_revision", "template", "prompt", "command"), ""
        )
        | {
            "task": str(name),
            "task_digest": digest.hexdigest(),
            "model": str(model),
            "dtype": str(values.dtype).removeprefix("torch."),
            "device": "cpu",
            "edits": [],
            "warnings": [],
            "positions": ",".join(names or [LAST] * (len(tokens) == 1)),
            "last_position": last,
        },
    )


def _values(x: Any, count: int) -> Float[Tensor, "example 1 layer position d"]:
    features = as_features("x", x, count)
    if features.ndim > 4:
        raise MechprobeError(
            f"x has the shape {tuple(features.shape)}. Give one site's activations, shaped "
            "(examples, layers, positions, features)."
        )
    if isinstance(features, np.ndarray):
        if features.dtype not in (np.float16, np.float32, np.float64) or min(features.strides) < 0:
            features = features.astype(np.float64, order="C")
        with warnings.catch_warnings():  # torch warns of a read-only array, which is only read.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            features = torch.from_numpy(features)
    values = features.cpu() if features.is_floating_point() else features.cpu().double()
    for example, row in enumerate(values):
        if not (finite := row.isfinite()).all():
            place = [example, *(~finite).nonzero()[0].tolist()]
            raise MechprobeError(
                f"x{place} is {values[tuple(place)].item()}, and a probe needs finite values. "
                "Drop that example, or compute it in float32 if it overflowed."
            )
    while values.ndim < 4:
        values = values.unsqueeze(-2)
    return values[:, None]


def _classes(labels: Any) -> list[str]:
    codes, names = encode("labels", labels)
    if len(names) > len(codes) / 2 and any(isinstance(n, float) and n % 1 for n in names):
        raise MechprobeError(
            f"labels has {len(names)} different numbers, so it hardly holds classes. "
            "Give numeric=True to predict them as quantities."
        )
    return [str(names[code]) for code in codes]


def _targets(labels: Any) -> dict[str, list[float]]:
    if isinstance(labels, Mapping | pd.Series):
        try:
            labels = pd.DataFrame(labels)
        except ValueError:
            raise MechprobeError("Give each target in labels one number per example.") from None
    columns = read_numbers(labels).T.tolist()
    return dict(
        zip(map(str, getattr(labels, "columns", range(len(columns)))), columns, strict=True)
    )


def _texts(option: str, values: Any) -> list[str]:
    codes, names = encode(option, values)
    return [str(names[code]) for code in codes]


def _sides(is_test: Any) -> list[bool]:
    codes, sides = encode("is_test", is_test)
    if not set(sides) <= {False, True}:
        raise MechprobeError("is_test must hold True or False for each example.")
    return [bool(sides[code]) for code in codes]
