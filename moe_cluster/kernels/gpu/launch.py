"""Two ways to run the Triton program inside a JAX one: on a GPU through jax-triton, or in Triton's interpreter."""

import importlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import jax
import numpy as np
import triton

from moe_cluster.arrays import FLOATS

_interpreting = threading.Lock()  # The interpreter patches Triton's language while it runs.


@dataclass(frozen=True)
class Launch:
    """Its arrays aside, all that one run of `grouped_product` needs."""

    programs: int
    out: jax.ShapeDtypeStruct
    constants: Mapping[str, Any]
    num_stages: int
    num_warps: int = 4


def import_product(interpreted: bool) -> ModuleType:
    """Triton decides how a function will run when it is defined, so a process gets only the first way it asks for."""
    importlib.import_module("torch" if interpreted else "jax_triton")  # If it is missing, this is the time to say so.
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = interpreted
        return importlib.import_module("moe_cluster.kernels.gpu.product")


def on_gpu(launch: Launch, arrays: Sequence[jax.Array]) -> jax.Array:
    import jax_triton
    from jax._src.interpreters.partial_eval import dce_rules

    # jax-triton 0.4.1's rule for dead code has a form that JAX 0.12.2 cannot call. JAX's default suits this call.
    dce_rules.pop(jax_triton.triton_lib.triton_kernel_call_p, None)
    return jax_triton.triton_call(
        *arrays,
        kernel=import_product(False).grouped_product,
        out_type=launch.out,
        grid=launch.programs,
        name="grouped_product",
        num_warps=launch.num_warps,
        num_stages=launch.num_stages,
        **launch.constants,
    )


def in_interpreter(launch: Launch, arrays: Sequence[jax.Array]) -> jax.Array:
    return jax.pure_callback(lambda *given: interpret(launch, [np.array(one) for one in given]), launch.out, *arrays)


def interpret(launch: Launch, arrays: Sequence[np.ndarray]) -> np.ndarray:
    """What the program does not write reads as NaN."""
    import torch

    def as_tensor(array: np.ndarray) -> Any:
        is_bfloat16 = array.dtype == FLOATS["bfloat16"]
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)

    out = np.full(launch.out.shape, np.nan, launch.out.dtype)
    constants = {**launch.constants, "IN_FLOAT32": True}  # It cannot multiply bfloat16, and the values are the same.
    with _interpreting, np.errstate(all="ignore"):
        import_product(True).grouped_product[(launch.programs,)](*map(as_tensor, (*arrays, out)), **constants)
    return out
