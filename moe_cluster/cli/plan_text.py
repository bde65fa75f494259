"""What `moe-cluster plan` prints for people. Every heading must make sense without the manual."""

import math
from collections.abc import Sequence

from moe_cluster.planning import capacity
from moe_cluster.planning.chips import CHIPS
from moe_cluster.planning.choosing import Choice, Needs, Setup
from moe_cluster.planning.feeding import Engines, Feeding

_SLOWEST_STAGE = {"chips": "the chips", "network": "the hosts' network"}
_LARGEST_PART = {"compute": "arithmetic", "hbm": "memory", "links": "chip links", "latency": "link latency"}
_SERVICE = (
    ("tokens", "a second"),
    ("chips", "busy"),
    ("limited by", ""),
    ("ms added to a token", "when idle / busy"),
    ("engines to", "keep it busy"),
    ("chip-hours for a", "million tokens"),
    ("price of a", "million tokens"),
)


def render(report: capacity.PlanReport, question: capacity.Question) -> list[str]:
    room = f"{report['weight_bytes'] / 2**30:,.2f} GiB of weights on a device of {report['hbm_bytes'] / 2**30:.0f} GiB"
    chip = report["tpu"].partition(":")[0]
    lines = [
        "{model} on {tpu}: {layers} MoE layers in {weight_format}, mesh {mesh}".format(**report)
        + (f", {report['activations']} activations" if report["activations"] else ""),
        f"{'fits' if report['fits'] else 'DOES NOT FIT'}: {room}",
        f"smallest {chip} slice that fits: {report['smallest_slice'] or 'none; try --quantize or a larger chip'}",
        *([f"recommended mesh: {report['recommended_mesh']}"] if report["recommended_mesh"] else []),
    ]
    if size := report["leaner_weight_bytes"]:
        lines.append(f"the experts do not divide evenly: --mesh {report['leaner_mesh']} holds {size / 2**30:,.2f} GiB")
    if report["fits"]:
        lines += ["", *_render_service(report, question), "", *_render_layer(report)]
    if "temp_bytes" in report:
        temp = f"{report['temp_bytes'] / 2**20:,.1f} MiB of temporary HBM"
        lines += ["", f"Compiled for {report['tpu']} at {report['tokens']} tokens: {temp}"]
    return lines


def render_comparison(
    model: str, question: capacity.Question, reports: dict[str, capacity.PlanReport | None]
) -> list[str]:
    rows, notes = [], []
    for chip, report in reports.items():
        if report is None:
            rows.append([f"{chip}: none fits"])
            continue
        fed = report["fed_with_tls"] if question.engines.rows == "tls" else report["fed"]
        rows.append([report["tpu"], *_service_cells(fed, question.prices.get(chip))])
        if why := capacity.why_exact(question, CHIPS[chip]):
            notes.append(f"{report['tpu']} is without --activations: {why}")
    return [
        f"{model}: the smallest slice of each chip that it fits, {_encryption(question.engines)}.",
        _assumptions(question.engines, question.tokens),
        "",
        *_table([("slice", ""), *_SERVICE], rows),
        *notes,
    ]


def render_choice(model: str, question: capacity.Question, needs: Needs, choice: Choice) -> list[str]:
    wanted = [f"adds at most {1e3 * needs.added_seconds:g} ms to a token"] if needs.added_seconds < math.inf else []
    wanted += [f"carries {needs.tokens_per_second:,.0f} tokens a second"] if needs.tokens_per_second else []
    task, best = f"{' and '.join(wanted)}, {_encryption(question.engines)}", choice["cheapest"]
    if best is None:
        return [f"{model}: no slice {task}.", _assumptions(question.engines), *_render_nearest(needs, choice)]
    rows = [_setup_cells(setup) if setup else [f"{chip}: none will do"] for chip, setup in choice["by_chip"].items()]
    headings = [("slice", ""), ("chips", ""), _SERVICE[0], ("ms added to a", "token when busy"), ("price", "an hour")]
    is_priced = best["price_per_hour"] is not None
    flags = "--tpu {tpu} --mesh {mesh} --max-batch-tokens {max_batch_tokens}".format(**best)
    return [
        f"{model}: {best['tpu']} is the {'cheapest' if is_priced else 'smallest'} slice that {task}.",
        f"Serve with: {flags}" + " --plaintext-rows" * (question.engines.rows != "tls"),
        _assumptions(question.engines),
        "",
        *_table(headings, rows),
        *([] if is_priced else ["Chips differ in price: add --price-per-chip-hour to find the cheapest."]),
    ]


