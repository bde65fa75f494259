"""Ties the planner's constants, and the manual's figures, to the benchmark that measures them."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import scaling
from benchmarks.feeding import __main__ as benchmark
from benchmarks.feeding import record
from benchmarks.feeding.clocks import Usage
from moe_cluster.planning.host_costs import MEASURED, Cost

DOCS = Path(__file__).parents[2] / "docs"


def test_the_planners_costs_are_those_of_the_recorded_run():
    assert record.costs_of(record.read()) == MEASURED


@pytest.mark.parametrize(
    ("page", "show"), [("performance.md", lambda: benchmark.show(record.read())), ("planning.md", scaling.feeding)]
)
def test_the_manual_shows_that_run(page, show, capsys):
    show()
    tables = capsys.readouterr().out.split("\n\n")
    assert [table for table in tables if table not in (DOCS / page).read_text()] == []


def test_the_fit_finds_costs_that_are_known():
    cost = Cost(500e-6, 80e-6, 0.25)
    runs = [(100, 100, 1e7), (10, 160, 2e7), (10, 160, 2e8)]
    seconds = [steps * cost.of(requests / steps, size / steps) for steps, requests, size in runs]
    assert record._fit([Usage(*run, 0, 0, 0, 0) for run in runs], seconds) == cost


@pytest.mark.slow
def test_the_benchmark_measures_everything_that_the_planner_needs():
    program = (
        "from benchmarks.feeding import __main__ as benchmark, record;"
        "costs = record.costs_of(benchmark.measure(0.2, hosts=(1, 2)));"
        "print(min(sum(cost) for rows in costs[:3] for cost in rows) > 0 < sum(costs.front_end), list(costs.sequencer))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "True [1, 2]"
