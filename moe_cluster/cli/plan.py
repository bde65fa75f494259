"""Size a model for a TPU slice from its config.json, without a TPU."""

import argparse
import json
import os
import re

from moe_cluster.cli.flags import add_settings, parsed_by, whole_number
from moe_cluster.errors import ConfigError, needs_extra
from moe_cluster.planning import capacity
from moe_cluster.planning.chips import CHIPS, Slice
from moe_cluster.planning.feeding import Engines
from moe_cluster.spec import MeshShape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder, a config.json or an fsspec URL")
    add("--tpu", type=parsed_by(Slice.parse), metavar="CHIP:TOPOLOGY", help="as v6e:4x4; default: compare the chips")
    add("--tokens", type=whole_number(1, 1 << 24), metavar="N", help="in the whole step; default: --max-batch-tokens")
    batch, trip = Engines.batch, 1e3 * Engines.round_trip_seconds
    add("--engine-batch", type=whole_number(1, 1 << 24), default=batch, metavar="N", help="streams (%(default)s)")
    add("--round-trip-ms", type=parsed_by(_amount), default=trip, metavar="MS", help="engine to host (%(default)s)")
    add("--price-per-chip-hour", type=parsed_by(_prices), default={}, metavar="X", help="or by chip: v5p=4,v6e=3")
    add("--network-gbps", type=whole_number(1), default=100, metavar="N", help="of the front-end (%(default)s)")
    add("--compile", action="store_true", help="run the TPU compiler on one layer, and report its figures")
    add("--json", action="store_true", help="for programs")
    add_settings(parser, ("revision", "layers", "dtype", "quantize", "activations"))
    add_settings(parser, ("mesh", "backend", "exchange", "max_batch_tokens", "spare_slots"))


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
    os.environ["JAX_PLATFORMS"] = "cpu"  # a TPU that is here may be serving
    with needs_extra("local"):
        from moe_cluster.checkpoint import ModelOptions, open_model

    model = open_model(
        options.model, ModelOptions(options.layers, options.dtype, options.quantize, "dummy", options.revision)
    )
    question = capacity.Question(
        list(model.specs.values()),
        options.tokens or options.max_batch_tokens,
        options.backend,
        options.exchange,
        options.network_gbps,
        options.spare_slots,
        Engines(options.engine_batch, options.round_trip_ms / 1e3),
        options.price_per_chip_hour,
        options.activations,
    )
    if not options.tpu:
        layouts = {name: capacity.smallest_layout(question, chip) for name, chip in CHIPS.items()}
        reports = {name: capacity.report(model.name, question, one) if one else None for name, one in layouts.items()}
        print(json.dumps(reports) if options.json else "\n".join(render_comparison(model.name, question, reports)))
        return
    if why := capacity.why_exact(question, options.tpu.chip):
        raise ConfigError(f"--activations {options.activations} cannot be used: {why}")
    mesh = options.mesh or MeshShape.default(options.tpu.devices, model.first_spec.num_experts)
    layout = capacity.lay_out(question, options.tpu, mesh)
    report = capacity.report(model.name, question, layout)
    if options.compile:
        report["temp_bytes"] = _compile(layout, options.spare_slots)
    print(json.dumps(report) if options.json else "\n".join(render(report)))


def _compile(layout: capacity.Layout, spare_slots: int) -> int:
    from moe_cluster.layer import make_mesh, make_plan
    from moe_cluster.layer.offline import absent_devices, compile_layer
    from moe_cluster.spec import Choices

    deployment, step = layout.deployment, layout.buckets[-1]
    mesh = make_mesh(deployment.mesh, absent_devices(deployment.slice.chip.name, deployment.slice.topology))
    choices = Choices(step["backend"], step["exchange"], activations=deployment.activations)
    plan = make_plan(deployment.spec, mesh, choices, spare_slots=spare_slots)
    return compile_layer(plan, step["tokens"]).temp_bytes


