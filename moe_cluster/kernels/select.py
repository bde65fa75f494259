"""Picks the kernel for a platform.

The TPU's and the GPU's kernels are imported only when they are chosen. One needs Pallas, which is experimental,
and the other Triton: an environment that lacks what one of them needs must still run the others.
"""

import logging
from typing import TYPE_CHECKING, TypeGuard

import jax

from moe_cluster.errors import ConfigError, one_line
from moe_cluster.kernels.contract import Kernel
from moe_cluster.kernels.cpu import native
from moe_cluster.kernels.xla import XlaKernel

if TYPE_CHECKING:
    from moe_cluster.kernels.tpu.grouped import PallasKernel

log = logging.getLogger(__name__)

_PREFERRED = {"cpu": "cpu", "tpu": "pallas", "gpu": "triton"}
_NEEDS = {
    "pallas": "install a JAX that supports it",
    "triton": "on Python 3.12 or later install moe-cluster's `gpu` extra, or for the interpreter triton and torch",
}


def select_kernel(name: str, platform: str, threads: int) -> Kernel:
    """`name` is `auto`, `pallas`, `triton`, `xla`, `cpu` or `cpu:INSTRUCTION_SET`.

    `threads` is for the native CPU kernel. Off their own platforms, `pallas` and `triton` run in an interpreter.
    If a kernel is unavailable, `auto` warns and takes `xla`, and any other name raises `ConfigError`.
    """
    platform = "gpu" if platform == "cuda" else platform  # JAX's backend is cuda, and its devices say gpu
    family, _, instruction_set = name.partition(":")
    if name == "auto":
        family = _PREFERRED.get(platform, "xla")
        if family == "cpu" and not native.is_built():
            return _fall_back(native.NOT_BUILT)
    if family == "xla":
        return XlaKernel()
    if family == "cpu":
        if platform != "cpu":
            raise ConfigError(f"the native CPU kernel cannot run on {platform} devices")
        return native.NativeKernel(instruction_set or native.instruction_sets()[0], threads)
    try:
        return _import_kernel(family, platform)
    except (ImportError, AttributeError) as error:  # A module is missing, or a name in one.
        why = f"the {family} kernel is unavailable with JAX {jax.__version__} ({one_line(error)}); {_NEEDS[family]}"
        if name == "auto":
            return _fall_back(why)
        raise ConfigError(f"{why}, or use the xla kernel") from error


def is_pallas(kernel: Kernel) -> TypeGuard["PallasKernel"]:
    """Whether this is the TPU's kernel. It goes by name, because `isinstance` would need the import."""
    return kernel.name.startswith("pallas")


def _fall_back(why: str) -> Kernel:
    log.warning("%s; using the much slower XLA kernel", why)
    return XlaKernel()


def _import_kernel(family: str, platform: str) -> Kernel:
    if family == "pallas":
        from moe_cluster.kernels.tpu.grouped import PallasKernel

        return PallasKernel(interpreted=platform != "tpu")

    from moe_cluster.kernels.gpu.grouped import TritonKernel

    return TritonKernel(interpreted=platform != "gpu")
