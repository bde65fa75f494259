"""What differs between the JAX versions that we support. The kernels' own source is the same for all."""

import os

import jax

from moe_cluster.errors import ConfigError


def check_interpreter_threads(devices: int, cores: int) -> None:
    """Refuses a mesh on which an older interpreter would hang.

    Each interpreted device holds one of the CPU backend's threads, and copying a large buffer needs another.
    """
    if jax.__version_info__ >= (0, 12):
        return
    asked = os.environ.get("PJRT_NPROC", "")  # XLA's own setting, which it read when JAX started
    threads = max(int(asked) if asked.isdecimal() else cores, len(jax.local_devices(backend="cpu")))
    if threads <= devices:
        raise ConfigError(
            f"the Pallas interpreter of JAX {jax.__version__} would hang with {devices} devices on {threads} threads: "
            f"set PJRT_NPROC={2 * devices} before JAX starts"
        )
