"""NumPy, torch and JAX arrays in, and the same kind out, without importing torch or JAX for a caller who has not."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from moe_cluster.errors import ConfigError, GradientError, InvalidArgumentError

FLOATS: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)  # of rows as `wire/fp8.py` packs them
SCALE_BYTES = 4  # that end each such row


def is_traced(*values: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and any(isinstance(value, jax.core.Tracer) for value in values)


def is_torchax(value: Any) -> bool:
    """Whether it is a torch tensor that holds a JAX array."""
    return _is_torch(value) and hasattr(value, "jax")


def through_torchax(forward: Callable[..., Any], layer: Any, x: Any, **keywords: Any) -> Any:
    """Calls `forward` on the JAX arrays that torchax tensors hold."""
    interop = sys.modules["torchax"].interop
    layer = layer.jax() if is_torchax(layer) else layer
    y = forward(layer, x.jax(), **{name: one.jax() if is_torchax(one) else one for name, one in keywords.items()})
    return refusing_gradients(interop.torch_view(y), x, *keywords.values())


def to_numpy(field: str, value: Any) -> np.ndarray:
    """Shares memory where it can. Routing, unlike `x`, may come in float64 or any integer type."""
    try:
        array = _from_torch(value) if _is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer):
            cause = "only the `forward` of a `Client`, or of what `load` returns, can be traced"
            raise InvalidArgumentError(f"{field}: expected an array with values; {cause}") from None
        raise InvalidArgumentError(f"{field}: expected a NumPy, torch or JAX array ({error})") from None
    if field != "x" and array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype.kind in "iu" and array.dtype not in (np.int32, np.int64) and field == "topk_ids":
        return (np.minimum(array, 2**63 - 1) if array.dtype == np.uint64 else array).astype(np.int64)
    return array


def to_host(name: str, weight: Any) -> np.ndarray:
    """A weight of any kind and dtype, as it is. Shares memory where it can."""
    if _is_torch(weight) and weight.is_meta and not is_torchax(weight):
        raise ConfigError(f"{name} is on the meta device, and has no values; load it first")
    try:
        return _from_torch(weight) if _is_torch(weight) else np.asarray(weight)
    except TypeError as error:
        raise ConfigError(f"{name} cannot be read: {error}") from None


def fetched(*arrays: Any) -> tuple[Any, ...]:
    """Torch tensors that share an accelerator come to the host in one transfer, since each transfer waits for it."""
    first = arrays[0]
    if not _is_torch(first) or first.is_cpu or is_torchax(first):
        return arrays
    torch = sys.modules["torch"]
    away = [place for place, one in enumerate(arrays) if _is_torch(one) and one.device == first.device and one.numel()]
    away.sort(key=lambda place: -arrays[place].itemsize)  # so that each begins on a multiple of its items' size
    pieces = [arrays[place].detach().contiguous().view(-1).view(torch.uint8) for place in away]
    here = list(arrays)
    for place, piece in zip(away, torch.cat(pieces).cpu().split(list(map(len, pieces))) if away else (), strict=True):
        here[place] = piece.view(arrays[place].dtype).view(arrays[place].shape)
    return tuple(here)


def sent_to(device: Any, tensor: Any) -> Any:
    """CUDA has read ordinary host memory by the time that the call returns, so there is no need to wait for it."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def like(x: Any, *routing: Any) -> Callable[[np.ndarray], Any]:
    """What gives an answer of `x`'s size and dtype the shape, kind and device that `x` has now.

    `routing` is the call's other inputs.
    """
    shape = x.shape if hasattr(x, "shape") else np.shape(x)
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.Array):
        sharding = x.sharding if x.committed else None
        return lambda y: jax.device_put(y.reshape(shape), sharding)

    def as_numpy(y: np.ndarray) -> np.ndarray:
        return (y if y.flags.writeable else y.copy()).reshape(shape)

    if not _is_torch(x):
        return as_numpy
    dtype, device = x.dtype, x.device

    def as_torch(y: np.ndarray) -> Any:
        bits = sys.modules["torch"].from_numpy(as_numpy(y).view(np.int16 if y.itemsize == 2 else np.int32))
        return refusing_gradients(sent_to(device, bits.view(dtype)), x, *routing)

    return as_torch


def refusing_gradients(y: Any, *inputs: Any) -> Any:
    """The torch tensor `y`, such that asking for its gradient by `inputs` raises. Autograd would take it for zero."""
    torch, tracked = sys.modules["torch"], []
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor):
            if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
                raise GradientError()
            if tensor.requires_grad:
                tracked.append(tensor)
    return _barrier().apply([y], *tracked) if tracked and torch.is_grad_enabled() else y


@functools.cache
def _barrier() -> Any:
    function: Any = sys.modules["torch"].autograd.Function

    class NoGradient(function):
        @staticmethod
        def forward(context: Any, boxed: list[Any], *inputs: Any) -> Any:
            """In a list, or autograd would take the answer for a view of an input, and forbid changing it in place."""
            return boxed[0].detach()

        @staticmethod
        def backward(context: Any, gradient: Any) -> None:
            raise GradientError()

    return NoGradient


def _is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _from_torch(tensor: Any) -> np.ndarray:
    if is_torchax(tensor):
        return np.asarray(tensor.jax())
    torch = sys.modules["torch"]
    # Past torchax's own handling of `cpu` and `view`, should its environment be active.
    if "torchax" in sys.modules:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return _on_host(torch, tensor)
    return _on_host(torch, tensor)


def _on_host(torch: Any, tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.view(torch.int8).numpy().view(FP8) if tensor.dtype is torch.float8_e4m3fn else tensor.numpy()
