"""The MoE layers of published models, as their checkpoints ship."""

from dataclasses import replace

from moe_cluster.formats import MXFP4, WeightFormat
from moe_cluster.spec import Activation, ExpertSpec, Formats, LayerSpec, Routing

_FP8 = Formats.all(WeightFormat("fp8", 128))

MODELS = {
    "granite": LayerSpec(1024, 32, Routing(8, select_first=True), ExpertSpec(512)),
    "Mixtral-8x7B": LayerSpec(4096, 8, Routing(2, renormalize=True), ExpertSpec(14336)),
    "Qwen3-30B-A3B": LayerSpec(2048, 128, Routing(8, renormalize=True), ExpertSpec(768)),
    "Qwen3-235B": LayerSpec(4096, 128, Routing(8, renormalize=True), ExpertSpec(1536)),
    "DeepSeek-V3": LayerSpec(
        7168,
        256,
        Routing(8, "sigmoid", renormalize=True, scale=2.5, selection_bias=True, groups=8, top_groups=4),
        ExpertSpec(2048, formats=_FP8),
        shared=ExpertSpec(2048, formats=_FP8),
    ),
    "gpt-oss-120b": LayerSpec(
        2880,
        128,
        Routing(4, select_first=True, router_bias=True),
        ExpertSpec(2880, Activation("swigluoai"), bias=True, formats=Formats.all(MXFP4)),
    ),
}


def in_format(spec: LayerSpec, format: WeightFormat = WeightFormat()) -> LayerSpec:
    """The same layer with all its experts in one format, by default bfloat16."""
    formats = Formats.all(format)
    shared = spec.shared and replace(spec.shared, formats=formats)
    return replace(spec, experts=replace(spec.experts, formats=formats), shared=shared)
