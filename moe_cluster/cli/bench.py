"""Load a running service, and report its throughput and latency."""

import argparse
import asyncio
import json
import math
from collections.abc import Callable
from pathlib import Path

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.cli.flags import layer_list, seconds, whole_number
from moe_cluster.client import AsyncClient
from moe_cluster.errors import ConfigError, UnavailableError, needs_extra
from moe_cluster.monitoring.bench import BenchConfig, BenchReport, BenchRun, measure
from moe_cluster.monitoring.loops import PERCENTILES

_CLIENTS = (1, 8, 32)
_ROW = "{:>14}  {:>10}  {:>10}  {:>8}  {:>8}  {:>8}  {:>8}  {:>8}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("address", metavar="ADDRESS", help="HOST:PORT")
    add("--clients", type=_several(whole_number(1, 100_000)), metavar="N,...", help="closed loops (default: 1,8,32)")
    add("--rate", type=_several(_number(0.001, 1e6)), metavar="R,...", help="open loops, in requests a second")
    add("--tokens", type=whole_number(1, 65536), default=1, metavar="N", help="in each request (%(default)s)")
    add("--skew", type=_number(0, 100), metavar="S", help="Zipf's exponent, 0 for uniform; default: the model routes")
    add("--layers", type=layer_list, metavar="0-3,7", help="taken in turn; default: all")
    add("--seconds", type=seconds, default=5.0, help="for each loop (%(default)s)")
    add("--timeout", type=seconds, default=10.0, metavar="SECONDS", help="for each request (%(default)s)")
    add("--seed", type=whole_number(0), default=0, metavar="N")
    add("--json", action="store_true", help="in place of the table")
    add("--plot", type=Path, metavar="FILE", help="latency against throughput, as .png, .svg or .pdf")
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    if options.plot:  # before the wait
        if options.plot.suffix.lower() not in (".png", ".svg", ".pdf") or not options.plot.parent.is_dir():
            raise ConfigError(f"--plot needs a .png, .svg or .pdf file in a folder that exists; got {options.plot}")
        with needs_extra("plot"):
            from moe_cluster.cli.plot import save_plot
    report = asyncio.run(_measure(options))
    if options.json:
        print(json.dumps(report))
    if not any(run["answered"] for run in report["runs"]):
        raise UnavailableError("no request was answered")
    if options.plot:
        save_plot(report, _title(report), options.plot)


async def _measure(options: argparse.Namespace) -> BenchReport:
    def show(report: BenchReport) -> None:
        columns = (f"{name} ms" for name in (*PERCENTILES, "late"))
        heading = [_title(report), _ROW.format("load", "requests/s", "tokens/s", *columns, "failed")]
        if not options.json:
            print(*([_row(report["runs"][-1])] if report["runs"] else heading), sep="\n", flush=True)

    loops = options.clients or (() if options.rate else _CLIENTS), options.rate or ()
    config = BenchConfig(*loops, options.tokens, options.skew, options.layers, options.seconds, options.seed)
    # These options turn retries off. A retry would hide a failure as a slow answer, and add load.
    async with AsyncClient(options.address, timeout=options.timeout, **client_options(options)) as client:
        return await measure(client, config, show)


def _title(report: BenchReport) -> str:
    routing = "its own routing" if report["skew"] is None else f"skew {report['skew']:g}"
    return f"{report['model']}: {report['tokens']}-token requests, {routing}"


def _row(run: BenchRun) -> str:
    def milliseconds(figures: dict[str, float] | None, name: str) -> str:
        return f"{figures[name] * 1000:,.2f}" if figures else "-"

    return _ROW.format(
        f"{run['rate']:,g}/s" if run["loop"] == "open" else f"{run['clients']:,} in flight",
        f"{run['requests_per_second']:,.1f}",
        f"{run['tokens_per_second']:,.0f}",
        *(milliseconds(run["latency_seconds"], name) for name in PERCENTILES),
        milliseconds(run["sent_late_seconds"], "p99"),
        ", ".join(f"{count:,} {status}" for status, count in run["failed"].items()) or "0",
    )


def _several(convert: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: [convert(item) for item in text.split(",")]


def _number(least: float, most: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"expected a number from {least:g} to {most:,.0f}, got {text!r}")
        return value

    return convert
