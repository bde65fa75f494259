"""A torch tensor that claims not to be on the CPU, and counts how often the host would have to wait for it."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_DEVICE = torch.device("meta")


class OnAccelerator(torch.Tensor):
    def __new__(cls, values):
        self = cls._make_wrapper_subclass(cls, values.shape, values.stride(), dtype=values.dtype, device=_DEVICE)
        self.values = values
        return self

    values = None
    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("use it inside `counting`")

    @classmethod
    @contextmanager
    def counting(cls):
        """Yields the operators that have brought something to the host."""
        with _Accelerator() as mode:
            yield mode.waits


class _Accelerator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        was_there = any(isinstance(one, OnAccelerator) for one in tree_leaves(arguments))
        stays_there = keywords.pop("device", _DEVICE if was_there else None) == _DEVICE
        result = operator(*tree_map_only(OnAccelerator, lambda one: one.values, arguments), **keywords)
        if was_there and not (stays_there and all(isinstance(one, torch.Tensor) for one in tree_leaves(result))):
            self.waits.append(operator)
        return tree_map_only(torch.Tensor, OnAccelerator, result) if stays_there else result
