"""The built-in families, by `model_type`. Defaults are those of transformers' config classes."""

from dataclasses import replace
from typing import Any

from moe_cluster.checkpoint import rules
from moe_cluster.checkpoint.family import Family, Names, every_layer, hidden_act
from moe_cluster.checkpoint.rules import after_dense_layers, by_client, routing, width
from moe_cluster.spec import Activation

_STACKS = Names().stacks
_WIDE = "intermediate_size"

GRANITE = Family(
    rules.softmax_of_chosen,
    Names(
        blocks=("block_sparse_moe",),
        routers=("router.layer", "router"),
        stacks=(("input_linear.weight", "output_linear.weight"), *_STACKS),
    ),
    width_key=_WIDE,
)
MIXTRAL = Family(
    rules.renormalized_softmax, Names(blocks=("block_sparse_moe", "mlp"), projections=("w1", "w3", "w2")), _WIDE
)
MINIMAX_M2 = Family(
    routing(score="sigmoid", renormalize=True, selection_bias=True),
    replace(MIXTRAL.names, selection_bias="e_score_correction_bias"),
    _WIDE,
)
OLMOE = Family(rules.softmax, width_key=_WIDE)
QWEN3 = Family(rules.softmax, is_moe=rules.qwen_layers)
QWEN2 = replace(
    QWEN3,
    names=Names(shared="shared_expert", shared_gate="shared_expert_gate"),
    shared_width=width("shared_expert_intermediate_size"),
)
DEEPSEEK = Family(
    rules.grouped_sigmoid, shared_width=width("n_shared_experts", "moe_intermediate_size"), is_moe=after_dense_layers
)
GPT_OSS = Family(
    routing(select_first=True, router_bias=True),
    Names(routers=("router",), transposed=True, interleaved=True),
    _WIDE,
    activation=rules.swigluoai,
    expert_bias=True,
)
LLAMA4 = Family(
    routing(score="sigmoid", select_first=True),
    Names(blocks=("feed_forward",), routers=("router",), transposed=True, shared="shared_expert"),
    _WIDE,
    shared_width=width(_WIDE),
    is_moe=rules.llama4_layers,
    gates_on="input",
)


def _like_deepseek_v3(dense_layers: int, scale: float, groups: tuple[int, int] = (1, 1), **changes: Any) -> Family:
    usual = {"norm_topk_prob": True, "n_shared_experts": 1, "n_group": groups[0], "topk_group": groups[1]}
    usual |= {"first_k_dense_replace": dense_layers, "routed_scaling_factor": scale}  # type: ignore[dict-item]
    return replace(DEEPSEEK, **changes | {"defaults": usual | changes.get("defaults", {})})


_RENORMALIZED = {"norm_topk_prob": True}
_CLAMPED = rules.clamped("clamp_silu", "swiglu_limit", 10.0)
_CLAMPED_BY_LAYER: dict[str, Any] = {
    "activation": rules.clamped("silu_clamp", "swiglu_limits"),
    "form": rules.shared_activation(rules.clamped("silu_clamp", "swiglu_limits_shared")),
}
_UNGATED_SHARED = replace(QWEN2, names=Names(), defaults=_RENORMALIZED)
_DEEPSEEK_V2 = replace(DEEPSEEK, routing=rules.deepseek_v2, defaults={"n_shared_experts": 2})
_INKLING_NAMES = Names(stacks=(("experts.w13_weight", "experts.w2_weight"),), interleaved=True)
_KOLIBRI = replace(
    _UNGATED_SHARED,
    routing=routing("renormalize", score="sigmoid", select_first=True, selection_bias=True),
    names=Names(selection_bias="../moe.router.expert_bias"),
    defaults={},
)
_GEMMA4 = Family(
    by_client("its router reads the residual stream, not the experts' input"),
    Names(blocks=("",)),
    is_moe=lambda config, layer: config.flag("enable_moe_block"),
    activation=lambda config: hidden_act(config, "hidden_activation"),
    defaults={"hidden_activation": "gelu_pytorch_tanh"},
)

