"""Runs a transformers block's shared expert while the block's rows are away, without rewriting the block.

A block that calls its shared expert first gets a stand-in for the answer, which is computed during the wait.
For a block that calls it afterwards, the answer is computed during the wait too, from the block's own input.
Either way, anything unexpected just makes the shared expert run where it always did.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class _Later(torch.Tensor):
    """It stands for `compute()`, and calls that at its first use."""

    compute: Callable[[], torch.Tensor]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        arguments, keywords = tree_map_only(cls, lambda later: later.compute(), (arguments, keywords or {}))
        return function(*arguments, **keywords)


class _Pass(threading.local):
    """One thread's way through one block."""

    x: torch.Tensor | None = None  # the block's input, until its shared expert or its routed ones are called
    deferred: Callable[[], torch.Tensor] | None = None
    early: tuple[torch.Tensor, torch.Tensor] | None = None  # an input, and the shared expert's answer to it


class SharedExpert:
    def __init__(self, module: torch.nn.Module, block: torch.nn.Module) -> None:
        self._module = module
        self._forward = stock = type(module).forward
        self._pass = _Pass()
        self._guesses = True  # that the shared expert will be given the block's input

        def forward(own: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
            # PEFT may have copied the module, and so its class.
            if torch.compiler.is_compiling() or own is not module or len(arguments) != 1 or keywords:
                return stock(own, *arguments, **keywords)
            return self._call(arguments[0])

        module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})
        block.register_forward_pre_hook(self._enter)

    def run_now(self) -> None:
        """Called once the rows have been sent."""
        own = self._pass
        x, deferred = own.x, own.deferred
        own.x = own.deferred = None
        if deferred:
            deferred()
        elif x is not None and self._guesses:
            try:
                own.early = x, self._forward(self._module, x)
            except Exception:  # It needs more than that input, as Inkling's does. A real fault will recur.
                self._guesses = False

    def _enter(self, block: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        own = self._pass
        if own.early:  # The last guess was never asked for.
            self._guesses = False
        own.x = arguments[0] if arguments and type(arguments[0]) is torch.Tensor else None
        own.deferred = own.early = None

    def _call(self, x: torch.Tensor) -> torch.Tensor:
        own = self._pass
        if own.x is not None and _is_same(x, own.x):
            later = torch.empty(0).as_subclass(_Later)
            later.compute = own.deferred = cache(lambda: self._forward(self._module, x))
            own.x = None
            return later
        own.x = None
        if own.early and _is_same(x, own.early[0]):
            (_, y), own.early = own.early, None
            return y.reshape(*x.shape[:-1], y.shape[-1])
        return self._forward(self._module, x)


def _is_same(x: torch.Tensor, other: torch.Tensor) -> bool:
    """Whether both are the same rows in the same memory, however their leading dimensions are grouped."""
    if x is other:
        return True
    if type(x) is not torch.Tensor or not (x.is_contiguous() and other.is_contiguous()):
        return False
    return (x.data_ptr(), x.dtype, x.numel(), x.shape[-1]) == (
        other.data_ptr(),
        other.dtype,
        other.numel(),
        other.shape[-1],
    )
