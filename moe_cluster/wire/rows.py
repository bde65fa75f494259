"""Between rows as they travel and rows as a layer takes them."""

import numpy as np

from moe_cluster.arrays import FLOATS
from moe_cluster.calls import Call, Inputs, LayerInfo, check_call
from moe_cluster.wire import fp8


def call_from(info: LayerInfo, inputs: Inputs) -> Call:
    if inputs.x.dtype == fp8.FP8:
        inputs = inputs._replace(x=fp8.unpack(inputs.x, FLOATS[info.dtype]))
    return check_call(info, inputs)


def in_dtype(y: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if dtype == fp8.FP8:
        return fp8.pack(y)
    with np.errstate(over="ignore"):  # Too large for float16 is infinity, in that row alone.
        return y.astype(dtype)
