"""Picks the kernel for a platform."""

import logging

from moe_cluster.errors import ConfigError
from moe_cluster.kernels.contract import Kernel
from moe_cluster.kernels.cpu import native
from moe_cluster.kernels.gpu import TritonKernel
from moe_cluster.kernels.tpu.grouped import PallasKernel
from moe_cluster.kernels.xla import XlaKernel

log = logging.getLogger(__name__)


def select_kernel(name: str, platform: str, threads: int) -> Kernel:
    """`name` is `auto`, `pallas`, `triton`, `xla`, `cpu` or `cpu:INSTRUCTION_SET`.

    `threads` is for the native CPU kernel. Off their own platforms, `pallas` and `triton` run in an interpreter.
    """
    platform = "gpu" if platform == "cuda" else platform  # JAX's backend is cuda, and its devices say gpu
    family, _, instruction_set = name.partition(":")
    if name == "auto":
        family = {"cpu": "cpu", "tpu": "pallas", "gpu": "triton"}.get(platform, "xla")
        if family == "cpu" and not native.is_built():
            log.warning("%s; using the much slower XLA kernel", native.NOT_BUILT)
            family = "xla"
    if family == "pallas":
        return PallasKernel(interpreted=platform != "tpu")
    if family == "triton":
        return TritonKernel(interpreted=platform != "gpu")
    if family == "xla":
        return XlaKernel()
    if platform != "cpu":
        raise ConfigError(f"the native CPU kernel cannot run on {platform} devices")
    return native.NativeKernel(instruction_set or native.instruction_sets()[0], threads)
