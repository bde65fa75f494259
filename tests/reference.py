"""An MoE layer in plain float64 NumPy, one token at a time. It reads specs, and shares no product code."""

import math

import numpy as np

TOLERANCE = {"float32": 1e-4, "bfloat16": 1.5e-2}


def row_error(actual, expected):
    """The worst row's error, relative to its length. A row that should be zero must be exactly so."""
    actual, expected = np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64)
    assert actual.shape == expected.shape
    error = np.linalg.norm(actual - expected, axis=-1) / np.maximum(np.linalg.norm(expected, axis=-1), 1e-300)
    return np.nan_to_num(error, nan=np.inf).max(initial=0)


def decode(matrix):
    element, values, scales = matrix.format.element, matrix.values.astype(np.float64), matrix.scales
    if scales is None:
        return values
    if element in ("mxfp4", "nvfp4", "int4"):
        sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        codes = np.dstack([matrix.values % 16, matrix.values // 16]).reshape(len(values), -1).astype(int)
        values = (
            np.where(codes < 8, codes, codes - 16)
            if element == "int4"
            else np.where(codes < 8, 1, -1) * sizes[codes % 8]
        )
    scales = 2.0 ** (scales.astype(int) - 127) if element == "mxfp4" else scales.astype(np.float64)
    block = np.arange(values.shape[1]) // (matrix.format.block or values.shape[1])
    values = (values if matrix.zero_points is None else values - matrix.zero_points[:, block]) * scales[:, block]
    if matrix.order is not None:
        values[:, matrix.order] = values.copy()
    return values if matrix.factors is None else values * matrix.factors


def sigmoid(x):
    return 0.5 * (1 + np.tanh(x / 2))


def activate(gate, up, activation):
    if activation.name == "silu":
        return gate * sigmoid(gate) * up
    if activation.name == "gelu":
        return gate * 0.5 * (1 + np.vectorize(math.erf)(gate / math.sqrt(2))) * up
    if activation.name == "gelu_tanh":
        return gate * 0.5 * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3))) * up
    alpha, limit = activation.alpha, activation.limit
    if activation.name == "relu2":
        return np.where(gate > 0, gate**2, 0) * up
    if activation.name == "softcap":
        return alpha * np.tanh(gate / alpha) * sigmoid(gate) * limit * np.tanh(up / limit)
    up = np.clip(up, -limit, limit)
    if activation.name == "silu_clamp":
        return np.minimum(gate * sigmoid(gate), limit) * up
    gate = np.minimum(gate, limit)
    return gate * sigmoid(gate) * up if activation.name == "clamp_silu" else (up + 1) * gate * sigmoid(alpha * gate)


def expert_function(expert, spec):
    gate, up, down = expert.gate and decode(expert.gate), decode(expert.up), decode(expert.down)
    gate_bias, up_bias, down_bias = (expert.gate_bias, expert.up_bias, expert.down_bias) if spec.bias else (0, 0, 0)

    def apply(token, weight):
        before, after = (weight, 1) if spec.gates_on == "input" else (1, weight)
        upped = up @ (before * token) + up_bias
        pair = (gate @ (before * token) + gate_bias, upped) if spec.gated else (upped, 1)
        hidden = activate(*pair, spec.activation)
        return after * (down @ hidden + down_bias)

    return apply


def route(logits, selection_bias, rule):
    """One token's experts and weights. Python's sort is stable, so ties go to the lower id."""

    def score(values):
        if rule.score == "sigmoid":
            return sigmoid(values)
        if rule.score == "sqrtsoftplus":
            return np.sqrt(np.logaddexp(values, 0))
        return np.exp(values - values.max()) / np.exp(values - values.max()).sum()

    scores = logits if rule.select_first else score(logits)
    merit = scores if selection_bias is None else scores + selection_bias
    groups = np.split(np.arange(len(logits)), rule.groups)
    counted = 2 if rule.group_score == "top2_sum" else 1
    best = sorted(groups, key=lambda group: -sum(sorted(merit[group])[-counted:]))[: rule.top_groups]
    ids = sorted(sorted(np.concatenate(best)), key=lambda expert: -merit[expert])[: rule.top_k]
    weights = score(scores[ids]) if rule.select_first else scores[ids]
    return ids, rule.scale * (weights / weights.sum() if rule.renormalize else weights)


def routed(x, experts, spec, ids, weights):
    """`spec` is the experts' own. An id outside `experts` is skipped."""
    functions = [expert_function(expert, spec) for expert in experts]
    y = np.zeros(x.shape)
    for row, token in enumerate(x.astype(np.float64)):
        for expert, weight in zip(ids[row], weights[row], strict=True):
            if 0 <= expert < len(experts):
                y[row] += functions[expert](token, float(weight))
    return y


def layer(x, host, spec, logits=None):
    """The whole block, or with `logits` the routed experts alone."""
    router, x, whole_block = host.router_weights, x.astype(np.float64), logits is None
    if whole_block:
        logits = x @ router.weight + (router.bias if spec.routing.router_bias else 0)
    routes = [route(row, router.selection_bias, spec.routing) for row in logits.astype(np.float64)]
    y = routed(x, host.experts, spec.experts, [ids for ids, _ in routes], [weights for _, weights in routes])
    if whole_block and spec.shared:
        gates = sigmoid(x @ router.shared_gate) if spec.shared_gate else np.ones((len(x), 1))
        y += routed(x, [host.shared_expert], spec.shared, np.zeros((len(x), 1), int), gates)
    return y
