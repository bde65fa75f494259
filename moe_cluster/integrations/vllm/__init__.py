"""A vLLM plugin: with `MOE_CLUSTER_ADDRESS` set, vLLM's routed experts are computed by moe-cluster.

vLLM logs and then ignores a plugin that fails to import, so this module imports nothing that can fail.
"""

import os
import re

from moe_cluster.errors import ConfigError

ADDRESS = "MOE_CLUSTER_ADDRESS"
LOCAL = "local"
SUPPORTED_RELEASE = "0.32"  # the hooks are private, and change between releases
REQUIREMENT = f"'vllm=={SUPPORTED_RELEASE}.*'"


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    address = os.environ.get(ADDRESS, "").strip()
    if not address:
        return
    if address != LOCAL and not all(re.fullmatch(r"[^\s/]+:\d+", part.strip()) for part in address.split(",")):
        raise ConfigError(f"{ADDRESS} must be HOST:PORT or {LOCAL}; got {address!r}")
    _require_supported_vllm()
    from moe_cluster.integrations.vllm import loader, method

    method.install()
    loader.install(address)


def _require_supported_vllm() -> None:
    import vllm
    from vllm.platforms import current_platform

    if current_platform.is_tpu():
        raise ConfigError(
            f"vLLM on TPU traces its whole forward into one XLA program, which cannot make a remote call; unset "
            f"{ADDRESS}, and use moe_cluster.integrations.torchax to run our layer inside that program"
        )
    if not vllm.__version__.startswith(f"{SUPPORTED_RELEASE}."):
        raise ConfigError(
            f"the moe-cluster plugin works with vLLM {SUPPORTED_RELEASE}, and this is {vllm.__version__}; "
            f"install {REQUIREMENT} or unset {ADDRESS}"
        )
