"""What the plugin needs of vLLM's own settings."""

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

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
        "adaptive verification of drafts: it needs full CUDA graphs": (
            config.speculative_config and config.speculative_config.enable_adaptive_verification
        ),
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        f"--all2all-backend {parallel.all2all_backend}: it works only with vLLM's own expert kernels": (
            parallel.all2all_backend not in ("allgather_reducescatter", "naive")
        ),
        f"{ADDRESS}={LOCAL} on {ranks} tensor or data parallel ranks: each would hold every expert; use a server": (
            address == LOCAL and ranks > 1 and not current_platform.is_tpu()
        ),
    }
    for what, refused in refusals.items():
        if refused:
            raise ConfigError(f"the moe-cluster plugin does not support {what}")


def is_draft(config: Any, model_config: Any, prefix: str) -> bool:
    """Whether this model only proposes tokens: a draft model, or prediction layers."""
    speculation = config.speculative_config
    if speculation is None or model_config is speculation.target_model_config:
        return False
    return prefix == "draft_model" or model_config is speculation.draft_model_config


def predicts(config: Any) -> bool:
    """Whether the model's own prediction layers propose tokens."""
    return config.speculative_config is not None and config.speculative_config.method == "mtp"
