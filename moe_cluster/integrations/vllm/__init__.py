"""A vLLM plugin: with `MOE_CLUSTER_ADDRESS` set, vLLM's routed experts are computed by moe-cluster.

vLLM logs and then ignores a plugin that fails to import, so this module imports nothing that can fail.
"""

import os
import re

from moe_cluster.errors import ConfigError
from moe_cluster.spec import layer_list

ADDRESS = "MOE_CLUSTER_ADDRESS"
IGNORE_SETTING = "MOE_CLUSTER_IGNORE_SETTING"
KEEP_LAYERS = "MOE_CLUSTER_KEEP_LAYERS"
BREAKABLE_GRAPHS = "VLLM_USE_BREAKABLE_CUDAGRAPH"  # vLLM's other graphs break only at operators that it compiles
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
    try:
        kept = layer_list(listed) if (listed := os.environ.get(KEEP_LAYERS, "").strip()) else ()
    except ConfigError as error:
        raise ConfigError(f"{KEEP_LAYERS}: {error}") from None
    from vllm.platforms import current_platform

    if current_platform.is_cuda_alike():  # before any of vLLM's attention is imported, which reads it
        os.environ.setdefault(BREAKABLE_GRAPHS, "1")
    from moe_cluster.integrations.vllm import loader, method

    if current_platform.is_tpu():
        from moe_cluster.integrations.vllm import tpu

        tpu.install()
        method.install(tpu.TpuMethod)
    else:
        method.install(method.ClusterMethod)
    loader.install(address, kept)


def _require_supported_vllm() -> None:
    import vllm

    if not vllm.__version__.startswith(f"{SUPPORTED_RELEASE}."):
        raise ConfigError(
            f"the moe-cluster plugin works with vLLM {SUPPORTED_RELEASE}, and this is {vllm.__version__}; "
            f"install {REQUIREMENT} or unset {ADDRESS}"
        )
