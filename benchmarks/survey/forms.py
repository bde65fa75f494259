"""Each form of layer at its published shape and format, against the machine's limit. Weights are random."""

import json
import statistics
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

import moe_cluster
from benchmarks.layer.limits import Gauge, Limit
from benchmarks.survey.gaps import INPUTS, Gap, Scope, config_folder, counted, random_routes, random_rows
from benchmarks.survey.published import PUBLISHED
from benchmarks.timing import medians
from moe_cluster.checkpoint import ModelOptions, open_model
from moe_cluster.errors import Error
from moe_cluster.layer.routing import choose
from moe_cluster.planning.layout import weight_bytes
from moe_cluster.spec import ExpertSpec, LayerSpec, MeshShape

_MOST_BYTES = 600 << 20  # of a layer's experts, unless it needs more to route at all
_EXPERT_COUNTS = "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"


class _Timed(NamedTuple):
    label: str
    spec: LayerSpec
    tokens: int
    used: float  # experts
    seconds: float
    limit: Limit


def gaps(scope: Scope) -> Iterator[Gap]:
    gauge, seen, timed = Gauge(), set(), list[_Timed]()
    configs = dict(list(PUBLISHED.items())[: 2 if scope.quick else None])
    configs |= {folder.name: _read_config(folder) for folder in scope.models}
    for name, config in configs.items():
        try:
            layer, spec = _last_layer(config)
        except Error as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
            continue
        if spec not in seen:
            seen.add(spec)
            print(f"timing {name}", file=sys.stderr)
            timed += _time(name, _with_experts(config, _fitting_experts(spec)), layer, scope.tokens, gauge)
    for label, spec, tokens, used, seconds, limit in timed:
        least = _least(spec, tokens, used, limit.with_best_bandwidth(own.limit for own in timed))
        yield Gap(label, counted(tokens), seconds, "the machine's limit", least)


def _time(name: str, config: Any, layer: int, counts: list[int], gauge: Gauge) -> Iterator[_Timed]:
    spec = _last_layer(config)[1]
    with config_folder(config) as folder:
        experts = moe_cluster.load(folder, [layer], load_format="dummy", mesh="data=1", max_batch_tokens=max(counts))
    label = f"{name} in {spec.experts.formats.up}, {spec.num_experts} experts"
    with experts:
        router = experts.runtime.weights.layers[layer].weights.router
        for tokens in counts:
            if spec.routing.by_client:
                rows = random_rows(tokens, spec.expert_hidden)
                routes = random_routes(tokens, spec.num_experts, spec.routing.top_k)
                chosen: list[Any] = [own["topk_ids"].numpy() for own in routes]
            else:
                rows, routes = random_rows(tokens, spec.hidden), [{}] * INPUTS
                logits = (jax.numpy.dot(x.float().numpy(), router.weight) for x in rows)
                chosen = [choose(own, router.selection_bias, spec.routing).ids for own in logits]

            def call(n: int, rows: Any = rows, routes: Any = routes) -> Any:
                return experts.forward(layer, rows[n % INPUTS], **routes[n % INPUTS])

            seconds = medians({"ours": call}, calls=14, rounds=2)["ours"]
            used = statistics.median(len({*ids.ravel().tolist()} & {*range(spec.num_experts)}) for ids in chosen)
            yield _Timed(label, spec, tokens, used, seconds, gauge.measure())


def _least(spec: LayerSpec, tokens: int, used: float, limit: Limit) -> float:
    """A caller that routes keeps the rest of the block too."""
    one = _expert_bytes(spec)
    rest = 0 if spec.routing.by_client else weight_bytes(spec, "gmm_ep", MeshShape()) - spec.num_experts * one
    is_whole = spec.experts.formats.up.element in ("int8", "int4", "mxfp4", "nvfp4")
    return limit.seconds(used * one + rest, _operations(spec, tokens), "shorts" if is_whole else "floats")


def _operations(spec: LayerSpec, tokens: int) -> float:
    def weights(expert: ExpertSpec | None, hidden: int) -> int:
        return (2 + expert.gated) * expert.width * hidden if expert else 0

    routed = spec.routing.top_k * weights(spec.experts, spec.expert_hidden)
    latent = 2 * spec.latent.size * spec.hidden if spec.latent else 0
    return 2 * tokens * (routed + (0 if spec.routing.by_client else weights(spec.shared, spec.hidden) + latent))


def _expert_bytes(spec: LayerSpec) -> int:
    hidden, width, formats = spec.expert_hidden, spec.experts.width, spec.experts.formats
    inward = sum(format.nbytes(width, hidden) for format in spec.experts.used_formats[:-1])
    return inward + formats.down.nbytes(hidden, width)


def _fitting_experts(spec: LayerSpec) -> int:
    count = spec.num_experts
    while count % 2 == 0 and count * _expert_bytes(spec) > _MOST_BYTES and count >= 4 * spec.routing.top_k:
        try:
            count = replace(spec, num_experts=count // 2).num_experts
        except Error:  # Its groups need more.
            break
    return count


def _last_layer(config: Any) -> tuple[int, LayerSpec]:
    with config_folder(config) as folder:
        return max(open_model(folder, ModelOptions(load_format="dummy")).specs.items())


def _with_experts(config: Any, count: int) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: count if key in _EXPERT_COUNTS and own else _with_experts(own, count) for key, own in config.items()}


def _read_config(folder: Path) -> Any:
    config = json.loads((folder / "config.json").read_bytes())
    with suppress(FileNotFoundError):
        settings = json.loads((folder / "hf_quant_config.json").read_bytes())["quantization"]
        config.setdefault("quantization_config", {"quant_method": "modelopt", **settings})
    return config
