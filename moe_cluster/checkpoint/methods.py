"""A reader for each `quant_method`, and the keys that it knows."""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from moe_cluster.checkpoint import auto_round
from moe_cluster.checkpoint.scheme import Declared, Scheme, Settings, Unread, blocked, integers, listed, require
from moe_cluster.formats import MX_BLOCK, MXFP4, NVFP4, WeightFormat


def _eight_bits(of: Declared, modules: Sequence[str]) -> Scheme:
    settings, method = of.settings, of.settings["quant_method"]
    for key in ("fmt", "format"):
        require(settings, key, "e4m3", "float8_e4m3fn")
    require(settings, "weight_scale_semantics", "inverse")
    require(settings, "rotation")
    require(settings, "scale_fmt", "ue8m0", "float")
    require(settings, "expert_dtype", "fp4", "fp8")
    divide = "weight_scale_semantics" in settings  # GPTQModel's `weight_scale_inv` is the inverse of everyone else's.
    overrides = _dynamic_overrides(of, modules)
    if overrides is None or listed(modules, settings, "modules_to_not_convert", "ignored_layers"):
        return Scheme(scales_divide=divide)
    settings = {**settings, **overrides}
    if settings.get("expert_dtype") == "fp4" and any(".experts." in module for module in modules):
        return Scheme(MXFP4, activations="fp8")
    element = "int8" if method == "blockwise_int8" else "fp8"
    scheme = blocked(element, (1, MX_BLOCK) if method == "mxfp8" else settings.get("weight_block_size"), element)
    return replace(scheme, scales_divide=divide)


def _dynamic_overrides(of: Declared, modules: Sequence[str]) -> Settings | None:
    """GPTQModel's settings by pattern. The first that matches holds. None: the module is not quantised."""
    for pattern, overrides in of.settings.get("dynamic", {}).items():
        if any(re.match(pattern.removeprefix("-:").removeprefix("+:"), module) for module in modules):
            if pattern.startswith("-:"):
                return None
            of.note_unknown(overrides, f"{_DYNAMIC_KEYS} {auto_round.SCHEME_KEYS}")
            return overrides
    return {}


def _bitsandbytes(of: Declared, modules: Sequence[str]) -> Scheme:
    """QLoRA leaves these settings behind, but quantises only plain linear layers, and so no fused experts."""
    return Scheme()


def _mxfp4(of: Declared, modules: Sequence[str]) -> Scheme:
    return Scheme(None if listed(modules, of.settings, "modules_to_not_convert") else MXFP4)


def _modelopt(of: Declared, modules: Sequence[str]) -> Scheme:
    settings = own = of.settings
    require(settings, "pre_quant_scale", False)
    require(settings, "has_zero_point", False)
    if settings["quant_algo"] == "MIXED_PRECISION":
        parents = (module.rsplit(".", cut)[0] for cut in range(3) for module in modules)
        own = next(filter(None, map(settings["quantized_layers"].get, parents)), {})
    if not own or listed(modules, settings, "ignore", "exclude_modules"):
        return _eight_bits(of, modules) if settings["quant_method"] == "fp8" else Scheme()
    schemes = {
        "NVFP4": Scheme(NVFP4, activations="nvfp4"),
        **dict.fromkeys(("W4A16_NVFP4", "W4A8_NVFP4_FP8"), Scheme(NVFP4)),
        **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), blocked("fp8", None, "fp8")),
        "FP8_PB_WO": blocked("fp8", (own.get("group_size", 128),) * 2, None),
        "MXFP8": blocked("fp8", (1, MX_BLOCK), "mxfp8"),
        "MXFP4": Scheme(MXFP4, activations="mxfp4"),
        **dict.fromkeys(("W4A16_MXFP4", "W4A8_MXFP4_FP8"), Scheme(MXFP4)),
        "W8A16": blocked("int8", None, None),
    }
    if own["quant_algo"] not in schemes:
        raise Unread(f"ModelOpt's {own['quant_algo']}")
    return schemes[own["quant_algo"]]


