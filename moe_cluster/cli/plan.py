"""Size a model for a TPU slice from its config.json, without a TPU."""

import argparse
import json
import os

from moe_cluster.cli.flags import add_settings, parsed_by, whole_number
from moe_cluster.errors import needs_extra
from moe_cluster.planning import capacity
from moe_cluster.planning.chips import Slice
from moe_cluster.spec import MeshShape


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder, a config.json or an fsspec URL")
    add("--tpu", type=parsed_by(Slice.parse), required=True, metavar="CHIP:TOPOLOGY", help="as v6e:4x4")
    add("--tokens", type=whole_number(1, 1 << 24), metavar="N", help="in the whole step; default: --max-batch-tokens")
    add("--network-gbps", type=whole_number(1), default=100, metavar="N", help="of the front-end (%(default)s)")
    add("--compile", action="store_true", help="run the TPU compiler on one layer, and report its figures")
    add("--json", action="store_true", help="for programs")
    add_settings(parser, ("revision", "layers", "dtype", "quantize"))
    add_settings(parser, ("mesh", "backend", "exchange", "max_batch_tokens", "spare_slots"))


def run(options: argparse.Namespace) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # a TPU that is here may be serving
    with needs_extra("local"):
        from moe_cluster.checkpoint import ModelOptions, open_model

    model = open_model(
        options.model, ModelOptions(options.layers, options.dtype, options.quantize, "dummy", options.revision)
    )
    tokens = options.tokens or options.max_batch_tokens
    question = capacity.Question(
        list(model.specs.values()), tokens, options.backend, options.exchange, options.network_gbps, options.spare_slots
    )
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
    plan = make_plan(deployment.spec, mesh, Choices(step["backend"], step["exchange"]), spare_slots=spare_slots)
    return compile_layer(plan, step["tokens"]).temp_bytes


def render(report: capacity.PlanReport) -> list[str]:
    room = f"{report['weight_bytes'] / 2**30:,.2f} GiB of weights on a device of {report['hbm_bytes'] / 2**30:.0f} GiB"
    chip = report["tpu"].partition(":")[0]
    lines = [
        "{model} on {tpu}: {layers} MoE layers in {weight_format}, mesh {mesh}".format(**report),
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
        "Tokens per second through all layers",
        "  the slice, at {tokens} a step: {estimated_tokens_per_second:,.0f} (estimated)".format(**report),
        "  the front-end's {network_gbps} Gbit/s: {network_tokens_per_second:,.0f}".format(**report),
        f"  its processor, at {1e6 * report['front_end_step_seconds']:,.0f} µs a step for these hosts: "
        f"{report['front_end_tokens_per_second']:,.0f} (estimated)",
    ]
    if "temp_bytes" in report:
        temp = f"{report['temp_bytes'] / 2**20:,.1f} MiB of temporary HBM"
        lines += ["", f"Compiled for {report['tpu']} at {report['tokens']} tokens: {temp}"]
    return lines
