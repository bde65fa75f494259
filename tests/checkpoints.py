"""Tiny checkpoints that transformers writes, and its own blocks as the oracle."""

import json

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from moe_cluster.spec import Choices

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_SMALL = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 96,
    "intermediate_size_mlp": 48,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 40,
    "shared_intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "num_experts": 8,
    "num_local_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
    "mlp_only_layers": [1],
    "interleave_moe_layer_step": 2,
    "swiglu_limit": 1.5,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "index_n_heads": 2,
    "index_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_PARTICULAR = {
    "deepseek_v2": {"topk_method": "group_limited_greedy"},
    "qwen3_moe": {"norm_topk_prob": True},
    "qwen3_next": {"num_hidden_layers": 4},
    "qwen3_5_moe_text": {"num_hidden_layers": 4},
    "granitemoehybrid": {"layer_types": ["attention"] * 3, "mamba_n_heads": 4},
    "llama4_text": {"num_hidden_layers": 4, "num_experts_per_tok": 2},
}


def tiny_model(model_type, seed=0, **changes):
    """In float32, with every bias non-zero."""
    known = transformers.AutoConfig.for_model(model_type).to_dict()
    settings = {key: value for key, value in _SMALL.items() if key in known} | _PARTICULAR.get(model_type, {}) | changes
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for name, tensor in model.state_dict().items():
        if any(part in name for part in (".mlp.", ".block_sparse_moe.", ".feed_forward.")):
            tensor.normal_(0, 0.15)
    return model.eval()


def write_tiny(model_type, folder, **changes):
    """Saves a tiny model in the hub's layout, and returns it."""
    model = tiny_model(model_type, **changes)
    model.save_pretrained(folder)
    return model


def write_tokenizer(folder):
    """Its words are w0 to w95."""
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(96)}, "w3"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")
    tokenizer.save_pretrained(folder)
    return tokenizer


def moe_blocks(model):
    layers = getattr(model.model, "language_model", model.model).layers
    return {n: block for n, layer in enumerate(layers) for block in layer.children() if hasattr(block, "experts")}


@torch.no_grad()
def block_output(block, x):
    y = block(torch.from_numpy(np.asarray(x, np.float32))[None])
    return (y[0] if isinstance(y, tuple) else y).reshape(x.shape).numpy()


def edit_config(folder, **changes):
    """A value of None removes the key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not None or key not in changes}
    (folder / "config.json").write_text(json.dumps(kept))


def edit_tensors(folder, edit):
    """`edit(name, tensor)` returns the tensors that take its place, or None to keep it."""
    edited = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        replacement = edit(name, tensor)
        edited |= {name: tensor} if replacement is None else replacement
    copies = {name: tensor.contiguous().clone() for name, tensor in edited.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


def add_prediction_layer(folder):
    """To a tiny model of three layers. Its weights are twice the last layer's."""
    tensors = load_file(folder / "model.safetensors")
    own = {name.replace("layers.2.", "layers.3."): 2 * one for name, one in tensors.items() if "layers.2." in name}
    own |= {f"model.layers.3.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm", "shared_head.norm")}
    own |= {f"model.layers.3.{name}.weight": torch.ones(96, 64) for name in ("embed_tokens", "shared_head.head")}
    save_file(tensors | own | {"model.layers.3.eh_proj.weight": torch.ones(64, 128)}, folder / "model.safetensors")
    edit_config(folder, num_nextn_predict_layers=1)


def quantise_fp8_blocks(folder, block, wanted):
    """As DeepSeek ships it, for the matrices whose name `wanted` accepts."""

    def edit(name, tensor):
        if not name.endswith("proj.weight") or not wanted(name):
            return None
        padded = torch.nn.functional.pad(tensor, (0, -tensor.shape[1] % block, 0, -tensor.shape[0] % block))
        peaks = padded.unflatten(1, (-1, block)).unflatten(0, (-1, block)).abs().amax(dim=(1, 3))
        scales = peaks / 448 * (1 + 3 * torch.rand(peaks.shape))  # unequal, so that the wrong block's shows
        spread = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)[: tensor.shape[0], : tensor.shape[1]]
        return {name: (tensor / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    edit_tensors(folder, edit)
    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    edit_config(folder, quantization_config=scheme)


def randomise_as_mxfp4(folder):
    """Replaces a gpt-oss checkpoint's expert matrices with random MXFP4 ones, as OpenAI ships them."""

    def edit(name, tensor):
        if not name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            return None
        grid = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks, scales = torch.randint(256, (*grid, 16)), torch.randint(120, 124, grid)
        return {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}

    edit_tensors(folder, edit)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})


def digest_of(model, layer):
    """As a host that held the whole layer would give it."""
    return model.as_read({layer: model.read_hashes(layer)}, Choices()).digest(layer)
