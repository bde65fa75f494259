"""The built-in families, by `model_type`. Defaults are those of transformers' config classes."""

from dataclasses import replace

from moe_cluster.checkpoint.config import Config
from moe_cluster.checkpoint.family import Family, Names
from moe_cluster.spec import Activation, Routing


def _top_k(config: Config) -> int:
    return config.count("num_experts_per_tok")


def _softmax(config: Config) -> Routing:
    return Routing(_top_k(config), renormalize=config.flag("norm_topk_prob"))


def _renormalized_softmax(config: Config) -> Routing:
    return Routing(_top_k(config), renormalize=True)


def _deepseek_v2(config: Config) -> Routing:
    method = config.get("topk_method", "greedy")
    # Its own code renormalises where transformers does not, so such a model has no one right answer.
    if method not in ("greedy", "group_limited_greedy") or config.flag("norm_topk_prob") or config.flag("mlp_bias"):
        raise config.error("deepseek_v2 is served with a greedy topk_method, without norm_topk_prob or mlp_bias")
    rule = Routing(_top_k(config), scale=config.number("routed_scaling_factor", 1.0))
    if method == "greedy":
        return rule
    return replace(rule, groups=config.count("n_group"), top_groups=config.count("topk_group"), group_score="max")


def _biased_sigmoid(config: Config) -> Routing:
    return Routing(
        _top_k(config),
        "sigmoid",
        renormalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor", 1.0),
        selection_bias=True,
        groups=config.count("n_group", 1),
        top_groups=config.count("topk_group", 1),
    )


def _after_dense_layers(config: Config, layer: int) -> bool:
    if kinds := config.items("mlp_layer_types"):
        return kinds[layer : layer + 1] == ["sparse"]
    return layer >= config.count("first_k_dense_replace", 0) and layer % (config.count("moe_layer_freq", 1) or 1) == 0


def _qwen_layers(config: Config, layer: int) -> bool:
    step = config.count("decoder_sparse_step", 1) or 1
    return layer not in (config.items("mlp_only_layers") or []) and (layer + 1) % step == 0


def _llama4_layers(config: Config, layer: int) -> bool:
    listed = config.items("moe_layers")
    return (layer + 1) % (config.count("interleave_moe_layer_step", 1) or 1) == 0 if listed is None else layer in listed


GRANITE = Family(
    lambda config: Routing(_top_k(config), select_first=True),
    Names(
        blocks=("block_sparse_moe",),
        routers=("router.layer", "router"),
        stacks=(("input_linear.weight", "output_linear.weight"), *Names().stacks),
    ),
    width_key="intermediate_size",
)
MIXTRAL = Family(
    _renormalized_softmax,
    Names(blocks=("block_sparse_moe", "mlp"), projections=("w1", "w3", "w2")),
    width_key="intermediate_size",
)
MINIMAX_M2 = Family(
    lambda config: Routing(_top_k(config), "sigmoid", renormalize=True, selection_bias=True),
    replace(MIXTRAL.names, selection_bias="e_score_correction_bias"),
    width_key="intermediate_size",
)
OLMOE = Family(_softmax, width_key="intermediate_size")
QWEN3 = Family(_softmax, is_moe=_qwen_layers)
QWEN2 = replace(
    QWEN3,
    names=Names(shared="shared_expert", shared_gate="shared_expert_gate"),
    shared_width=lambda config: config.count("shared_expert_intermediate_size"),
)
DEEPSEEK = Family(
    _biased_sigmoid,
    shared_width=lambda config: config.count("n_shared_experts", 0) * config.count("moe_intermediate_size"),
    is_moe=_after_dense_layers,
)
GPT_OSS = Family(
    lambda config: Routing(_top_k(config), select_first=True, router_bias=True),
    Names(routers=("router",), transposed=True, interleaved=True),
    width_key="intermediate_size",
    activation=lambda c: Activation("swigluoai", c.number("swiglu_alpha", 1.702), c.number("swiglu_limit", 7.0)),
    expert_bias=True,
)
LLAMA4 = Family(
    lambda config: Routing(_top_k(config), "sigmoid", select_first=True),
    Names(blocks=("feed_forward",), routers=("router",), transposed=True, shared="shared_expert"),
    width_key="intermediate_size",
    shared_width=lambda config: config.count("intermediate_size"),
    is_moe=_llama4_layers,
    gates_on="input",
)


def _like_deepseek_v3(dense_layers: int, scale: float, groups: tuple[int, int] = (1, 1)) -> Family:
    usual = {"norm_topk_prob": True, "n_shared_experts": 1, "n_group": groups[0], "topk_group": groups[1]}
    return replace(DEEPSEEK, defaults={**usual, "first_k_dense_replace": dense_layers, "routed_scaling_factor": scale})


BUILT_IN = {
    # The last two keep their shared MLP outside the MoE block, so it stays with the engine.
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), GRANITE),
    **dict.fromkeys(("mixtral", "minimax"), MIXTRAL),
    "minimax_m2": MINIMAX_M2,
    **dict.fromkeys(("olmoe", "flex_olmo"), OLMOE),
    "qwen2_moe": QWEN2,
    "qwen3_moe": QWEN3,
    "qwen3_next": replace(QWEN2, defaults={"norm_topk_prob": True}),
    "qwen3_5_moe_text": replace(QWEN2, routing=_renormalized_softmax),
    "mellum": Family(_softmax, is_moe=_after_dense_layers, defaults={"norm_topk_prob": True}),
    "deepseek_v2": replace(DEEPSEEK, routing=_deepseek_v2, defaults={"n_shared_experts": 2}),
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k2"), _like_deepseek_v3(3, 2.5, groups=(8, 4))),
    "dots1": DEEPSEEK,
    "glm4_moe": _like_deepseek_v3(1, 1.0),
    "glm4_moe_lite": _like_deepseek_v3(1, 1.8),
    "glm_moe_dsa": _like_deepseek_v3(3, 2.5),
    "solar_open": replace(_like_deepseek_v3(0, 1.0), is_moe=lambda config, layer: True),
    "gpt_oss": GPT_OSS,
    **dict.fromkeys(("llama4", "llama4_text"), LLAMA4),
}
