"""`Analysis`: one frozen value that says what to compute. A sweep keys its runs by it."""

import dataclasses
import hashlib
import inspect
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, ClassVar, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float
from numpy.typing import ArrayLike
from torch import Tensor

from mechprobe.analyses.study import Edits, Scope, Setup, Study
from mechprobe.arguments import as_indices
from mechprobe.edits.edit import Edit
from mechprobe.engine.runtime import DEFAULT_MEMORY_GB, Runtime
from mechprobe.errors import MechprobeError
from mechprobe.models.loading.load import ModelSource, load_model
from mechprobe.results.measures import Measure
from mechprobe.results.schema import INFERENCE, Axis, build_result
from mechprobe.stats.whole_map import summarize_scores
from mechprobe.tasks.task import Task

# A run's heatmap, and what any result holds whatever its size.
_BYTES_PER_RUN = 200_000
# A cell's row in cells.csv and its measures in result.nc.
_BYTES_PER_CELL = 180


class Cost(NamedTuple):
    """`tokens` through the whole model, and bytes: of memory, and of disk before compression."""

    tokens: int = 0
    memory: int = 0
    disk: int = 0
    # Copies of the model's weights beside the one that is loaded.
    models: int = 0
    # Tokens whose activations are captured, beside `tokens`.
    captured: int = 0


@dataclass(frozen=True, kw_only=True)
class Analysis(Scope, ABC):
    """What to compute: a score for each example at each cell. Every field is part of a run's key.

    Call it on a model and a task, or give it to `sweep`. For one of your own, subclass it as a
    frozen dataclass and write `run`.

    Example:
        mp.Lens("resid_post", layers="10-12")(model, task)
    """

    seed: int = 0

    # Whether it starts from the study's captured activations, which a sweep can share and keep.
    reads_activations: ClassVar[bool] = False
    # Whether its cells are sites, layers and positions.
    maps_cells: ClassVar[bool] = True
    # Whether it fits or tests probes, so that the audit's warnings about them bear on it.
    fits_probes: ClassVar[bool] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(seed=as_indices("seed", [self.seed])[0])
        if abs(self.seed) >= 2**63:  # A result couldn't store it.
            raise MechprobeError(f"seed can't be {self.seed}. Give one of at most 18 digits.")
        if not self.maps_cells and (self.sites or self.layers or self.positions):
            raise MechprobeError(
                f"{self.name} takes no sites, layers or positions. Leave them out."
            )

    @property
    def name(self) -> str:
        """What a sweep calls its runs: their `protocol`."""
        return type(self).__name__.lower()

    @property
    def reads_next_token(self) -> bool:
        return not self.reads_activations

    def __call__(
        self,
        model: ModelSource,
        task: Task,
        edits: Edits = (),
        batch_size: int | None = None,
        memory_gb: float = DEFAULT_MEMORY_GB,
        progress: bool = False,
    ) -> xr.Dataset:
        """Check the model and the task, and run it."""
        runtime = Runtime(batch_size, memory_gb, progress)
        study = Study(load_model(model), task, edits, self, runtime)
        self.check_model(study.cfg)
        self.check(study)
        return self.run(study)

    @abstractmethod
    def run(self, study: Study) -> xr.Dataset:
        """The result, which `result` can build from the scores."""

    def result(
        self,
        study: Study,
        score: Measure,
        pointwise: Float[Tensor, "unit *cell"],
        axes: Sequence[Axis] | None = None,
        *,
        units: Axis | None = None,
        values: Mapping[str, ArrayLike] = {},
        measures: Iterable[Measure] = (),
        **attributes: Any,
    ) -> xr.Dataset:
        """From each example's score at each cell: the mean, its interval and the whole-map test.

        `axes` are by default the study's cells, and `units` its examples. `values` are further
        numbers for each cell, which `measures` describe, and may replace those made here.
        """
        units = units or study.examples()
        groups, about = units.more["group"], study.attributes(probes=self.fits_probes)
        found = summarize_scores(pointwise, groups, self.seed, two_sided=score.two_sided)
        about |= {"protocol": self.name, "analysis": self.name, "seed": self.seed}
        about |= study.at_positions(study.located) if axes is None else {}
        about |= attributes | {"warnings": [*about["warnings"], *attributes.get("warnings", ())]}
        return build_result(
            score,
            dict(zip((score.name, *INFERENCE), found, strict=True)) | dict(values),
            pointwise.numpy(),
            units,
            axes or study.axes(),
            about,
            measures=measures,
        )

    def check_model(self, cfg: Any) -> None:
        """Refuse a model, given by its configuration, on which no task could be run."""
        self.of_model(cfg)

    def check(self, setup: Setup) -> None:
        """Refuse, with no weights, a task that would otherwise fail after the forward pass."""
        if self.maps_cells:
            _ = setup.located

    def cost(self, setup: Setup) -> Cost:
        """What it takes beside any capture. By default that is one pass over the prompts."""
        disk = result_bytes(math.prod(setup.map_shape) if self.maps_cells else 1, len(setup.task))
        return Cost(0 if self.reads_activations else sum(setup.prompts.lengths), 0, disk)

    def inputs(self, setup: Setup) -> dict[str, Any]:
        """All that its result depends on, but for the model. A run's key is the hash of this."""
        return setup.inputs() | self.options()

    def options(self) -> dict[str, Any]:
        """Its fields as JSON, but for those of its scope, which `Setup.inputs` stands for."""
        scope = {field.name for field in dataclasses.fields(Scope)}
        own = (field.name for field in dataclasses.fields(self) if field.name not in scope)
        kind = {"analysis": type(self).__name__, "code": _own_code(type(self))}
        return kind | {n: _as_json(getattr(self, n)) for n in own}


def result_bytes(cells: int, scored: int) -> int:
    """The size of a run's files, with a score for so many examples or pairs at each cell."""
    return _BYTES_PER_RUN + cells * (_BYTES_PER_CELL + 4 * scored)


def _as_json(value: Any) -> Any:
    if isinstance(value, Edit) and value.reproducible:
        return value.describe()
    if isinstance(value, Task):
        return value.digest()
    if hasattr(value, "__array__"):
        numbers = (value if hasattr(value, "tolist") else np.asarray(value)).tolist()
        return hashlib.sha256(repr(numbers).encode()).hexdigest()
    if isinstance(value, Mapping):
        return {str(name): _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    # No hash tells what a function or an unknown object does, so its run is never reused.
    return {"once": uuid.uuid4().hex}


def _own_code(kind: type) -> str:
    """A hash of the methods that the user wrote, so that editing one redoes its runs."""

    def described(code: CodeType) -> list[Any]:
        constants = (described(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts)
        return [code.co_code, code.co_names, *constants]

    users = (base for base in kind.__mro__ if base.__module__.split(".")[0] != "mechprobe")
    methods = [m for base in users for m in vars(base).values() if inspect.isfunction(m)]
    return hashlib.sha256(repr([described(m.__code__) for m in methods]).encode()).hexdigest()