def _compressed_tensors(of: Declared, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    if settings.get("sparsity_config", {}).get("format", "dense") != "dense":
        raise Unread(f"compressed-tensors with a sparsity_config of {settings['sparsity_config']['format']}")
    for transform in settings.get("transform_config", {}).get("config_groups", {}).values():
        for step in transform["apply"]:
            targets = [step["targets"]] if isinstance(step["targets"], str) else step["targets"]
            in_attention = all(re.search(r"attn|[Aa]ttention|\b[qkvo]_proj|\*[qkvo]_proj", name) for name in targets)
            if step["location"] not in ("weight_input", "weight_output") and not in_attention:
                raise Unread(f"a transform_config that rotates each {step['location']} at inference")
    # As in compressed-tensors, a name beats a pattern, and a pattern a class.
    tests: tuple[Callable[[str], bool], ...] = (
        lambda target: target in modules,
        lambda target: target.startswith("re:") and any(re.match(target[3:], module) for module in modules),
        lambda target: target == "Linear",
    )
    if any(test(target) for test in tests for target in settings.get("ignore", ())):
        return Scheme()
    groups = settings.get("config_groups", {}).values()
    matches = (group for test in tests for group in groups if any(map(test, group.get("targets") or ["Linear"])))
    group = next(matches, None)
    if not group or not group.get("weights"):
        return Scheme()
    of.note_unknown(group, "targets weights input_activations output_activations format")
    inputs = group.get("input_activations")
    return replace(_compressed_weights(of, group), activations=inputs and f"{inputs['type']}{inputs['num_bits']}")


def _compressed_weights(of: Declared, group: Settings) -> Scheme:
    weights, format = group["weights"], group.get("format") or of.settings.get("format")
    used = "type num_bits strategy group_size block_structure symmetric actorder"
    of.note_unknown(weights, f"{used} dynamic observer observer_kwargs scale_dtype zp_dtype")
    kind, size, symmetric = (
        f"{weights['type']}{weights['num_bits']}",
        weights.get("group_size"),
        weights.get("symmetric", True),
    )
    size = size if weights.get("strategy") in (None, "group", "tensor_group") and size != -1 else None
    block = weights["block_structure"] if weights.get("strategy") == "block" else size and (1, size)
    if "marlin" not in str(format):
        if kind == "float4" and symmetric and size in (MXFP4.block, NVFP4.block):
            return Scheme(MXFP4 if size == MXFP4.block else NVFP4)
        if symmetric and (kind == "float8" or (kind == "int8" and weights.get("strategy") == "block")):
            return blocked("fp8" if kind == "float8" else "int8", block, None)
        if kind in ("int4", "int8"):
            reordered = weights.get("actorder") in ("group", "dynamic", True)
            return integers(weights["num_bits"], size, of.dtype, zero_point=not symmetric, reordered=reordered)
    raise Unread(f"compressed-tensors {format} ({'' if symmetric else 'asymmetric '}{kind})")


def _gptq(of: Declared, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    for key in ("checkpoint_format", "format"):
        require(settings, key, "gptq", "gptq_v2")
    require(settings, "pack_dtype", "int32")
    require(settings, "is_marlin_format", False)
    require(settings, "rotation")
    versions = {settings[key] for key in ("checkpoint_format", "format") if key in settings} or {"gptq"}
    if len(versions) > 1:
        raise Unread(f"gptq with checkpoint_format {settings['checkpoint_format']} but format {settings['format']}")
    overrides = _dynamic_overrides(of, modules)
    if overrides is None:
        return Scheme(method=versions.pop())
    settings = {**settings, **overrides}
    require(settings, "data_type", "int")
    require(settings, "bits", 4, 8)
    size = settings.get("group_size", 128)
    reordered = bool(settings.get("desc_act")) and not settings.get("static_groups") and size != -1
    scheme = integers(settings["bits"], size, "float16", zero_point=not settings.get("sym", True), reordered=reordered)
    return replace(scheme, method=versions.pop())


def _awq(of: Declared, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    require(settings, "bits", 4)
    require(settings, "backend", "autoawq", "auto")
    require(settings, "desc_act", False)
    require(settings, "rotation")
    require(settings, "pack_dtype", "int32")
    for key in ("version", "format", "checkpoint_format"):
        require(settings, key, "gemm", "GEMM")
    parts = settings.get("modules_to_not_convert", ())  # A listed `gate` is the router, not `gate_proj`.
    is_left_out = any(re.search(f"{re.escape(part)}(?!_proj)", module) for part in parts for module in modules)
    overrides = _dynamic_overrides(of, modules)
    if is_left_out or overrides is None:
        return Scheme()
    settings = {**settings, **overrides}
    is_asymmetric = not overrides["sym"] if "sym" in overrides else settings.get("zero_point", True)
    return integers(4, settings.get("group_size", 128), "float16", zero_point=is_asymmetric)


def _quark(of: Declared, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    for algorithm in settings.get("algo_config", ()):
        if algorithm.get("name") in ("rotation", "quarot"):
            raise Unread(f"Quark with the algo_config {algorithm['name']}, which may rotate at inference")
    if listed(modules, settings, "exclude"):
        return Scheme()
    by_layer = settings.get("layer_quant_config", {}).items()
    matches = (own for pattern, own in by_layer if any(fnmatch.fnmatch(module, pattern) for module in modules))
    own = next(matches, settings["global_quant_config"])
    weights, inputs = own["weight"], own.get("input_tensors")
    kind, activations = weights["dtype"], inputs["dtype"] if inputs else None
    if kind == "fp4" and weights.get("group_size") == MXFP4.block:
        return Scheme(MXFP4, activations=activations)
    if kind == "fp8_e4m3" or (kind == "int8" and weights.get("symmetric", True)):
        return Scheme(WeightFormat("int8" if kind == "int8" else "fp8"), activations=activations)
    raise Unread(f"Quark {kind}" + (f" in groups of {weights['group_size']}" if weights.get("group_size") else ""))


# Beside the keys that each reader uses, these lists hold those known not to change an expert's weights: settings for
# activations, the KV cache, calibration and an engine's kernels.
COMMON_KEYS = "quant_method producer provider version dequantize kv_cache_scheme kv_cache_quant_algo"
_GPTQMODEL_KEYS = (  # AutoRound's are among them, since it writes these formats too.
    "bits group_size sym desc_act dynamic format checkpoint_format pack_dtype rotation method meta lm_head activation "
    f"{auto_round.SCHEME_KEYS} {auto_round.TUNING_KEYS}"
)
_DYNAMIC_KEYS = (
    "desc_act static_groups weight_block_size weight_scale_method "
    "mse damp_percent act_group_aware hessian fallback gptaq foem smooth smoother"
)
_BITSANDBYTES_KEYS = (
    "load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype bnb_4bit_quant_storage "
    "bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight "
    "llm_int8_skip_modules llm_int8_threshold"
)
_EIGHT_BIT_KEYS = (
    "weight_block_size fmt scale_fmt expert_dtype modules_to_not_convert ignored_layers "
    "activation_scheme activation_scale_ub modules_to_convert weight_per_tensor act_per_tensor "
    f"extra_config weight_scale_method weight_scale_semantics {_GPTQMODEL_KEYS}"
)
_MODELOPT_KEYS = (
    "quant_algo quantized_layers ignore exclude_modules pre_quant_scale has_zero_point "
    "group_size config_groups moe_quant_algo quant_library "
    "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported"
)
_CALIBRATION_KEYS = (
    "damp_percent damp_auto_increment true_sequential act_group_aware mse dataset tokenizer "
    "model_name_or_path model_file_base_name model_seqlen block_name_to_quantize module_name_preceding_first_block "
    "modules_in_block_to_quantize batch_size pad_token_id cache_block_outputs max_input_length backend "
    "use_cuda_fp16 use_exllama disable_exllama exllama_config pack_impl"
)
METHODS: dict[str, tuple[Callable[[Declared, Sequence[str]], Scheme], str]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "blockwise_int8"), (_eight_bits, _EIGHT_BIT_KEYS)),
    "mxfp4": (_mxfp4, "modules_to_not_convert"),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), (_modelopt, _MODELOPT_KEYS)),
    "compressed-tensors": (
        _compressed_tensors,
        "config_groups format ignore sparsity_config transform_config "
        "quantization_status global_compression_ratio run_compressed attention_input_activations",
    ),
    "gptq": (_gptq, f"static_groups is_marlin_format {_GPTQMODEL_KEYS} {_CALIBRATION_KEYS}"),
    "awq": (
        _awq,
        "zero_point modules_to_not_convert do_fuse fuse_max_seq_len modules_to_fuse "
        f"{_GPTQMODEL_KEYS} {_CALIBRATION_KEYS}",
    ),
    **dict.fromkeys(("auto-round", "intel/auto-round"), (auto_round.read_scheme, auto_round.KEYS)),
    "bitsandbytes": (_bitsandbytes, _BITSANDBYTES_KEYS),
    "quark": (
        _quark,
        "global_quant_config layer_quant_config exclude algo_config "
        "export quant_mode kv_cache_quant_config kv_cache_post_rope softmax_quant_spec",
    ),
}
