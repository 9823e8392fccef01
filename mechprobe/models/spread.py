"""A model on several devices. A *part* is a layer, or a module outside the layers."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import nn


def homes(model: nn.Module) -> list[torch.device]:
    """Where each part's largest weight is. A part with none goes with the first that has one."""
    largest = [max(part.parameters(), key=torch.numel, default=None) for part in _parts(model)]
    first = next(weight for weight in largest if weight is not None)
    return [(first if weight is None else weight).device for weight in largest]


def evenly(model: nn.Module, first: torch.device, count: int) -> list[torch.device]:
    """Homes that share the layers out. The rest is on the first device, as the head may be tied."""
    layers = list(layers_of(model))
    share = {layer: n * count // len(layers) for n, layer in enumerate(layers)}
    steps = (share.get(part, 0) for part in _parts(model))
    return [torch.device(first.type, (first.index or 0) + n) if n else first for n in steps]


def settle(model: nn.Module, devices: Sequence[torch.device]) -> None:
    """Move each part to its device. Where there are several, each part fetches its inputs."""
    if len(set(devices)) == 1:
        # TransformerLens's own `to` would print, and rewrite the model's configuration.
        nn.Module.to(getattr(model, "original_model", model), devices[0])
        return
    for part, device in zip(_parts(model), devices, strict=True):
        part.to(device).register_forward_pre_hook(partial(_fetch, device), with_kwargs=True)


def _fetch(device: torch.device, part: nn.Module, *arguments: Any) -> Any:
    return send_to_device(arguments, device)


def layers_of(model: Any) -> nn.ModuleList:
    """Those of TransformerLens's model, or of Hugging Face's."""
    if hasattr(model, "blocks"):
        return model.blocks
    depth = model.config.get_text_config().num_hidden_layers
    stacks = (part for part in model.get_decoder().modules() if isinstance(part, nn.ModuleList))
    return next((stack for stack in stacks if len(stack) == depth), nn.ModuleList())


def _parts(model: nn.Module, layers: nn.ModuleList | None = None) -> Iterator[nn.Module]:
    layers = layers_of(model) if layers is None else layers
    for child in model.children():
        if child is layers:
            yield from layers
        elif layers in child.modules():
            yield from _parts(child, layers)
        else:
            yield child
