"""What a checkpoint's quantisation settings say of each module. A key that is not understood stops start-up."""

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from moe_cluster.checkpoint.config import Config, read_json
from moe_cluster.checkpoint.store import Store
from moe_cluster.errors import CheckpointError
from moe_cluster.formats import MX_BLOCK, MXFP4, NVFP4, ScaleType, WeightFormat

READABLE = "use a checkpoint of the model in one of the formats in docs/models.md"

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Scheme:
    """What the settings say of one module. For real weights it is a hint, and the tensors decide."""

    format: WeightFormat | None = None  # None: not quantised
    block: tuple[int, int] = (128, 128)  # outputs and inputs under one scale
    activations: str | None = None  # what the checkpoint would quantise them to
    method: str = ""


class _Unread(Exception):
    """Names what moe-cluster does not read."""


@dataclass(frozen=True)
class Quantisation:
    settings: Settings = field(default_factory=dict)
    where: str = "config.json"
    dtype: ScaleType = "bfloat16"  # of the model, and so of compressed-tensors' scales

    @classmethod
    def read(cls, store: Store, config: Config) -> "Quantisation":
        """From the config, and the files that ModelOpt and GPTQ write beside it."""
        settings, where = config.get("quantization_config") or config.get("compression_config") or {}, config.where
        if not isinstance(settings, dict):
            raise config.error(f"the quantisation is an unnamed method, which moe-cluster does not read; {READABLE}")
        if modelopt := read_json(store, "hf_quant_config.json"):
            where = where if settings else store.where("hf_quant_config.json")
            own = modelopt.get("quantization", modelopt)
            if not isinstance(own, dict):
                raise CheckpointError(f"{store.where('hf_quant_config.json')}: it has no settings; download it again")
            settings = {"quant_method": "modelopt", **own, **settings}
        elif not settings and (gptq := read_json(store, "quantize_config.json")):
            settings, where = {"quant_method": "gptq", **gptq}, store.where("quantize_config.json")
        if expert_dtype := config.get("expert_dtype"):
            settings = {"quant_method": "fp8", "expert_dtype": expert_dtype, **settings}
        dtype: Any = config.get("dtype") if config.get("dtype") in ("float16", "float32") else "bfloat16"
        return cls({key: value for key, value in settings.items() if value not in (None, {}, [], "")}, where, dtype)

    def scheme(self, modules: Sequence[str]) -> Scheme:
        """`modules` are names that one module may have: parts of a model may have schemes of their own."""
        if not self.settings:
            return Scheme()
        method = str(self.settings.get("quant_method", "an unnamed method")).lower()
        try:
            if method not in METHODS:
                raise _Unread(method)
            read, keys = METHODS[method]
            if "quant_algo" in self.settings:  # ModelOpt keeps the settings of a checkpoint that it starts from.
                read, keys = _modelopt, f"{keys} {METHODS['modelopt'][1]}"
            _require_known(self.settings, f"{keys} {_COMMON_KEYS}", method)
            scheme = read(self, modules)
        except _Unread as error:
            cause = str(error)
        except (AttributeError, KeyError, TypeError, ValueError, OverflowError, re.error):
            cause = f"{method} with settings that are not understood"
        else:
            return replace(scheme, method=scheme.method or method)
        remedy = "if that key does not change how weights are read, remove it, or else " * ("the key" in cause)
        raise CheckpointError(
            f"{self.where}: the quantisation is {cause}, which moe-cluster does not read; {remedy}{READABLE}"
        )


def _require_known(settings: Settings, keys: str, method: str) -> None:
    if unknown := [key for key, value in settings.items() if value is not None and key not in keys.split()]:
        raise _Unread(f"{method} with the key {unknown[0]}")


def _require(settings: Settings, key: str, *allowed: object) -> None:
    """An absent key passes."""
    if settings.get(key) is not None and settings[key] not in allowed:
        raise _Unread(f"{settings.get('quant_method', 'one')} with {key} {settings[key]}")


