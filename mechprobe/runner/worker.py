"""Doing jobs on one copy of a model, in this process or as a Ray actor."""

import gc
import traceback
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import xarray as xr

from mechprobe.activations.stored import Activations
from mechprobe.edits.edit import Edit
from mechprobe.errors import MechprobeError
from mechprobe.models.model import Model
from mechprobe.probing import Options, Study
from mechprobe.tasks.task import Task


@dataclass(frozen=True)
class Order:
    """What is still to do of a job. `number` is the caller's own."""

    number: int
    task: Task
    edits: tuple[Edit, ...]
    protocols: Sequence[str]
    activations: bool


@dataclass(frozen=True)
class Failure:
    """Why the rest of an order wasn't done."""

    message: str


Product = xr.Dataset | Activations | Failure
# Each order's number, with its products.
Delivery = Generator[tuple[int, Iterable[Product]], None, None]


class Worker:
    """Loads its model for the first order, and keeps it for the others."""

    def __init__(self, load: Callable[[], Model], options: Options) -> None:
        self._load, self._options = load, options
        self._model: Model | Failure | None = None

    def products(self, order: Order) -> Iterator[Product]:
        """Each thing ordered, as soon as it is ready."""
        try:
            if self._model is None:
                self._model = self._load()
        except Exception as error:
            self._model = _failure(error)
        if isinstance(self._model, Failure):
            yield self._model
            return
        try:
            study = Study(self._model, order.task, order.edits, self._options)
            if order.activations:
                yield study.activations
            for protocol in order.protocols:
                result = study.result(protocol)
                if protocol == order.protocols[-1]:
                    del study  # Its activations make room for drawing the figures.
                yield result
        except Exception as error:  # Whatever one task raises, the next may be sound.
            yield _failure(error)

    def all_products(self, order: Order) -> tuple[int, list[Product]]:
        """The same at once, for a caller in another process."""
        return order.number, list(self.products(order))

    def release(self) -> None:
        """Make room for the next model. Hook points refer to each other, so they need the GC."""
        self._model = None
        gc.collect()
        torch.cuda.empty_cache()


def _failure(error: Exception) -> Failure:
    if isinstance(error, MechprobeError):
        return Failure(str(error))
    return Failure("".join(traceback.format_exception(error)).rstrip())
