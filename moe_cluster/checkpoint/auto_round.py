"""AutoRound's own settings. Its tensors are GPTQ's, AWQ's or compressed-tensors', under another `quant_method`."""

import re
from collections.abc import Sequence
from dataclasses import replace

from moe_cluster.checkpoint.scheme import Declared, Scheme, Settings, Unread, blocked, integers, require
from moe_cluster.formats import MX_BLOCK, MXFP4, NVFP4

# These say how a module is quantised, at the top or under its name in `extra_config`.
SCHEME_KEYS = "bits group_size sym data_type act_bits act_group_size act_sym act_data_type act_dynamic scale_dtype"
# These say how the values were found, or concern attention. Each format that AutoRound writes may have them.
TUNING_KEYS = (
    "autoround_version iters lr minmax_lr amp batch_size nsamples seqlen dataset gradient_accumulate_steps "
    "enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input low_gpu_mem_usage "
    "block_name_to_quantize to_quant_block_names quant_block_list "
    "static_attention_dtype static_attention_granularity static_kv_dtype static_kv_granularity"
)
_ROTATIONS = ("rotation_config", "spinquant_config", "hadamard_config")
KEYS = (
    "packing_format backend extra_config fmt activation_scheme weight_block_size ignored_layers "
    f"{SCHEME_KEYS} {TUNING_KEYS} {' '.join(_ROTATIONS)}"
)

_INTEGERS = ("int", "int_sym", "int_asym")
_MX = ("mx_fp", "mx_fp_rceil", "mx_fp4", "mx_fp4e2m1", "mx_fp8", "mx_fp8e4m3")
_NV = ("nv_fp", "nv_fp4", "nv_fp4_with_static_gs")
_FP8 = ("fp", "fp8", "fp8_sym", "fp8_e4m3")
_PATTERN = re.compile(r"[*^$|(\[?+\\]")


def read_scheme(of: Declared, modules: Sequence[str]) -> Scheme:
    method, by_module = _integer_layout(of.settings), of.settings.get("extra_config", {})
    # MXINT4's tensors look just like MXFP4's, and only the first expert's scheme is looked up. So all are checked.
    for name, entry in by_module.items():
        if "expert" in name:
            _require_readable(entry)
    own = _entry_for(modules, by_module)
    of.note_unknown(own, f"{SCHEME_KEYS} {' '.join(_ROTATIONS)}")
    settings = {**of.settings, **{key: value for key, value in own.items() if value is not None}}
    if settings["bits"] >= 16:
        return Scheme(method=method)
    _require_readable(settings)
    require(settings, "bits", 4, 8)
    rounds_activations = settings.get("act_bits", 16) < 16
    activations = (
        f"{settings.get('act_data_type', 'int')} of {settings['act_bits']} bits" if rounds_activations else None
    )
    return replace(_weights(settings), method=method, activations=activations)


def _integer_layout(settings: Settings) -> str:
    """The method whose tensors its integers have. Releases before 0.5 call the packing their `backend`."""
    packing = settings.get("packing_format") or settings.get("backend", "auto")
    if "mlx" in packing:
        raise Unread(f"auto-round with the packing_format {packing}")
    if "awq" in packing:
        return "awq"
    stores_one_less = packing == "auto" or ("gptq" in packing and "gptqmodel" not in packing)
    return "gptq" if stores_one_less else "gptq_v2"


def _entry_for(modules: Sequence[str], by_module: Settings) -> Settings:
    """A module's own name comes before any pattern."""
    named = (by_module[module] for module in modules if module in by_module)
    patterns = filter(_PATTERN.search, by_module)
    matched = (by_module[pattern] for pattern in patterns if any(re.search(pattern, module) for module in modules))
    return next(named, None) or next(matched, {})


def _require_readable(settings: Settings) -> None:
    require(settings, "fmt", "e4m3")
    for key in _ROTATIONS:
        if settings.get(key):
            raise Unread(f"auto-round with a {key}, which may rotate at inference")
    if settings.get("bits", 0) < 16:
        require(settings, "data_type", *_INTEGERS, *_MX, *_NV, *_FP8)


def _weights(settings: Settings) -> Scheme:
    kind, bits, size = settings.get("data_type", "int"), settings["bits"], settings.get("group_size", 128)
    if kind in _INTEGERS:
        return integers(bits, size or None, "float16", zero_point=not settings.get("sym", True))
    if kind in _MX:
        return Scheme(MXFP4) if bits == 4 else blocked("fp8", (1, MX_BLOCK), None)
    if kind in _NV and bits == 4:
        return Scheme(NVFP4)
    if kind in _FP8 and bits == 8:
        return blocked("fp8", size if isinstance(size, list) else (1, size) if size > 0 else None, None)
    raise Unread(f"auto-round's {kind} of {bits} bits")