@functools.lru_cache(maxsize=8)
def _globs(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """A pattern stands for a module, everything in it, or the end of its name."""
    return re.compile("|".join(fnmatch.translate(form) for p in patterns for form in (p, f"{p}.*", f"*.{p}")) or "$^")


def _listed(modules: Sequence[str], settings: Settings, *keys: str) -> bool:
    pattern = _globs(tuple(name for key in keys for name in settings.get(key, ())))
    return any(map(pattern.match, modules))


def _blocked(element: Any, size: Iterable[int] | None, activations: str | None) -> Scheme:
    if size is None:
        return Scheme(WeightFormat(element), activations=activations)
    outputs, inputs = map(int, size)
    if outputs < 1:
        raise ValueError(size)
    return Scheme(WeightFormat(element, inputs), (outputs, inputs), activations)


def _integers(bits: int, group_size: int | None, scale: ScaleType, **options: Any) -> Scheme:
    block = None if group_size in (None, -1) else group_size
    format = WeightFormat("int4", block, scale, **options) if bits == 4 else WeightFormat("int8", block, **options)
    return Scheme(format, (1, block)) if block else Scheme(format)


def _eight_bits(of: Quantisation, modules: Sequence[str]) -> Scheme:
    settings, method = of.settings, of.settings["quant_method"]
    _require(settings, "fmt", "e4m3", "float8_e4m3fn")
    _require(settings, "scale_fmt", "ue8m0", "float")
    _require(settings, "expert_dtype", "fp4", "fp8")
    if _listed(modules, settings, "modules_to_not_convert", "ignored_layers"):
        return Scheme()
    if settings.get("expert_dtype") == "fp4" and any(".experts." in module for module in modules):
        return Scheme(MXFP4, activations="fp8")
    element = "int8" if method == "blockwise_int8" else "fp8"
    return _blocked(element, (1, MX_BLOCK) if method == "mxfp8" else settings.get("weight_block_size"), element)


def _mxfp4(of: Quantisation, modules: Sequence[str]) -> Scheme:
    return Scheme(None if _listed(modules, of.settings, "modules_to_not_convert") else MXFP4)


def _modelopt(of: Quantisation, modules: Sequence[str]) -> Scheme:
    settings = own = of.settings
    _require(settings, "pre_quant_scale", False)
    _require(settings, "has_zero_point", False)
    if settings["quant_algo"] == "MIXED_PRECISION":
        parents = (module.rsplit(".", cut)[0] for cut in range(3) for module in modules)
        own = next(filter(None, map(settings["quantized_layers"].get, parents)), {})
    if not own or _listed(modules, settings, "ignore", "exclude_modules"):
        return _eight_bits(of, modules) if settings["quant_method"] == "fp8" else Scheme()
    schemes = {
        "NVFP4": Scheme(NVFP4, activations="nvfp4"),
        **dict.fromkeys(("W4A16_NVFP4", "W4A8_NVFP4_FP8"), Scheme(NVFP4)),
        **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), _blocked("fp8", None, "fp8")),
        "FP8_PB_WO": _blocked("fp8", (128, 128), None),
        "MXFP8": _blocked("fp8", (1, MX_BLOCK), "mxfp8"),
    }
    if own["quant_algo"] not in schemes:
        raise _Unread(f"ModelOpt's {own['quant_algo']}")
    return schemes[own["quant_algo"]]


