"""What the plugin needs of vLLM's own settings."""

from typing import Any

from vllm.config import CUDAGraphMode
from vllm.logger import init_logger

from moe_cluster.errors import ConfigError
from moe_cluster.integrations.vllm import ADDRESS, LOCAL

log = init_logger("vllm.moe_cluster")  # under vLLM's name, to get its handlers


def require_supported(config: Any, address: str) -> None:
    """`config` is a `VllmConfig`."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    refusals = {
        "--enable-lora: its adapters are fused with vLLM's own expert weights": config.lora_config is not None,
        "--enable-eplb: the service places the experts; use `moe-cluster rebalance`": parallel.enable_eplb,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        f"--all2all-backend {parallel.all2all_backend}: it works only with vLLM's own expert kernels": (
            parallel.all2all_backend not in ("allgather_reducescatter", "naive")
        ),
        f"{ADDRESS}={LOCAL} on {ranks} tensor or data parallel ranks: each would hold every expert; use a server": (
            address == LOCAL and ranks > 1
        ),
    }
    for what, refused in refusals.items():
        if refused:
            raise ConfigError(f"the moe-cluster plugin does not support {what}")


def adapt_compilation(config: Any) -> None:
    # Part of the compile cache's key, which would otherwise be stock vLLM's.
    config.additional_config["moe_cluster"] = True
    if config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE:
        log.warning("moe-cluster switches CUDA graphs off: replaying one would skip its calls")
        config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