def render(report: capacity.PlanReport) -> list[str]:
    room = f"{report['weight_bytes'] / 2**30:,.2f} GiB of weights on a device of {report['hbm_bytes'] / 2**30:.0f} GiB"
    chip = report["tpu"].partition(":")[0]
    lines = [
        "{model} on {tpu}: {layers} MoE layers in {weight_format}, mesh {mesh}".format(**report)
        + (f", {report['activations']} activations" if report["activations"] else ""),
        f"{'fits' if report['fits'] else 'DOES NOT FIT'}: {room}",
        f"smallest {chip} slice that fits: {report['smallest_slice'] or 'none; try --quantize or a larger chip'}",
        *([f"recommended mesh for this step: {report['recommended_mesh']}"] if report["recommended_mesh"] else []),
    ]
    if size := report["leaner_weight_bytes"]:
        lines.append(f"the experts do not divide evenly: --mesh {report['leaner_mesh']} holds {size / 2**30:,.2f} GiB")
    lines += [
        "",
        "One layer, on the fullest device, with uniform routing. Times are roofline estimates, not measurements.",
        f"{'tokens':>7}  {'path':<24}  {'buffers MiB':>11}  {'sent MiB':>9}  {'estimated ms':>12}  bound by",
    ]
    for row in report["buckets"]:
        path, sizes = (
            "{backend} with {exchange}".format(**row),
            f"{row['buffer_bytes'] / 2**20:11.1f}  {row['sent_bytes'] / 2**20:9.2f}",
        )
        lines.append(f"{row['tokens']:7}  {path:<24}  {sizes}  {1e3 * row['estimated_seconds']:12.3f}  {row['bound']}")
    lines += [
        "",
        *_render_feeding(report),
        "",
        "Clients of plain gRPC go through the front-end, which allows these tokens per second",
        "  its {network_gbps} Gbit/s: {network_tokens_per_second:,.0f}".format(**report),
        f"  its processor, at {1e6 * report['front_end_step_seconds']:,.0f} µs a step: "
        f"{report['front_end_tokens_per_second']:,.0f} (estimated)",
    ]
    if "temp_bytes" in report:
        temp = f"{report['temp_bytes'] / 2**20:,.1f} MiB of temporary HBM"
        lines += ["", f"Compiled for {report['tpu']} at {report['tokens']} tokens: {temp}"]
    return lines


def _render_feeding(report: capacity.PlanReport) -> list[str]:
    fed, fp8, price = report["fed"], report["fed_with_fp8_rows"], report["price_per_million_tokens"]
    stages = {
        "chips": "the chips",
        "network": "the NICs of {hosts} x {machine_type}, at {host_gbps} Gbit/s".format(**report),
        "hosts": "the hosts' processors",
        "sequencer": "the sequencer",
    }
    tls = report["fed_with_tls"]
    choices = {"fed with TLS, the default": tls, "fed with --plaintext-rows": fed, "fed with FP8 rows as well": fp8}
    engine = f"An engine with a batch of {report['engine_batch']}, {1e3 * report['round_trip_seconds']:g} ms away"
    return [
        "Estimated tokens per second through all layers, at {tokens} a step".format(**report),
        *(f"  {stages[name]}: {rate:,.0f}" for name, rate in fed["stage_tokens_per_second"].items()),
        *(
            f"  {label}: {one['tokens_per_second']:,.0f}, or {one['share']:.1%} of the chips', bound by {one['bound']}"
            for label, one in choices.items()
        ),
        "",
        f"{engine}, with --plaintext-rows",
        f"  the experts add {1e3 * fed['added_seconds_alone']:,.1f} ms to each token on an idle slice, "
        f"and {1e3 * fed['added_seconds_full']:,.1f} ms on a full one",
        f"  {fed['engines']:,} such engines fill it, or more as their own layers take time",
        f"  a million tokens then take {fed['chip_hours_per_million']:.3g} chip-hours"
        + ("" if price is None else f", which cost {price:.3g}"),
        f"  with TLS they add {1e3 * tls['added_seconds_alone']:,.1f} ms on an idle slice, "
        f"and take {tls['chip_hours_per_million']:.3g} chip-hours",
    ]


def render_comparison(
    model: str, question: capacity.Question, reports: dict[str, capacity.PlanReport | None]
) -> list[str]:
    engines, columns = question.engines, "{:<14}{:>10}{:>7}  {:<10}{:>8}{:>9}{:>9}{:>12}{:>9}"
    lines = [
        f"{model}: the smallest slice of each chip, at {question.tokens} tokens a step. These are estimates.",
        f"Engines have a batch of {engines.batch}, {1e3 * engines.round_trip_seconds:g} ms away. "
        "Times are added to each token; chip-hours and price are for a million.",
        "",
        columns.format("slice", "tokens/s", "fed", "bound by", "engines", "idle ms", "full ms", "chip-hours", "price"),
    ]
    for chip, report in reports.items():
        if report is None:
            lines.append(f"{chip:<14}none fits")
            continue
        fed, price = report["fed"], report["price_per_million_tokens"]
        rates = f"{fed['tokens_per_second']:,.0f}", f"{fed['share']:.1%}", fed["bound"], fed["engines"]
        times = f"{1e3 * fed['added_seconds_alone']:,.1f}", f"{1e3 * fed['added_seconds_full']:,.1f}"
        costs = f"{fed['chip_hours_per_million']:.3g}", "-" if price is None else f"{price:.3g}"
        lines.append(columns.format(report["tpu"], *rates, *times, *costs))
        if why := capacity.why_exact(question, CHIPS[chip]):
            lines.append(f"  without --activations: {why}")
    return lines
