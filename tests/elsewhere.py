"""A second device for machines that have none: `meta` by name, with real numbers behind it.

As on a GPU, its tensors refuse to mix with the CPU's, or to become NumPy arrays.
"""

from contextlib import contextmanager

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

META = torch.device("meta")
aten = torch.ops.aten
TAKES_CPU_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Far(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        far = cls._make_wrapper_subclass(
            cls, values.shape, dtype=values.dtype, device=META, **layout
        )
        far.held = values
        return far

    def tolist(self):
        return self.held.tolist()

    def untyped_storage(self):
        return self.held.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


def _run(func, args, kwargs):
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    given = {id(one.held): one for one in tensors if isinstance(one, Far)}
    if not given and kwargs.get("device") != META:
        return func(*args, **kwargs)
    if func.overloadpacket in TAKES_CPU_INDICES:
        tensors = [one for one in (args[0], *args[2:3]) if isinstance(one, torch.Tensor)]
    near = [one for one in tensors if not isinstance(one, Far) and one.ndim]
    if given and near and func.overloadpacket is not aten.copy_:
        raise RuntimeError(f"{func}: tensors on two devices")
    stays_far = (kwargs.get("device") or META) == META
    if func.overloadpacket is aten.copy_:
        stays_far = isinstance(args[0], Far)
    args, kwargs = tree_map_only(Far, lambda one: one.held, (args, kwargs))
    result = func(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
    if not stays_far:
        return result
    return tree_map_only(
        torch.Tensor, lambda one: given[id(one)] if id(one) in given else Far(one), result
    )


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _run(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """`torch.tensor` and list indices make their tensors without being dispatched."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META:
            return func(*args, **kwargs | {"device": "cpu"}).to(META)
        if func is torch.Tensor.new_tensor and isinstance(args[0], Far):
            return func(args[0].held, *args[1:], **kwargs).to(META)
        if func is torch.Tensor.__getitem__ and isinstance(args[0], Far):
            axes = args[1] if isinstance(args[1], tuple) else (args[1],)
            listed = (torch.tensor(one) if isinstance(one, list | tuple) else one for one in axes)
            return args[0][tuple(listed)]
        return func(*args, **kwargs)


@contextmanager
def second_device():
    with _Literals(), _Operations():
        yield META
