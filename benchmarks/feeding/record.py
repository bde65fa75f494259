"""The measurements that `plan` rests on, and the costs that follow from them."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.feeding.clocks import Usage
from moe_cluster.planning.host_costs import Cost, HostCosts, RowCosts

FILE = Path(__file__).with_name("record.json")


def read() -> Any:
    return json.loads(FILE.read_text())


def write(record: Any) -> None:
    FILE.write_text("{\n" + ",\n".join(f' "{name}": {json.dumps(part)}' for name, part in record.items()) + "\n}\n")


def costs_of(record: Any) -> HostCosts:
    def of_rows(name: str) -> RowCosts:
        usages = [Usage(*usage) for usage in record[name]]
        return RowCosts(_fit(usages, [u.serial for u in usages]), _fit(usages, [u.total for u in usages]))

    relayed = [Usage(*usage) for usage in record["front_end"]]
    for_a_step = {int(hosts): Usage(*usage).serial / usage[0] for hosts, usage in record["sequencer"].items()}
    sequencer = {hosts: _round(max(0, seconds - for_a_step[1])) for hosts, seconds in for_a_step.items()}
    front_end = _fit(relayed, [usage.total for usage in relayed])
    return HostCosts(of_rows("plain"), of_rows("fp8"), of_rows("tls"), front_end, sequencer)


def _fit(usages: list[Usage], seconds: list[float]) -> Cost:
    """Each run is an equation in its steps, requests and bytes. A cost that comes out below zero is left out."""
    counts = np.array([(usage.steps, usage.requests, usage.bytes / 1e9) for usage in usages]) / np.c_[seconds]
    while ((fitted := np.linalg.lstsq(counts, np.ones(len(counts)))[0]) < -1e-12).any():
        counts[:, fitted.argmin()] = 0
    return Cost(*(_round(cost) if cost > 1e-12 else 0 for cost in fitted))


def _round(seconds: float) -> float:
    return float(f"{seconds:.3g}")
