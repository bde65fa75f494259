"""Where `--activations` can be honoured. Each function returns the reason why it cannot, or None."""

from collections.abc import Iterable

from moe_cluster.formats import WeightFormat
from moe_cluster.planning.chips import CHIPS, Chip
from moe_cluster.spec import Activations

_CPU_ELEMENTS = ("int4", "int8", "mxfp4", "nvfp4")
# A TPU multiplies two sides of one type. FP8 holds every int4 value, less any zero point, exactly.
_TPU_ELEMENTS = {"int8": ("int8", "int4"), "fp8": ("fp8", "int4")}
_NARROWEST_MXU = min(chip.mxu_width for chip in CHIPS.values())


def why_not_on_cpu(activations: Activations, formats: Iterable[WeightFormat]) -> str | None:
    if activations != "int8":
        return f"a CPU has no {activations} arithmetic; use int8"
    for format in formats:
        if format.element not in _CPU_ELEMENTS:
            remedy = "" if format.quantised else "; add --quantize int8 or int4"
            return f"it needs {', '.join(_CPU_ELEMENTS)} weights, and these are {format}{remedy}"
        if (format.block or 0) % 8:
            return f"it needs scales for multiples of 8 inputs, and these weights are {format}"
    return None


def why_not_on_tpu(activations: Activations, formats: Iterable[WeightFormat], chip: Chip | None = None) -> str | None:
    """With no chip, whether any chip could."""
    if chip and activations != chip.fast_type:
        return f"{chip.name} is no faster in {activations} than in bfloat16; use {chip.fast_type}"
    width = chip.mxu_width if chip else _NARROWEST_MXU
    for format in formats:
        if format.element not in _TPU_ELEMENTS[activations]:
            remedy = "; add --quantize int8" if activations == "int8" and not format.quantised else ""
            return f"it needs {' or '.join(_TPU_ELEMENTS[activations])} weights, and these are {format}{remedy}"
        if format.element == "int8" and format.zero_point:
            return f"{format} weights take nine bits once their zero point is subtracted"
        if (format.block or 0) % width:
            return f"the matrix unit sums {width} inputs at once, and {format} weights change scale within those"
    return None