# A key lists the types of one family. A model that also sees images goes by its `text_config`'s type, if it has one.
_FAMILIES: dict[str, Family | str] = {
    # All but the first keep a shared MLP outside the MoE block, so it stays with the engine.
    "granitemoe granitemoeshared granitemoehybrid granitemoe_swa": GRANITE,
    "mixtral minimax": MIXTRAL,
    "phimoe": replace(MIXTRAL, routing=rules.sparsemixer),
    "minimax_m2": MINIMAX_M2,
    "minimax_m3 minimax_m3_vl_text": replace(
        MINIMAX_M2,
        routing=rules.biased_sigmoid,
        shared_width=width("shared_intermediate_size"),
        is_moe=after_dense_layers,
        activation=rules.swigluoai,
        defaults={"routed_scaling_factor": 2.0},
    ),
    "olmoe flex_olmo": OLMOE,
    "qwen2_moe": QWEN2,
    "qwen3_moe": QWEN3,
    "qwen3_omni_moe_text": replace(QWEN3, defaults=_RENORMALIZED),
    "qwen3_vl_moe_text": replace(QWEN3, routing=rules.renormalized_softmax, names=Names(transposed=None)),
    "qwen3_next qwen4_exp_text qwen4_moe_text": replace(QWEN2, defaults=_RENORMALIZED),
    "qwen3_5_moe_text": replace(QWEN2, routing=rules.renormalized_softmax),
    "mellum": Family(rules.softmax, is_moe=after_dense_layers, defaults=_RENORMALIZED),
    "lara_mini": _UNGATED_SHARED,
    "flint": replace(
        _UNGATED_SHARED,
        routing=routing("renormalize", score="sigmoid"),
        defaults=_RENORMALIZED | {"mlp_only_layers": [0, 1]},
    ),
    "kolibri1": _KOLIBRI,
    "kolibri1_1": replace(_KOLIBRI, defaults={"mlp_only_layers": [0, 1]}),
    "deepseek": replace(DEEPSEEK, routing=rules.deepseek),
    "deepseek_v2 deepseek_ocr2_text": _DEEPSEEK_V2,
    "unlimited_ocr_text": replace(_DEEPSEEK_V2, defaults={"n_shared_experts": 2, "first_k_dense_replace": 1}),
    "deepseek_v3 deepseek_v32 kimi_k2": _like_deepseek_v3(3, 2.5, (8, 4)),
    "deepseek_v4": _like_deepseek_v3(
        0,
        1.5,
        routing=rules.deepseek_v4,
        names=Names(blocks=("ffn", "mlp"), projections=("w1", "w3", "w2")),
        shared_width=width("moe_intermediate_size"),
        is_moe=every_layer,
        activation=_CLAMPED,
    ),
    "dots1": DEEPSEEK,
    "dots3_note_text": _like_deepseek_v3(
        1, 1.0, shared_width=width("n_shared_experts", "shared_experts_intermediate_size")
    ),
    "glm4_moe glm4v_moe_text": _like_deepseek_v3(1, 1.0),
    "glm4_moe_lite": _like_deepseek_v3(1, 1.8),
    "glm_moe_dsa": _like_deepseek_v3(3, 2.5),
    "glm5_next_text": _like_deepseek_v3(3, 2.5, activation=_CLAMPED),
    "solar_open": _like_deepseek_v3(0, 1.0, is_moe=every_layer),
    "axk1": _like_deepseek_v3(1, 2.5, routing=by_client("its block ends in a norm, which stays with the engine")),
    "axk2 exaone_moe": _like_deepseek_v3(1, 2.5),
    "minicpm5_moe": _like_deepseek_v3(1, 3.66),
    "beam": _like_deepseek_v3(3, 2.5, (8, 4), defaults={"n_shared_experts": 0}),
    "mimo_v2_flash": _like_deepseek_v3(1, 1.0, defaults={"n_shared_experts": 0}),
    "kimi_linear": _like_deepseek_v3(
        1,
        2.446,
        names=replace(MIXTRAL.names, latent=("routed_expert_down_proj", "routed_expert_norm", "routed_expert_up_proj")),
        form=rules.latent,
    ),
    "bailing_hybrid": _like_deepseek_v3(2, 2.5, (8, 4), **_CLAMPED_BY_LAYER),
    "step3p5 step3p7": _like_deepseek_v3(
        3,
        1.0,
        routing=rules.biased_sigmoid,
        names=Names(
            blocks=("moe", "mlp"),
            stacks=(("gate_proj.weight", "up_proj.weight", "down_proj.weight"),),
            shared="../share_expert",
        ),
        shared_width=width("share_expert_dim"),
        **_CLAMPED_BY_LAYER,
    ),
    "afmoe": _like_deepseek_v3(1, 1.0, routing=rules.biased_sigmoid, defaults={"n_shared_experts": 2}),
    "hy_v3": _like_deepseek_v3(1, 2.826, routing=rules.biased_sigmoid),
    "hy_v4 hy_v4_vl_text": _like_deepseek_v3(1, 2.827, activation=_CLAMPED, form=rules.shared_activation(hidden_act)),
    "hunyuan_v1_moe": Family(rules.renormalized_softmax, width_key=_WIDE, shared_width=width(_WIDE)),
    "laguna": _like_deepseek_v3(1, 1.0, routing=rules.laguna, shared_width=QWEN2.shared_width),
    "lfm2_moe": _like_deepseek_v3(
        2, 1.0, routing=rules.lfm2, names=Names(blocks=("feed_forward",)), defaults={"n_shared_experts": 0}
    ),
    "mistral4": _like_deepseek_v3(0, 1.0, routing=routing("renormalize", "scale", "groups")),
    "mistral_large4_text": _like_deepseek_v3(
        1, 1.0, routing=routing("scale", "groups", renormalize=True), names=Names(blocks=("", "mlp"))
    ),
    "ernie4_5_moe": replace(
        _DEEPSEEK_V2, routing=routing(renormalize=True, selection_bias=True), is_moe=rules.ernie_layers
    ),
    "cohere2_moe": Family(
        rules.cohere,
        width_key=_WIDE,
        shared_width=width("n_shared_experts", _WIDE),
        is_moe=after_dense_layers,
        defaults=_RENORMALIZED,
        form=rules.averaged_with_shared,
    ),
    "aria_text": Family(
        rules.softmax_of_chosen,
        Names(stacks=(("experts.fc1.weight", "experts.fc2.weight"), *_STACKS), transposed=True),
        _WIDE,
        width("n_shared_experts", _WIDE),
        defaults={"n_shared_experts": 2},
    ),
    "jamba": Family(routing(), Names(blocks=("feed_forward",)), _WIDE, is_moe=rules.jamba_layers),
    "dbrx": Family(
        rules.dbrx,
        Names(blocks=("ffn",), stacks=(("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"),), flat=True),
        "ffn_hidden_size",
        activation=lambda config: hidden_act(replace(config, values=config.get("ffn_act_fn", {})), "name"),
        defaults={"moe_normalize_expert_weights": 1},
        hidden_key="d_model",
        num_layers=lambda config: config.count("n_layers"),
    ),
    "jetmoe": Family(
        by_client("its block ends in a bias, which stays with the engine"),
        replace(GRANITE.names, blocks=("mlp",)),
        _WIDE,
        activation=lambda config: hidden_act(config, "activation_function"),
    ),
    "longcat_flash": Family(
        rules.longcat,
        width_key="expert_ffn_hidden_size",
        defaults={"zero_expert_num": 256, "routed_scaling_factor": 6.0},
        num_layers=lambda config: config.count("num_layers"),
    ),
    "nemotron_h": _like_deepseek_v3(
        0,
        1.0,
        names=Names(blocks=("mixer",)),
        shared_width=width("moe_shared_expert_intermediate_size"),
        is_moe=lambda config, layer: rules.nemotron_blocks(config)[layer],
        activation=lambda config: hidden_act(config, "mlp_hidden_act"),
        defaults={"mlp_hidden_act": "relu2"},
        gated=False,
        form=rules.latent,
        num_layers=lambda config: len(rules.nemotron_blocks(config)),
    ),
    "gpt_oss": GPT_OSS,
    "llama4 llama4_text": LLAMA4,
    "gemma4_text": _GEMMA4,
    "diffusion_gemma_text": replace(_GEMMA4, is_moe=every_layer),
    "inkling_text": Family(
        by_client("its shared experts' gates are normalised with the routed ones"),
        _INKLING_NAMES,
        is_moe=after_dense_layers,
    ),
    "inkling2_text inkling2_loop_text": Family(
        rules.biased_score, _INKLING_NAMES, activation=rules.softcap, defaults={"routed_scaling_factor": 8.0}
    ),
    "zaya": Family(by_client("its router reads the previous layer's router")),
    "ergo": Family(
        by_client("its shared expert has a norm of its own, and stays with the engine"),
        Names(
            blocks=("feed_forward", "mlp"),
            stacks=(("experts.up_proj", "experts.down_proj"), ("up_proj", "down_proj")),
            transposed=True,
            output_norms=("expert_output_norm.scale", *Names().output_norms),
        ),
        is_moe=after_dense_layers,
        activation=lambda config: Activation("relu2"),
        defaults={"first_k_dense_replace": 1},
        gated=False,
        form=rules.output_norm("rms_norm_eps"),
    ),
    "muse_spark_text": Family(
        by_client("its experts work between projections and a norm that stay with the engine"),
        is_moe=after_dense_layers,
        form=rules.output_norm("post_norm_eps", scale_first=True),
        hidden_key="moe_hidden_size",
    ),
    "nllb_moe switch_transformers": "its encoder and its decoder each have layers of experts",
    "openai_privacy_filter": "it classifies tokens, and no engine here runs such a model",
    "doge": "its experts are single neurons, looked up by product keys",
    "ernie4_5_vl_moe ernie4_5_vl_moe_text ernie4_5_moe_vl": "each layer has two MoE blocks, for text and for images",
}
BUILT_IN = {name: family for names, family in _FAMILIES.items() if isinstance(family, Family) for name in names.split()}
REFUSED = {name: why for names, why in _FAMILIES.items() if isinstance(why, str) for name in names.split()}
