"""A trained toy, and its file."""

import dataclasses
import itertools
import json
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.files import PathLike, atomic_path
from mechprobe.models.model import Model
from mechprobe.models.toy import toy_model
from mechprobe.tasks.task import TokenTask
from mechprobe.toy.recipe import Recipe, Weights

_FORMAT = "mechprobe-toy"
_VERSION = "1"


@dataclass(frozen=True, eq=False)
class Toy:
    """A small transformer that was trained to recall `facts[i, j]` after `[n + 1, i, j]`.

    `model` and `task` fit `capture`, `probe`, `accuracy` and `fit_adapter`.
    """

    model: Model
    task: TokenTask
    facts: Int[Tensor, "i j"] = field(repr=False)
    recipe: Recipe
    seed: int

    def weights(self) -> Weights:
        """Copies of the model's parameters as they are now, on the CPU."""
        return {
            name: weight.detach().to("cpu", torch.float32).contiguous().clone()
            for name, weight in self.model.hooked.named_parameters()
        }

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `mechprobe.toy.load` reads."""
        metadata = {
            "format": _FORMAT,
            "version": _VERSION,
            "recipe": json.dumps(dataclasses.asdict(self.recipe)),
            "seed": str(self.seed),
        }
        with atomic_path(path) as temporary:
            temporary.write_bytes(save(self.weights() | {"facts": self.facts}, metadata))


def build_toy(recipe: Recipe, seed: int, facts: Int[Tensor, "i j"], weights: Weights) -> Toy:
    """The toy whose parameters are `weights`, with `facts` as its task."""
    name = f"toy (n {recipe.n}, {recipe.heads} heads, d_mlp {recipe.d_mlp}, seed {seed})"
    answers = facts.flatten().tolist()
    task = TokenTask(
        input_ids=[[recipe.begin, i, j] for i, j in itertools.product(range(recipe.n), repeat=2)],
        answer_ids=answers,
        labels=answers,
        tokens=["begin", "i", "j"],
        roles=["template", "entity", "entity"],
        name=f"{recipe.n**2} random facts, seed {seed}",
    )
    return Toy(toy_model(name, weights, recipe.layers), task, facts, recipe, seed)


def load(path: PathLike) -> Toy:
    """Read a file that `Toy.save` wrote."""
    remedy = "Give a file written by a toy's save()."
    try:
        with safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if metadata.get("format") != _FORMAT:
                raise MechprobeError(f"{path} doesn't hold a toy. {remedy}")
            if metadata.get("version") != _VERSION:
                raise MechprobeError(
                    f"{path} is a toy of format version {metadata.get('version')}, and this "
                    f"mechprobe reads version {_VERSION}. Upgrade mechprobe."
                )
            weights = {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise MechprobeError(f"Can't read {path}: {error}. {remedy}") from error
    try:
        recipe, seed = Recipe(**json.loads(metadata["recipe"])), int(metadata["seed"])
    except (KeyError, TypeError, ValueError, MechprobeError) as error:
        raise MechprobeError(f"{path} has a damaged recipe. {remedy}") from error
    expected = recipe.shapes() | {"facts": (recipe.n, recipe.n)}
    if {name: tuple(weight.shape) for name, weight in weights.items()} != expected:
        raise MechprobeError(f"{path} has weights that don't fit its recipe. {remedy}")
    facts = weights.pop("facts")
    return build_toy(recipe, seed, facts, weights)
