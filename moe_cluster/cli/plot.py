"""Draws `bench`'s report."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from moe_cluster.errors import ConfigError
from moe_cluster.monitoring.bench import BenchReport, BenchRun


def save_plot(report: BenchReport, title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for loop, colour in (("closed", "tab:blue"), ("open", "tab:orange")):
        runs = [run for run in report["runs"] if run["loop"] == loop and run["answered"]]
        if not runs:
            continue
        runs.sort(key=_load)
        throughputs = [run["tokens_per_second"] for run in runs]
        for name, style in (("p50", "o-"), ("p99", "^--")):
            latencies = [found[name] * 1000 for run in runs if (found := run["latency_seconds"])]
            axes.plot(throughputs, latencies, style, color=colour, label=f"{loop} loop, {name}")
        for run, x, y in zip(runs, throughputs, latencies, strict=True):
            failed = sum(run["failed"].values())
            label = f"{_load(run):g}{'/s' if loop == 'open' else ''}{f' ({failed:,} failed)' if failed else ''}"
            axes.annotate(label, (x, y), xytext=(0, 6), textcoords="offset points", ha="center", size=8)
    axes.set(xlabel="tokens a second", ylabel="latency (ms)", yscale="log", xlim=(0, 1.1 * axes.get_xlim()[1]))
    axes.set_title(title, size=10, parse_math=False)
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter())
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None


def _load(run: BenchRun) -> float:
    return run["clients"] if run["loop"] == "closed" else run["rate"]