def _render_nearest(needs: Needs, choice: Choice) -> list[str]:
    quickest, fullest = choice["lowest_latency"], choice["highest_throughput"]
    if quickest is None:
        return ["The model fits none of those that were tried; try --quantize."]
    if fullest is None:
        return [f"The least is {1e3 * quickest['added_seconds']:,.1f} ms, on {quickest['tpu']}."]
    replicas = math.ceil(needs.tokens_per_second / fullest["tokens_per_second"])
    most = "{tokens_per_second:,.0f} tokens a second, on {tpu}".format(**fullest)
    return [f"The most is {most}, so {replicas:,} replicas of that would do. Smaller ones may cost less."]


def _setup_cells(setup: Setup) -> list[str]:
    figures = f"{setup['chips']}", f"{setup['tokens_per_second']:,.0f}", f"{1e3 * setup['added_seconds']:,.1f}"
    return [setup["tpu"], *figures, "" if setup["price_per_hour"] is None else f"{setup['price_per_hour']:,.2f}"]


def _render_service(report: capacity.PlanReport, question: capacity.Question) -> list[str]:
    ways = {
        "our clients, with TLS (the default)": report["fed_with_tls"],
        "  with --plaintext-rows": report["fed"],
        "  and Client(fp8=True)": report["fed_with_fp8_rows"],
    }
    price = question.prices.get(report["tpu"].partition(":")[0])
    rows = [[way, *_service_cells(fed, price)] for way, fed in ways.items()]
    # Its rows pass through the front-end, and then through the hosts as any others do.
    limits = {
        _limit(report["fed_with_tls"]): report["fed_with_tls"]["tokens_per_second"],
        "the front-end's CPU": report["front_end_tokens_per_second"],
        "the front-end's network": report["network_tokens_per_second"],
    }
    least = min(limits, key=limits.__getitem__)
    share = limits[least] / report["estimated_tokens_per_second"]
    rows.append(["plain gRPC, with TLS", f"{limits[least]:,.0f}", f"{share:.0%}", least])
    return [_assumptions(question.engines, report["tokens"]), "", *_table([("called by", ""), *_SERVICE], rows)]


def _render_layer(report: capacity.PlanReport) -> list[str]:
    headings = [
        ("tokens", "at once"),
        ("--backend", ""),
        ("--exchange", ""),
        ("MiB of", "buffers"),
        ("MiB sent to", "other chips"),
    ]
    rows = [
        [
            *(f"{row['tokens']:,}", row["backend"], row["exchange"]),
            *(f"{row['buffer_bytes'] / 2**20:.1f}", f"{row['sent_bytes'] / 2**20:.2f}"),
            *(f"{1e3 * row['estimated_seconds']:.3f}", _LARGEST_PART[row["bound"]]),
        ]
        for row in report["buckets"]
    ]
    title = "One layer on the chips alone, for the fullest device, if all experts are equally popular:"
    return [title, "", *_table([*headings, ("estimated", "ms"), ("limited by", "")], rows)]


def _service_cells(fed: Feeding, chip_price: float | None) -> list[str]:
    hours = fed["chip_hours_per_million"]
    return [
        f"{fed['tokens_per_second']:,.0f}",
        f"{fed['share']:.0%}",
        _limit(fed),
        f"{1e3 * fed['added_seconds_alone']:,.0f} / {1e3 * fed['added_seconds_full']:,.0f}",
        f"{fed['engines']:,}",
        f"{hours:.3g}",
        "" if chip_price is None else f"{chip_price * hours:.3g}",
    ]


def _limit(fed: Feeding) -> str:
    return _SLOWEST_STAGE.get(fed["bound"], "the hosts' CPUs")


def _encryption(engines: Engines) -> str:
    return "with TLS" if engines.rows == "tls" else "with --plaintext-rows"


def _assumptions(engines: Engines, tokens: int | None = None) -> str:
    batches = f", and the slice computes up to {tokens:,} at once" if tokens else ""
    engine = f"Each engine sends {engines.batch} tokens at a time, from {1e3 * engines.round_trip_seconds:g} ms away"
    return f"These are estimates, not measurements. {engine}{batches}."


def _table(headings: Sequence[tuple[str, str]], rows: Sequence[Sequence[str]]) -> list[str]:
    """Headings have two lines. A row may stop short, and a column with nothing in it is left out."""
    padded = [[*row, *[""] * (len(headings) - len(row))] for row in rows]
    columns = [(*heading, *cells) for heading, *cells in zip(headings, *padded, strict=True) if any(cells)]
    aligned = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return ["  ".join(cells).rstrip() for cells in zip(*aligned, strict=True)]
