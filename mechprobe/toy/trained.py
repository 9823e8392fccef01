"""A trained toy, and its file."""

import dataclasses
import itertools
from dataclasses import dataclass, field

import torch
from jaxtyping import Int
from torch import Tensor

from mechprobe.errors import MechprobeError
from mechprobe.models.loading.from_weights import toy_model
from mechprobe.models.model import Model
from mechprobe.storage.files import PathLike
from mechprobe.storage.formats import TOY
from mechprobe.storage.tensors import load_tensors, save_tensors
from mechprobe.tasks.task import Task, TokenTask
from mechprobe.toy.recipe import Recipe, Weights, whole_number


@dataclass(frozen=True, eq=False)
class Toy:
    """A small transformer that was trained to recall `facts[i, j]` after `[n + 1, i, j]`.

    `model` and `task` fit `capture`, `probe`, `accuracy` and `fit_adapter`.
    """

    model: Model
    task: Task
    facts: Int[Tensor, "i j"] = field(repr=False)
    recipe: Recipe
    seed: int

    def weights(self) -> Weights:
        """Copies of the model's parameters as they are now, on the CPU."""
        return {
            name: weight.detach().to("cpu", torch.float32).contiguous().clone()
            for name, weight in self.model.weights().items()
        }

    def save(self, path: PathLike) -> None:
        """Write one safetensors file, which `mechprobe.toy.load` reads."""
        details = {"recipe": dataclasses.asdict(self.recipe), "seed": self.seed}
        save_tensors(path, TOY, self.weights() | {"facts": self.facts}, details)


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
    """Read a file that `Toy.save` wrote.

    Returns:
        The toy.

    Raises:
        MechprobeError: The file is missing or damaged, holds something else, or is of a later
            version.

    Example:
        mp.train_toy(n=8, steps=50)[0].save("toy.safetensors")
        toy = mp.toy.load("toy.safetensors")
    """
    tensors, details = load_tensors(path, TOY, ["facts"], ["recipe", "seed"])
    weights = {name: tensor.clone() for name, tensor in tensors.items()}
    try:
        recipe, seed = Recipe(**details["recipe"]), whole_number("seed", details["seed"], 0)
    except (KeyError, TypeError, MechprobeError) as error:
        raise MechprobeError(f"{path} has a damaged recipe. Save the toy again.") from error
    expected = recipe.shapes() | {"facts": (recipe.n, recipe.n)}
    if {name: tuple(weight.shape) for name, weight in weights.items()} != expected:
        raise MechprobeError(f"{path} has weights that don't fit its recipe. Save the toy again.")
    facts = weights.pop("facts")
    return build_toy(recipe, seed, facts, weights)
