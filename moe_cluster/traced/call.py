"""A forward call inside a JAX program. Its arrays have shapes and no values yet, and the layer may be traced too."""

from typing import Any, NamedTuple, NoReturn, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from moe_cluster.arrays import to_numpy
from moe_cluster.calls import Description, Inputs, check_call, check_ids
from moe_cluster.errors import GradientError, InvalidArgumentError

T = TypeVar("T")

_INT32 = np.iinfo(np.int32)


@jax.custom_jvp
def without_gradient(inputs: T) -> T:
    """Raises if a gradient is asked for. Some kernels and exchanges would otherwise give zero, and no error."""
    return inputs


@without_gradient.defjvp
def _refuse_gradient(inputs: object, tangents: object) -> NoReturn:
    raise GradientError()


class TracedCall(NamedTuple):
    layer: int | jax.Array
    candidates: list[int]  # the layers that it may be, and whose shapes fit
    x: jax.Array
    routing: list[jax.Array]  # none, the logits, or the ids and weights: in 32 bits, with x's leading dimensions

    @classmethod
    def of(cls, served: Description, layer: Any, x: Any, *routing: Any) -> "TracedCall":
        """Raises what a plain call with these shapes and dtypes would."""
        if _is_tracer(layer):
            if layer.shape or not jnp.issubdtype(layer.dtype, jnp.integer):
                raise InvalidArgumentError(f"layer: expected a layer's number, got {layer.dtype}{list(layer.shape)}")
            layer, infos = _in_32_bits(layer), served.layers
        else:
            infos = (served.layer(layer),)
            layer = infos[0].layer
        given = {
            field: array if isinstance(array, jax.Array) else to_numpy(field, array)
            for field, array in zip(Inputs._fields, (x, *routing), strict=True)
            if array is not None
        }
        no_rows = Inputs(**{field: _stand_in(field, array) for field, array in given.items()}).flat().rows(0, 0)
        candidates, errors = [], []
        for info in infos:
            try:
                check_call(info, no_rows)
                if isinstance(given.get("topk_ids"), np.ndarray):
                    check_ids(Inputs(**given).flat().topk_ids, info)  # type: ignore[arg-type]
                candidates.append(info.layer)
            except InvalidArgumentError as error:
                errors.append(error)
        if not candidates:
            raise errors[0]
        x, *rest = without_gradient([jnp.asarray(array) for array in given.values()])
        return cls(layer, candidates, x, [_in_32_bits(a).reshape(*x.shape[:-1], a.shape[-1]) for a in rest])


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _stand_in(field: str, array: Any) -> np.ndarray:
    """Zeros of the same shape, which take no memory."""
    return np.broadcast_to(to_numpy(field, np.zeros((), array.dtype)), array.shape)


def _in_32_bits(array: jax.Array) -> jax.Array:
    """An integer that does not fit stays out of range. A plain cast could turn it into a good id."""
    if not jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(jnp.float32)
    own = jnp.iinfo(array.dtype)
    return jnp.clip(array, max(own.min, _INT32.min + 1), min(own.max, _INT32.max)).astype(jnp.int32)
