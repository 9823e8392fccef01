"""A device that computes on the CPU, but has no float64 and refuses CPU tensors as a GPU does.

Importing this registers it with torch for good, so it is only imported in a process of its own.
"""

import sys

import torch
import transformer_lens  # noqa: F401
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("simulated")
torch.simulated.get_rng_state = lambda device: torch.get_rng_state()
torch.simulated.set_rng_state = lambda state, device: None
DEVICE = torch.device("simulated", 0)
aten = torch.ops.aten
# A GPU takes the indices of these from the CPU.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# A GPU must finish its work before these, and before any copy from or to the CPU.
LOOKING = (aten._local_scalar_dense, aten.equal, aten.nonzero)
# Each operation at which a GPU would have been waited for.
WAITS = []


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        if held.dtype == torch.float64:
            raise TypeError("The simulated device has no float64.")
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        made = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        made.held = held
        return made

    def __repr__(self):
        return f"OnDevice({self.held!r})"

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs):
        kwargs = dict(kwargs or {})
        if func.overloadpacket is not aten.copy_:
            computed = (args[:1], args[2:]) if func.overloadpacket in INDEXING else (args, kwargs)
            for tensor in tree_leaves(computed):
                if isinstance(tensor, torch.Tensor) and not isinstance(tensor, cls) and tensor.ndim:
                    raise RuntimeError(f"{func} got tensors on the CPU and the simulated device.")
        target = kwargs.pop("device", None)
        given = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor) and each.ndim]
        crosses = not all(isinstance(each, cls) for each in given) or str(target) == "cpu"
        if crosses or func.overloadpacket in LOOKING:
            WAITS.append(func)
        plain, options = tree_map_only(cls, lambda tensor: tensor.held, (args, kwargs))
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            out = func(*plain, **options)
        if func._schema.is_mutable and "out" not in kwargs:
            return args[0]
        if target is not None and target.type == "cpu":
            return out
        return return_and_correct_aliasing(
            func, args, kwargs, tree_map_only(torch.Tensor, cls, out)
        )


# TransformerLens 3.9 asserts that a stream's type is exactly Tensor, as it is on a real device.
if lens := sys.modules.get("transformer_lens.HookedTransformer"):
    lens.type = lambda value: torch.Tensor if isinstance(value, OnDevice) else type(value)


def _made_on_cpu(func):
    return lambda *args, **kwargs: OnDevice(func(*args, **kwargs | {"device": "cpu"}))


def _copy_from(source, target, non_blocking=False):
    getattr(target, "held", target).copy_(getattr(source, "held", source))
    return target


_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_copy_from", _copy_from, "PrivateUse1")
for _factory in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step),
):
    _LIBRARY.impl(_factory, _made_on_cpu(_factory), "PrivateUse1")
