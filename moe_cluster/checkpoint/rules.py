"""The parts that families are made of: how a config gives the routing, the MoE layers, and the rarer forms."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from moe_cluster.checkpoint.config import Config
from moe_cluster.checkpoint.family import hidden_act
from moe_cluster.spec import Activation, ActivationName, Latent, LayerSpec, OutputNorm, Routing

Rule = Callable[[Config], Routing]

# Routing


def routing(*read: str, **fixed: Any) -> Rule:
    """`fixed` are fields of `Routing`. `read` names those that the config gives: score, renormalize, scale, groups."""

    def rule(config: Config) -> Routing:
        values = dict(fixed)
        if "score" in read:
            values["score"] = config.get("scoring_func", fixed["score"])
        if "renormalize" in read:
            values["renormalize"] = config.flag("norm_topk_prob")
        if "scale" in read:
            values["scale"] = config.number("routed_scaling_factor", 1.0)
        if "groups" in read:
            values |= {"groups": config.count("n_group", 1), "top_groups": config.count("topk_group", 1)}
        return Routing(config.count("num_experts_per_tok"), **values)

    return rule


def by_client(why: str) -> Rule:
    return routing(by_client=why)


softmax = routing("renormalize")
renormalized_softmax = routing(renormalize=True)
softmax_of_chosen = routing(select_first=True)
grouped_sigmoid = routing("renormalize", "scale", "groups", score="sigmoid", selection_bias=True)
biased_sigmoid = routing("scale", score="sigmoid", renormalize=True, selection_bias=True)
biased_score = routing("score", "scale", score="sigmoid", renormalize=True, selection_bias=True)


def deepseek(config: Config) -> Routing:
    """Its own code leaves the gate of a lone expert as it is, whatever `norm_topk_prob` says."""
    rule = softmax(config)
    return replace(rule, renormalize=rule.renormalize and rule.top_k > 1)


def deepseek_v2(config: Config) -> Routing:
    method = config.get("topk_method", "greedy")
    # Its own code renormalises where transformers does not, so such a model has no one right answer.
    if method not in ("greedy", "group_limited_greedy") or config.flag("norm_topk_prob") or config.flag("mlp_bias"):
        raise config.error("deepseek_v2 is served with a greedy topk_method, without norm_topk_prob or mlp_bias")
    rule = routing("scale", "groups", group_score="max")(config)
    return Routing(rule.top_k, scale=rule.scale) if method == "greedy" else rule


def deepseek_v4(config: Config) -> Routing:
    layer, hashed, kinds = config.layer or 0, config.count("num_hash_layers", 3), config.items("mlp_layer_types")
    if kinds[layer : layer + 1] == ["hash_moe"] if kinds else layer < hashed:
        return by_client("its experts are chosen by token id")(config)
    return routing("score", "scale", score="sqrtsoftplus", renormalize=True, selection_bias=True)(config)


def cohere(config: Config) -> Routing:
    rule = routing("score", "renormalize", score="softmax", select_first=True)(config)
    return replace(rule, renormalize=rule.renormalize and rule.score != "softmax")


def dbrx(config: Config) -> Routing:
    norm = config.get("moe_normalize_expert_weights")
    if norm not in (None, 1):
        return by_client(f"its gates are divided by their {norm}-norm")(config)
    return routing(renormalize=norm == 1)(config)


def laguna(config: Config) -> Routing:
    return replace(biased_sigmoid(config), logit_cap=config.number("moe_router_logit_softcapping", 0.0))


def lfm2(config: Config) -> Routing:
    return routing("renormalize", "scale", score="sigmoid", selection_bias=config.flag("use_expert_bias", True))(config)


def longcat(config: Config) -> Routing:
    extras = {"router_bias": config.flag("router_bias"), "zero_experts": config.count("zero_expert_num", 0)}
    return routing("scale", selection_bias=True, **extras)(config)


def sparsemixer(config: Config) -> Routing:
    if config.count("num_experts_per_tok") != 2:
        raise config.error("sparsemixer chooses two experts; set num_experts_per_tok to 2")
    return Routing(2, "sparsemixer", jitter=config.number("router_jitter_noise", 0.01))


# Which layers have experts


def after_dense_layers(config: Config, layer: int) -> bool:
    if kinds := config.items("mlp_layer_types"):
        return kinds[layer : layer + 1] == ["sparse"]
    if (listed := config.get("moe_layers_enum")) is not None:
        return str(layer) in (str(n).strip() for n in (listed if isinstance(listed, list) else str(listed).split(",")))
    if isinstance(each := config.get("moe_layer_freq"), list):
        return any(each[layer : layer + 1])
    return layer >= config.count("first_k_dense_replace", 0) and layer % (config.count("moe_layer_freq", 1) or 1) == 0


def qwen_layers(config: Config, layer: int) -> bool:
    step = config.count("decoder_sparse_step", 1) or 1
    return layer not in (config.items("mlp_only_layers") or []) and (layer + 1) % step == 0


def llama4_layers(config: Config, layer: int) -> bool:
    listed = config.items("moe_layers")
    return (layer + 1) % (config.count("interleave_moe_layer_step", 1) or 1) == 0 if listed is None else layer in listed


def ernie_layers(config: Config, layer: int) -> bool:
    first, last = config.count("moe_layer_start_index", 1), config.count("moe_layer_end_index", -1)
    return (
        (layer + 1) % (config.count("moe_layer_interval", 1) or 1) == 0
        and first <= layer
        and (last == -1 or layer <= last)
    )


def jamba_layers(config: Config, layer: int) -> bool:
    period, offset = config.count("expert_layer_period", 2) or 1, config.count("expert_layer_offset", 1)
    return layer % period == offset and config.count("num_experts") > 1


def nemotron_blocks(config: Config) -> list[bool]:
    """Whether each block has experts."""
    kinds = config.items("layers_block_type") or config.items("layer_types") or config.get("hybrid_override_pattern")
    if not isinstance(kinds, list | str):
        raise config.error("layers_block_type is missing; set it, or hybrid_override_pattern")
    return [kind in ("moe", "E") for kind in kinds]


# Widths, activations and forms


def width(*factors: str) -> Callable[[Config], int]:
    """The product of these keys. `n_shared_experts` may be absent or null, for none."""

    def product(config: Config) -> int:
        total = 1
        for key in factors:
            total *= config.count(key, 0 if key == "n_shared_experts" else None)
        return total

    return product


def swigluoai(config: Config) -> Activation:
    return Activation("swigluoai", config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0))


def softcap(config: Config) -> Activation:
    return Activation("softcap", config.number("mlp_gate_softcap", 4.0), config.number("mlp_up_softcap", 25.0))


def clamped(name: ActivationName, key: str, default: float = 0.0) -> Callable[[Config], Activation]:
    """SiLU, with the limit that `key` gives. A limit of 0 means none."""

    def activation(config: Config) -> Activation:
        plain, limit = hidden_act(config), config.number(key, default)
        if limit and plain.name != "silu":
            raise config.error(f"{key} is served with SiLU only, and hidden_act is {plain.name}; mend the config")
        return Activation(name, limit=limit) if limit else plain

    return activation


def shared_activation(activation: Callable[[Config], Activation]) -> Callable[[Config, LayerSpec], LayerSpec]:
    return lambda config, spec: replace(
        spec, shared=spec.shared and replace(spec.shared, activation=activation(config))
    )


def averaged_with_shared(config: Config, spec: LayerSpec) -> LayerSpec:
    strategy = config.get("shared_expert_combination_strategy", "average")
    if strategy not in ("sum", "average"):
        raise config.error(f"shared_expert_combination_strategy is {strategy!r}; set it to sum or average")
    if strategy == "sum" or not spec.shared:
        return spec
    return replace(spec, routing=replace(spec.routing, scale=0.5), shared_scale=0.5)


def latent(config: Config, spec: LayerSpec) -> LayerSpec:
    size, epsilon = (
        config.count("moe_latent_size", 0),
        config.flag("latent_moe_use_norm") and config.number("rms_norm_eps"),
    )
    return replace(spec, latent=Latent(size, float(epsilon))) if size else spec


def output_norm(key: str, scale_first: bool = False) -> Callable[[Config, LayerSpec], LayerSpec]:
    return lambda config, spec: replace(spec, output_norm=OutputNorm(config.number(key), scale_first))
