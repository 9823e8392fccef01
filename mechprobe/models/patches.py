"""Every change that mechprobe makes to a library at run time, each with its reason.

Each stands in for an option that the library lacks, so look here first after an upgrade.
"""

import copy
import copyreg
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from safetensors import safe_open
from torch import nn
from transformers.utils.output_capturing import CompileableContextVar

from mechprobe.errors import MechprobeError


def reading_without_mapping() -> AbstractContextManager[Any]:
    """Have `from_pretrained` read weights a tensor at a time, for when it must convert them.

    Mapped, they would stay in memory beside their copies until all were loaded. Its own
    `disable_mmap` reads every file whole, which holds as much.
    """
    return patch(
        "transformers.modeling_utils.safe_open",
        lambda *args, **options: safe_open(*args, **options | {"backend": "pread"}),
    )


@contextmanager
def hooks_suspended(points: Iterable[nn.Module]) -> Iterator[None]:
    """Run without the hooks that a user has left at these hook points.

    Neither torch nor TransformerLens can pause a hook, and removing it and adding it again would
    break the handle that the user holds.
    """
    with ExitStack() as stack:
        for point in points:
            stack.enter_context(patch.dict(point._forward_hooks, clear=True))
        yield


def is_hooked(point: nn.Module) -> bool:
    """Whether it has any hook. TransformerLens knows only those that were added through it."""
    return bool(point._forward_hooks or point._forward_pre_hooks or point._backward_hooks)


def only_hooks(point: Any, kind: type) -> list[Any] | None:
    """The hooks at a point, perhaps none, if each is a `kind` that `hooks_added` put there."""
    added = [
        h.user_hook.args[0] for h in point.fwd_hooks if getattr(h.user_hook, "func", 0) is _call
    ]
    count = len(point._forward_hooks) + len(point._forward_pre_hooks) + len(point._backward_hooks)
    return added if count == len(added) and all(isinstance(h, kind) for h in added) else None


@contextmanager
def hooks_added(
    model: str,
    points: Mapping[str, Any],
    hooks: Iterable[tuple[str, Callable[..., Any]]],
    aliased: bool = False,
) -> Iterator[None]:
    """Have these hooks on, after any that the user has left. `aliased` points have several names.

    TransformerLens's own `hooks` resets every point of the model, and gives a hook another of its
    point's names than the caller used.
    """
    level = object()
    with ExitStack() as stack:
        for name, hook in hooks:
            if name not in points:
                raise MechprobeError(
                    f"{model} has no hook point {name!r} on this version of TransformerLens. "
                    "Leave out what needs it: model.hook_points lists the others."
                )
            stack.callback(points[name].remove_hooks, "fwd", level=level)
            # `add_hook` takes a hook's `repr`, which for a method would print its object's tensors.
            names = [name] if aliased else None
            points[name].add_hook(partial(_call, hook), level=level, alias_names=names)
        yield


def hook_points_of(bridge: Any) -> Mapping[str, Any]:
    """Its `hook_dict`, made again only after a change: making it takes longer than a layer."""
    points, kept = list(bridge._hook_registry.values()), vars(bridge).get("_mechprobe_points")
    if kept is None or kept[0] != points:
        kept = vars(bridge)["_mechprobe_points"] = points, bridge.hook_dict
    return kept[1]


def _call(function: Callable[..., Any], activation: Any, hook: Any) -> Any:
    return function(activation, hook=hook)


@contextmanager
def forward_replaced(part: nn.Module, replacement: Callable[..., Any]) -> Iterator[None]:
    """Run something else in place of one module, since a hook can't spare a module its work.

    TransformerLens always forms the attention pattern. A bridge computes the layers before
    `start_at_layer` all the same, and its native attention keeps no keys and values. This goes
    through `vars`, since a bridge's parts pass `setattr` on to the modules that they wrap.
    """
    own = vars(part)
    before = own.get("forward")
    own["forward"] = replacement
    try:
        yield
    finally:
        if before is None:
            del own["forward"]
        else:
            own["forward"] = before


def attention_kernel(attention: nn.Module, name: str) -> AbstractContextManager[Any]:
    """Have one of Hugging Face's attention modules use the kernel registered under `name`.

    `set_attn_implementation` switches all layers at once, and the form of their mask with them.
    """
    config: Any = copy.copy(attention.config)
    config._attn_implementation = name
    return patch.object(attention, "config", config)


@contextmanager
def keys_ungrouped(hooked: Any) -> Iterator[None]:
    """Have attention take keys and values for every head, from hooks, where heads share them.

    Only TransformerLens 3.9 has an option for it, which copies the weights in every pass.
    """
    counts = ("repeat_kv_heads", "num_key_value_groups", "kv_repeats")
    with ExitStack() as stack:
        if hooked.cfg.n_key_value_heads:  # 3.9 holds its cache to this.
            stack.enter_context(patch.object(hooked.cfg, "n_key_value_heads", hooked.cfg.n_heads))
        for block in hooked.blocks:
            own = getattr(block.attn, "original_component", block.attn)
            for name in vars(own).keys() & counts:
                stack.enter_context(patch.object(own, name, 1))
        yield


def allow_pickling_of_bridges() -> None:
    """Let Ray send a bridge to its workers.

    Hugging Face leaves hooks of its own on a model, which refer to a global context variable. That
    can't be pickled, so it goes by name.
    """
    collector = "transformers.utils.output_capturing:_active_collector"
    copyreg.pickle(CompileableContextVar, lambda _: (resolve_name, (collector,)))
