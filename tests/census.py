"""Finds the MoE language models of the installed transformers, and builds each of them tiny."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

_SIZES = {
    r"vocab_size(_per_layer_input)?|unpadded_vocab_size": 96,
    r"hidden_size|d_model|embed_dim|(out|text|output|decoder)_hidden_size": 64,
    r"(moe_intermediate|expert_ffn_hidden)_size": 32,
    r"\w*intermediate_size\w*|ffn_hidden_size|share_expert_dim|moe_hidden_size": 48,
    r"num_(hidden_)?layers|n_layers": 4,
    r"num_(attention_|key_value_)?heads|n_heads|kv_n_heads|linear_num_\w*heads|mamba_n(um)?_heads|swa_num\w*heads": 4,
    r"(\w+_)?head_dim|kv_channels|\w+_lora_rank|router_hidden_size|hidden_size_per_layer_input": 16,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"num_experts_per_tok|moe_top_?k|moe_k|top_k_experts": 2,
    r"n_group|zero_expert_num": 4,
    r"topk_group|index_n_heads|o_groups|n_groups|mamba_n_groups|depth": 2,
    r"first_k_dense_replace|num_dense_layers": 1,
    r"swiglu_limit|mlp_gate_softcap|moe_router_logit_softcapping": 1.5,
    r"\w*routed_scaling_factor|route_scale|\w*router_scaling_factor|mlp_up_softcap": 2.5,
    r"encoder_(attention_heads|layers)|index_num_heads": 1,
    r"encoder_ffn_dim|output_dim|downsample_hidden_size|projector_hidden_size": 64,
    r"adapter_(in_dim|input_size|out_dim)": 64,
    r"pad_token_id": 0,
    r"bos_token_id": 1,
    r"eos_token_id": 2,
    r"ssm_state_size|mamba_d_state|(mamba_)?chunk_size": 8,
}


def _sections(*sizes):
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}


# What a type needs to be a valid MoE model at these sizes, and settings that would otherwise go untested.
_PARTICULAR = {
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "granitemoehybrid": {"layer_types": ["attention"] * 4},
    "gemma4_text": {"enable_moe_block": True},
    "doge": {"is_moe": True, "num_experts": 16},
    "cohere2_moe": {"num_shared_experts": 1, "expert_selection_fn": "sigmoid"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "bailing_hybrid": {
        "layer_group_size": 2,
        "expert_swiglu_limit_list": [0, 0, 1, 2],
        "share_expert_swiglu_limit_list": [0, 1, 0, 0.5],
    },
    "step3p5": {
        "swiglu_limits": [0, 0, 1, 2],
        "swiglu_limits_shared": [0, 1, 0, 0.5],
        "moe_layers_enum": "1,2,3",
        "sliding_window": 8,
    },
    "ernie4_5_vl_moe_text": {"rope_parameters": _sections(3, 3, 2), "moe_intermediate_size": [32, 16]},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]},
    "nemotron_h": {"moe_latent_size": 32},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8}},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 32},
    "dots3_note_vision_encoder": {"per_layer_config": {}, "mlp_layer_types": ["dense", "sparse"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"qk_head_dim": 32},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "glm4v_moe_text": {"rope_parameters": _sections(1, 1, 2)},
    "hy_v4_vl_text": {"rope_parameters": _sections(2, 3, 3)},
    "qwen3_omni_moe_text": {"rope_parameters": _sections(2, 3, 3)},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 48},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 16, "indexer_compress_ratio": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_types():
    """Each `model_type` that generates text, and whose modelling code has experts."""
    root = Path(transformers.__file__).parent / "models"

    def has_experts(model_type):
        folder = root / configuration_auto.model_type_to_module_name(model_type)
        sources = (path.read_text() for path in folder.glob("modeling_*.py"))
        return any(re.search(r"^class \w*(Experts|MoE)\(", source, re.MULTILINE) for source in sources)

    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    names = {*causal, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    return sorted({*filter(has_experts, names), "kimi_k25"})  # That one wraps DeepSeek-V3's code.


def tiny_settings(config_class, changes):
    settings = {}
    for field in dataclasses.fields(config_class):
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, field.name)), None)
        if size is not None and not isinstance(field.default, list | tuple):
            settings[field.name] = size
    for name, nested in config_class.sub_configs.items():
        kind = type(getattr(config_class(), name)) if nested is transformers.AutoConfig else nested
        if dataclasses.is_dataclass(kind):
            settings[name] = tiny_settings(kind, changes if name == "text_config" else {})
            settings[name] |= {"model_type": kind.model_type} if nested is transformers.AutoConfig else {}
    own = {} if "text_config" in config_class.sub_configs else changes
    return settings | _PARTICULAR.get(config_class.model_type, {}) | own


def auto_class(model_type):
    causal = model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModelForImageTextToText


def build(model_type, **changes):
    """In float32. Every weight of an MoE block is random and large, so that a wrong expert shows in the logits."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**tiny_settings(config_class, changes))
    with torch.device("meta"):
        size = auto_class(model_type).from_config(config).num_parameters()
    assert size < 150e6, f"{size} parameters is not tiny"
    torch.manual_seed(0)
    model = auto_class(model_type).from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).argsort()[:, : tensor.shape[1]])
        elif re.search(
            r"\.(mlp|block_sparse_moe|feed_forward|ffn|experts|router|gate|shared_experts|fc\d_latent_proj)\.", name
        ):
            tensor.normal_(0, 0.15)
    return model.eval()


def logits(model, ids):
    torch.manual_seed(0)  # A diffusion model starts from noise.
    return model(ids).logits
