"""A client's call from inside a compiled JAX program, as a callback to the host. Only a traced call imports this.

Each device sends its own rows, and devices that hold the same rows share them out. A transfer costs a TPU more than
its bytes do, so a callback takes one array and returns one. Each row that it takes holds the bits of:

    x | the routing | the layer's number, or _PADDING
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.callback import _callback_op_sharding
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jax.sharding import AbstractMesh

from moe_cluster.calls import Call
from moe_cluster.errors import KINDS, Error, InternalError
from moe_cluster.traced.call import TracedCall
from moe_cluster.traced.devices import Axes, on_devices, varying_along, varying_axes

Send = Callable[[Call], np.ndarray]

_PADDING = np.iinfo(np.int32).min


def call_back(send: Send, call: TracedCall) -> jax.Array:
    if not call.x.size:
        return call.x
    host = _Host(send, [(array.shape[-1], np.dtype(array.dtype)) for array in (call.x, *call.routing)])

    @jax.custom_batching.custom_vmap
    def forward(*arrays: jax.Array) -> jax.Array:
        # A callback runs on every device only where all of the mesh's axes are manual.
        return on_devices(partial(_on_device, host), arrays)

    @forward.def_vmap
    def as_more_rows(size: int, is_batched: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        whole = (array if own else lax.broadcast(array, (size,)) for own, array in zip(is_batched, arrays, strict=True))
        return forward(*whole), True

    return forward(call.x, *call.routing, jnp.full((*call.x.shape[:-1], 1), call.layer, jnp.int32))


def _on_device(host: "_Host", mesh: AbstractMesh, copies: Axes, arrays: list[jax.Array], _: None) -> jax.Array:
    x = arrays[0]
    tokens, bits = x.size // x.shape[-1], f"uint{8 * x.dtype.itemsize}"
    shares = math.prod(mesh.shape[axis] for axis in copies)
    share = -(-tokens // shares)
    first = lax.axis_index(copies) * share if copies else 0

    def own_share(array: jax.Array) -> jax.Array:
        rows = jnp.pad(array.reshape(tokens, -1), ((0, share * shares - tokens), (0, 0)))
        return lax.dynamic_slice_in_dim(rows, first, share)

    *own, layers = map(own_share, arrays)
    layers = jnp.where(first + jnp.arange(share)[:, None] < tokens, layers, _PADDING)
    columns = [lax.bitcast_convert_type(array, bits).reshape(share, -1) for array in (*own, layers)]
    rows = jnp.concatenate(columns, axis=1)
    y = _failing_together(host, mesh, rows) if mesh.size > 1 else _callback(host.answer, rows, host.hidden)
    if copies:
        whole = jnp.zeros((share * shares, host.hidden), bits)
        y = lax.psum(lax.dynamic_update_slice_in_dim(whole, y, first, 0), copies)
    return lax.bitcast_convert_type(y[:tokens], x.dtype).reshape(x.shape)


def _failing_together(host: "_Host", mesh: AbstractMesh, rows: jax.Array) -> jax.Array:
    """A device that raised alone would leave the others waiting for it, in their next collective."""
    answer = _callback(host.answer_or_flag, rows, host.hidden + 1)
    y, own = answer[:, :-1], answer[:1, -1:]
    flag = lax.pmax(varying_along(set(mesh.manual_axes), own), mesh.manual_axes)
    return y | lax.cond(flag[0, 0] > 0, lambda: _callback(host.raise_flagged, flag, 1), lambda: flag)


def _callback(function: Callable[[Any], np.ndarray], rows: jax.Array, width: int) -> jax.Array:
    """`function` is given a view of the program's own buffer, which it must not keep."""
    y = _CALLBACK.bind(rows, function=function, width=width)
    return varying_along(varying_axes(rows), y)


def _result(rows: Any, *, function: object, width: int) -> Any:
    return jax.core.ShapedArray((rows.shape[0], width), rows.dtype)


def _lower(context: Any, rows: Any, *, function: Callable[[Any], np.ndarray], width: int) -> Any:
    sharding = _callback_op_sharding(context.module_context.axis_context, None, context.avals_out)
    forms = context.avals_in, context.avals_out
    options: Any = {"has_side_effect": False, "returns_token": False, "sharding": sharding}
    return mlir.emit_python_callback(context, lambda given: [function(given)], None, [rows], *forms, **options)[0]


# As `jax.pure_callback`, which first puts its argument on a CPU device. That takes as long as a small call to a host.
_CALLBACK = Primitive("moe_cluster_callback")
_CALLBACK.def_impl(partial(xla.apply_primitive, _CALLBACK))
_CALLBACK.def_abstract_eval(_result)
mlir.register_lowering(_CALLBACK, _lower, cacheable=False)  # On a TPU, each callback has a channel of its own.


@dataclass(eq=False)
class _Host:
    """What runs in the callbacks. It uses no JAX, which could deadlock there."""

    send: Send
    layout: list[tuple[int, np.dtype]]  # the width and dtype of x and of each routing array
    failures: dict[int, Error] = field(default_factory=dict)  # the latest in this process, by flag

    @property
    def hidden(self) -> int:
        return self.layout[0][0]

    @cached_property
    def columns(self) -> list[tuple[slice, np.dtype]]:
        """Where each array lies in a row. The last holds the layer."""
        columns, start = [], 0
        for width, dtype in (*self.layout, (1, np.dtype(np.int32))):
            stop = start + width * dtype.itemsize // self.layout[0][1].itemsize
            columns.append((slice(start, stop), dtype))
            start = stop
        return columns

    def answer(self, rows: np.ndarray) -> np.ndarray:
        """Under `vmap` the rows may be for several layers."""
        arrays = [rows[:, own].copy().view(dtype) for own, dtype in self.columns]
        layers = arrays.pop()[:, 0]
        numbers = set(layers.tolist())
        if len(numbers) == 1 and _PADDING not in numbers:
            y = self.send(Call.of_arrays(numbers.pop(), arrays))
        else:
            y = np.zeros_like(arrays[0])
            for number in sorted(numbers - {_PADDING}):
                y[layers == number] = self.send(Call.of_arrays(number, [array[layers == number] for array in arrays]))
        return y.view(rows.dtype)

    def answer_or_flag(self, given: np.ndarray) -> np.ndarray:
        """With one more column: 0, or the flag of the kind of error that the call met."""
        result = np.zeros((len(given), self.hidden + 1), given.dtype)
        try:
            result[:, :-1] = self.answer(given)
        except Exception as cause:
            error = cause if isinstance(cause, Error) else InternalError(repr(cause))
            flag = 1 + KINDS.index(type(error))
            result[:, -1] = flag
            self.failures[flag] = error.with_traceback(None)
        return result

    def raise_flagged(self, given: np.ndarray) -> NoReturn:
        flag = given.item()
        raise self.failures.get(flag) or KINDS[flag - 1]("the call failed in another process of this program")
