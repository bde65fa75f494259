"""NumPy, torch and JAX arrays in, and the same kind out, without importing torch or JAX for a caller who has not."""

import functools
import sys
from typing import Any

import ml_dtypes
import numpy as np

from moe_cluster.errors import GradientError, InvalidArgumentError

FLOATS: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


def to_numpy(field: str, value: Any) -> np.ndarray:
    """Shares memory where it can. Routing, unlike `x`, may come in float64 or any integer type."""
    try:
        array = _from_torch(value) if _is_torch(value) else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if "jax" in sys.modules and isinstance(value, sys.modules["jax"].core.Tracer):
            cause = "a call cannot be traced by jax.jit, and has no gradient"
            raise InvalidArgumentError(f"{field}: expected an array with values; {cause}") from None
        raise InvalidArgumentError(f"{field}: expected a NumPy, torch or JAX array ({error})") from None
    if field != "x" and array.dtype == np.float64:
        return array.astype(np.float32)
    if array.dtype.kind in "iu" and array.dtype not in (np.int32, np.int64) and field == "topk_ids":
        return (np.minimum(array, 2**63 - 1) if array.dtype == np.uint64 else array).astype(np.int64)
    return array


def like(x: Any, y: np.ndarray, *routing: Any) -> Any:
    """`y`, which has `x`'s size and dtype, with its shape, kind and device too. `routing` is the other inputs."""
    y = y.reshape(x.shape if hasattr(x, "shape") else np.shape(x))
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.Array):
        return jax.device_put(y, x.sharding if x.committed else None)
    y = y if y.flags.writeable else y.copy()
    if not _is_torch(x):
        return y
    torch = sys.modules["torch"]
    tensor = torch.from_numpy(y.view(np.int16 if y.itemsize == 2 else np.int32)).view(x.dtype).to(x.device)
    return refusing_gradients(tensor, x, *routing)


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
    torch, tensor = sys.modules["torch"], tensor.detach().cpu()
    return (
        tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()
    )
