"""The MoE settings of some published models. `--models` adds any others, from their own config.json."""

from typing import Any

_ONE_LAYER = {"num_hidden_layers": 1, "dtype": "bfloat16", "hidden_act": "silu"}
_BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_QWEN3 = _ONE_LAYER | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_GPT_OSS = _ONE_LAYER | {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": {"quant_method": "mxfp4"},
}
_DEEPSEEK_V3 = _ONE_LAYER | {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 0,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}

PUBLISHED: dict[str, dict[str, Any]] = {
    "Qwen3-30B-A3B-FP8": _QWEN3 | _BLOCK_FP8,
    "gpt-oss-20b": _GPT_OSS,
    "Qwen3-30B-A3B": _QWEN3,
    "DeepSeek-V3": _DEEPSEEK_V3 | _BLOCK_FP8,
}
