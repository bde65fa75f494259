"""Size a model for a TPU slice from its config.json, without a TPU."""

import argparse
import json
import math
import os
import re

from moe_cluster.cli.flags import add_settings, parsed_by, whole_number
from moe_cluster.cli.plan_text import render, render_choice, render_comparison
from moe_cluster.errors import ConfigError, needs_extra
from moe_cluster.planning import capacity, choosing
from moe_cluster.planning.chips import CHIPS, Slice
from moe_cluster.planning.feeding import Engines
from moe_cluster.service import values
from moe_cluster.service.config import ServiceConfig
from moe_cluster.spec import MeshShape


class _DefaultStep(int):
    """A `--max-batch-tokens` that the user did not give, and that a search may therefore go past."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, parsed_by(values.number_above(0, "a number"))
    add("model", metavar="MODEL", help="a Hugging Face name, a folder, a config.json or an fsspec URL")
    add("--tpu", type=parsed_by(Slice.parse), metavar="CHIP:TOPOLOGY", help="as v6e:4x4; default: compare the chips")
    add("--tokens", type=whole_number(1, 1 << 24), metavar="N", help="in the whole step; default: --max-batch-tokens")
    batch, trip = Engines.batch, 1e3 * Engines.round_trip_seconds
    add("--engine-batch", type=whole_number(1, 1 << 24), default=batch, metavar="N", help="streams (%(default)s)")
    add("--round-trip-ms", type=parsed_by(_amount), default=trip, metavar="MS", help="engine to host (%(default)s)")
    add("--price-per-chip-hour", type=parsed_by(_prices), default={}, metavar="X", help="or by chip: v5p=4,v6e=3")
    add("--network-gbps", type=whole_number(1), default=100, metavar="N", help="of the front-end (%(default)s)")
    add("--max-added-ms", type=positive, metavar="MS", help="find the cheapest slice that adds no more to a token")
    add("--tokens-per-second", type=positive, metavar="N", help="find the cheapest slice that carries so many")
    add("--compile", action="store_true", help="run the TPU compiler on one layer, and report its figures")
    add("--json", action="store_true", help="for programs")
    add_settings(parser, ("revision", "ignore_setting", "layers", "dtype", "quantize", "activations"))
    add_settings(parser, ("mesh", "backend", "exchange", "max_batch_tokens", "spare_slots", "plaintext_rows"))
    parser.set_defaults(max_batch_tokens=_DefaultStep(ServiceConfig.max_batch_tokens))


def _amount(text: str) -> float:
    if not re.fullmatch(r"\d{1,12}\.?\d*|\.\d+", text.strip()):
        raise ConfigError(f"expected a number such as 2.5, got {text!r}")
    return float(text)


def _prices(text: str) -> dict[str, float]:
    if "=" not in text:
        return dict.fromkeys(CHIPS, _amount(text))
    pairs = [item.partition("=") for item in text.lower().split(",")]
    if unknown := [chip for chip, _, _ in pairs if chip.strip() not in CHIPS]:
        raise ConfigError(f"expected CHIP=PRICE for chips among {', '.join(CHIPS)}, got {unknown[0]!r}")
    return {chip.strip(): _amount(price) for chip, _, price in pairs}


def run(options: argparse.Namespace) -> None:
    if not options.tpu and (options.mesh or options.compile):
        raise ConfigError(f"--{'mesh' if options.mesh else 'compile'} is for one slice: add --tpu")
    is_choosing = bool(options.max_added_ms or options.tokens_per_second)
    if is_choosing and (options.mesh or options.compile):
        raise ConfigError("--max-added-ms and --tokens-per-second choose the mesh: leave out --mesh and --compile")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a TPU that is here may be serving
    with needs_extra("local"):
        from moe_cluster.checkpoint import ModelOptions, open_model

    ignored = tuple(options.ignore_setting or ())
    how = ModelOptions(
        options.layers, options.dtype, options.quantize, "dummy", options.revision, ignored_settings=ignored
    )
    model = open_model(options.model, how)
    is_step_free = is_choosing and isinstance(options.max_batch_tokens, _DefaultStep)
    question = capacity.Question(
        list(model.specs.values()),
        options.tokens or (choosing.LARGEST_STEP if is_step_free else int(options.max_batch_tokens)),
        options.backend,
        options.exchange,
        options.network_gbps,
        options.spare_slots,
        Engines(options.engine_batch, options.round_trip_ms / 1e3, "plain" if options.plaintext_rows else "tls"),
        options.price_per_chip_hour,
        options.activations,
    )
    if is_choosing:
        _choose(model.name, question, options)
    elif options.tpu:
        _size(model.name, question, options)
    else:
        layouts = {name: capacity.smallest_layout(question, chip) for name, chip in CHIPS.items()}
        reports = {name: capacity.report(model.name, question, one) if one else None for name, one in layouts.items()}
        print(json.dumps(reports) if options.json else "\n".join(render_comparison(model.name, question, reports)))


def _choose(model: str, question: capacity.Question, options: argparse.Namespace) -> None:
    needs = choosing.Needs((options.max_added_ms or math.inf) / 1e3, options.tokens_per_second or 0)
    every = (one for chip in CHIPS.values() for one in chip.slices() if one.chips <= choosing.MOST_CHIPS)
    choice = choosing.choose(question, needs, [options.tpu] if options.tpu else every)
    print(json.dumps(choice) if options.json else "\n".join(render_choice(model, question, needs, choice)))
    if choice["cheapest"] is None:
        tried = (
            f"{options.tpu} does not meet" if options.tpu else f"no slice of up to {choosing.MOST_CHIPS} chips meets"
        )
        raise ConfigError(f"{tried} these needs")


def _size(model: str, question: capacity.Question, options: argparse.Namespace) -> None:
    if why := capacity.why_exact(question, options.tpu.chip):
        raise ConfigError(f"--activations {options.activations} cannot be used: {why}")
    mesh = options.mesh or MeshShape.default(options.tpu.devices, question.specs[0].num_experts)
    layout = capacity.lay_out(question, options.tpu, mesh)
    report = capacity.report(model, question, layout)
    if options.compile:
        report["temp_bytes"] = _compile(layout, options.spare_slots)
    print(json.dumps(report) if options.json else "\n".join(render(report, question)))


def _compile(layout: capacity.Layout, spare_slots: int) -> int:
    from moe_cluster.layer import make_mesh, make_plan
    from moe_cluster.layer.offline import absent_devices, compile_layer
    from moe_cluster.spec import Choices

    deployment, step = layout.deployment, layout.buckets[-1]
    mesh = make_mesh(deployment.mesh, absent_devices(deployment.slice.chip.name, deployment.slice.topology))
    choices = Choices(step["backend"], step["exchange"], activations=deployment.activations)
    plan = make_plan(deployment.spec, mesh, choices, spare_slots=spare_slots)
    return compile_layer(plan, step["tokens"]).temp_bytes