def _compressed_tensors(of: Quantisation, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    if settings.get("sparsity_config", {}).get("format", "dense") != "dense":
        raise _Unread(f"compressed-tensors with a sparsity_config of {settings['sparsity_config']['format']}")
    for transform in settings.get("transform_config", {}).get("config_groups", {}).values():
        for step in transform["apply"]:
            targets = [step["targets"]] if isinstance(step["targets"], str) else step["targets"]
            in_attention = all(re.search(r"attn|[Aa]ttention|\b[qkvo]_proj|\*[qkvo]_proj", name) for name in targets)
            if step["location"] not in ("weight_input", "weight_output") and not in_attention:
                raise _Unread(f"a transform_config that rotates each {step['location']} at inference")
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
    _require_known(group, "targets weights input_activations output_activations format", "compressed-tensors")
    inputs = group.get("input_activations")
    return replace(_compressed_weights(of, group), activations=inputs and f"{inputs['type']}{inputs['num_bits']}")


def _compressed_weights(of: Quantisation, group: Settings) -> Scheme:
    weights, format = group["weights"], group.get("format") or of.settings.get("format")
    used = "type num_bits strategy group_size block_structure symmetric actorder"
    _require_known(weights, f"{used} dynamic observer observer_kwargs scale_dtype zp_dtype", "compressed-tensors")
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
            return _blocked("fp8" if kind == "float8" else "int8", block, None)
        if kind == "int8" or (kind == "int4" and format in ("pack-quantized", "mixed-precision", None)):
            reordered = weights.get("actorder") in ("group", "dynamic", True)
            return _integers(weights["num_bits"], size, of.dtype, zero_point=not symmetric, reordered=reordered)
    raise _Unread(f"compressed-tensors {format} ({'' if symmetric else 'asymmetric '}{kind})")


def _gptq(of: Quantisation, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    for key in ("checkpoint_format", "format"):
        _require(settings, key, "gptq", "gptq_v2")
    _require(settings, "pack_dtype", "int32")
    _require(settings, "is_marlin_format", False)
    versions = {settings[key] for key in ("checkpoint_format", "format") if key in settings} or {"gptq"}
    if len(versions) > 1:
        raise _Unread(f"gptq with checkpoint_format {settings['checkpoint_format']} but format {settings['format']}")
    for pattern, overrides in settings.get("dynamic", {}).items():
        if any(re.match(pattern.removeprefix("-:").removeprefix("+:"), module) for module in modules):
            if pattern.startswith("-:"):
                return Scheme(method=versions.pop())
            _require_known(overrides, "bits group_size sym desc_act mse damp_percent static_groups", "gptq")
            settings = {**settings, **overrides}
            break
    _require(settings, "bits", 4, 8)
    size = settings.get("group_size", 128)
    reordered = bool(settings.get("desc_act")) and not settings.get("static_groups") and size != -1
    scheme = _integers(settings["bits"], size, "float16", zero_point=not settings.get("sym", True), reordered=reordered)
    return replace(scheme, method=versions.pop())


def _awq(of: Quantisation, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    _require(settings, "bits", 4)
    _require(settings, "backend", "autoawq", "auto")
    _require(settings, "desc_act", False)
    _require(settings, "pack_dtype", "int32")
    for key in ("version", "format", "checkpoint_format"):
        _require(settings, key, "gemm", "GEMM")
    parts = settings.get("modules_to_not_convert", ())  # A listed `gate` is the router, not `gate_proj`.
    if any(re.search(f"{re.escape(part)}(?!_proj)", module) for part in parts for module in modules):
        return Scheme()
    return _integers(4, settings.get("group_size", 128), "float16", zero_point=settings.get("zero_point", True))


def _quark(of: Quantisation, modules: Sequence[str]) -> Scheme:
    settings = of.settings
    for algorithm in settings.get("algo_config", ()):
        if algorithm.get("name") in ("rotation", "quarot"):
            raise _Unread(f"Quark with the algo_config {algorithm['name']}, which may rotate at inference")
    if _listed(modules, settings, "exclude"):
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
    raise _Unread(f"Quark {kind}" + (f" in groups of {weights['group_size']}" if weights.get("group_size") else ""))


# Beside the keys that each reader uses, these lists hold those known not to change an expert's weights: settings for
# activations, the KV cache, calibration and an engine's kernels.
_COMMON_KEYS = "quant_method producer version dequantize kv_cache_scheme kv_cache_quant_algo"
_EIGHT_BIT_KEYS = (
    "weight_block_size fmt scale_fmt expert_dtype modules_to_not_convert ignored_layers "
    "activation_scheme activation_scale_ub modules_to_convert weight_per_tensor act_per_tensor"
)
_MODELOPT_KEYS = (
    "quant_algo quantized_layers ignore exclude_modules pre_quant_scale has_zero_point "
    "group_size config_groups moe_quant_algo quant_library"
)
_CALIBRATION_KEYS = (
    "method meta lm_head damp_percent damp_auto_increment true_sequential act_group_aware mse dataset tokenizer "
    "model_name_or_path model_file_base_name model_seqlen block_name_to_quantize module_name_preceding_first_block "
    "modules_in_block_to_quantize batch_size pad_token_id cache_block_outputs max_input_length backend "
    "use_cuda_fp16 use_exllama disable_exllama exllama_config pack_impl"
)
METHODS: dict[str, tuple[Callable[[Quantisation, Sequence[str]], Scheme], str]] = {
    **dict.fromkeys(("fp8", "fbgemm_fp8", "mxfp8", "blockwise_int8"), (_eight_bits, _EIGHT_BIT_KEYS)),
    "mxfp4": (_mxfp4, "modules_to_not_convert"),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), (_modelopt, _MODELOPT_KEYS)),
    "compressed-tensors": (
        _compressed_tensors,
        "config_groups format ignore sparsity_config transform_config "
        "quantization_status global_compression_ratio run_compressed",
    ),
    "gptq": (
        _gptq,
        "bits group_size sym desc_act static_groups dynamic checkpoint_format format pack_dtype is_marlin_format "
        + _CALIBRATION_KEYS,
    ),
    "awq": (
        _awq,
        "bits group_size zero_point sym desc_act modules_to_not_convert format checkpoint_format pack_dtype "
        "do_fuse fuse_max_seq_len modules_to_fuse " + _CALIBRATION_KEYS,
    ),
    "quark": (
        _quark,
        "global_quant_config layer_quant_config exclude algo_config "
        "export quant_mode kv_cache_quant_config kv_cache_post_rope softmax_quant_spec",
    ),
}
