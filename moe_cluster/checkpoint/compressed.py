"""Spells a quantised matrix, and its settings, as the compressed-tensors package does."""

from typing import Any

import numpy as np

from moe_cluster.formats import NVFP4, Matrix, WeightFormat, pack_nibbles

# By element: the package's name for the layout, the type of a value, and the type of a scale if it must be named.
_LAYOUTS = {
    "fp8": ("float-quantized", "float", None),
    "int8": ("int-quantized", "int", None),
    "int4": ("pack-quantized", "int", None),
    "mxfp4": ("mxfp4-pack-quantized", "float", "torch.uint8"),
    "nvfp4": ("nvfp4-pack-quantized", "float", "torch.float8_e4m3fn"),
}


def settings(format: WeightFormat, targets: list[str]) -> dict[str, Any]:
    """A config's `quantization_config`."""
    layout, type, scale_dtype = _LAYOUTS[format.element]
    strategy = "tensor_group" if format == NVFP4 else "group" if format.block else "channel"
    weights = {"type": type, "num_bits": 8 // format.per_item, "strategy": strategy, "group_size": format.block}
    weights |= {"symmetric": not format.zero_point, "dynamic": False, "scale_dtype": scale_dtype}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layout,
        "config_groups": {"experts": {"targets": targets, "weights": weights, "format": layout}},
        "ignore": [],
    }


def tensors(matrix: Matrix, partner: Matrix | None = None) -> dict[str, np.ndarray]:
    """By the last part of their names. Engines keep one factor for gate and up, so those are partners."""
    values, scales, element = matrix.values, matrix.scales, matrix.format.element
    assert scales is not None
    if matrix.factors is not None:
        # The layout has one factor for a matrix. Ours are powers of two, so the rows' own go into their scales.
        largest = max(one.factors.max() for one in (matrix, partner) if one and one.factors is not None)
        scales = (scales.astype(np.float32) * (matrix.factors / largest)).astype(scales.dtype)
        return {
            "weight_packed": values,
            "weight_scale": scales,
            "weight_global_scale": np.full(1, 1 / largest, np.float32),
        }
    if matrix.zero_points is not None:  # Its integers are unsigned, and zero points are packed along the outputs.
        zero_points = np.pad(matrix.zero_points.T + 8, ((0, 0), (0, -len(values) % 8)))
        return {
            "weight_packed": np.ascontiguousarray(values ^ 0x88).view(np.int32),
            "weight_scale": scales,
            "weight_zero_point": np.ascontiguousarray(pack_nibbles(zero_points)).view(np.int32).T,
            "weight_shape": np.array(matrix.shape, np.int64),
        }
    return {"weight_packed" if element == "mxfp4" else "weight": values, "weight_scale": scales}
