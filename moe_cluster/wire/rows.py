"""The values in a call's rows: which are bad, and their casts to and from the layer's dtype."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from moe_cluster.arrays import FLOATS, FP8
from moe_cluster.calls import Call, LayerInfo, check_ids
from moe_cluster.errors import Error, InvalidArgumentError
from moe_cluster.spec import Source
from moe_cluster.wire import fp8

ROW_DTYPES = (*FLOATS.values(), FP8)  # in which x and y may travel


def screen(xp: Any, arrays: Sequence[Any], source: Source, router_outputs: int) -> tuple[list[Any], Any]:
    """Returns the arrays with every bad value selected out, and a flag for each row that must be refused.

    `xp` is NumPy or `jax.numpy`. Whatever an id of -1 skips may hold anything, and so may a row that has no other id.
    """
    x, *routing = arrays
    finite = xp.isfinite(x).all(axis=1)
    bad = ~finite
    if source == "logits":
        bad = bad | ~xp.isfinite(routing[0]).all(axis=1)
        routing = [xp.where(bad[:, None], 0, routing[0])]
    if source == "topk":
        ids, weights = routing
        used = ids != -1
        good = finite[:, None] & (ids >= 0) & (ids < router_outputs) & xp.isfinite(weights)
        bad = (used & ~good).any(axis=1)
        used = used & ~bad[:, None]
        routing = [xp.where(used, ids, -1), xp.where(used, weights, 0)]
    return [xp.where(finite[:, None], x, xp.zeros((), x.dtype)), *routing], bad


def bad_value(info: LayerInfo, call: Call, token: int) -> InvalidArgumentError:
    """The error for a token that `screen` has flagged."""
    x, logits, ids, weights = call.inputs().rows(token, token + 1)
    if ids is not None:
        try:
            check_ids(ids, info, token)
        except InvalidArgumentError as error:
            return error.with_traceback(None)
        weights = np.where(ids == -1, 0, weights)  # type: ignore[arg-type]
    x = cast(x, FLOATS["float32"])
    for field, values in (("x", x), ("router_logits", logits), ("topk_weights", weights)):
        if values is not None and not np.isfinite(values).all():
            got = values[~np.isfinite(values)][0]
            return InvalidArgumentError(f"{field}: expected finite values, got {got} for token {token}")
    return InvalidArgumentError(f"x: expected values that {info.dtype} can hold, got {abs(x).max()} for token {token}")


def renumbered(error: Error, first_token: int) -> Error:
    """For an error about a part of a request: the same, with its token counted from the start of the whole."""
    if not first_token or not isinstance(error, InvalidArgumentError):
        return error
    return InvalidArgumentError(re.sub(r"(?<=for token )\d+$", lambda n: str(first_token + int(n[0])), str(error)))


def cast(rows: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """In NumPy, between any two of `ROW_DTYPES`."""
    if rows.dtype == dtype:
        return rows
    if dtype == FP8:
        return fp8.pack(rows)
    if rows.dtype == FP8:
        return fp8.unpack(rows, dtype)
    with np.errstate(over="ignore", invalid="ignore"):  # What is too large becomes infinity, in that row alone.
        return rows.astype(dtype)
