"""What it costs one host to move rows on XLA's path, with four devices and DeepSeek-V3's rows.

Part of the GIL's time is the cost of changing cores. Python writes a reference count to every object that it touches,
so those objects follow the GIL from cache to cache. To see how much, hold the host's process to one core.
"""

import argparse
from typing import Any

from benchmarks.feeding import front_end, record, sequencing
from benchmarks.feeding.clocks import Usage
from benchmarks.feeding.load import Server, request
from benchmarks.timing import print_table

ROWS = {"plain": "bfloat16", "fp8": "FP8", "tls": "bfloat16 with TLS"}
# Clients, and the rows in a request. The last fills every step with 16 requests, as `plan` assumes of a busy slice.
FITTED = (1, 8), (32, 8), (32, 64)
HOSTS = 1, 2, 4, 8, 16, 32, 64


def measure(seconds: float, hosts: tuple[int, ...] = HOSTS) -> Any:
    measured: dict[str, Any] = {}
    for name in ROWS:
        large = request(128, name == "fp8")
        with Server(name) as host, Server("echo", large.nbytes) as echo:
            turns = [[server.measure(8, large, seconds / 2) for server in (host, echo)] for _ in range(3)]
            measured[f"{name} beside an echo"] = [_sum(usages) for usages in zip(*turns, strict=True)]
            measured[name] = [host.measure(clients, request(n, name == "fp8"), seconds) for clients, n in FITTED]
    measured["front_end"], measured["grpc_echo"] = front_end.measure([8, 128], seconds)
    measured["sequencer"] = {str(n): sequencing.measure(n, seconds / 2) for n in hosts}
    return measured


def show(measured: Any) -> None:
    table = []
    for name, label in ROWS.items():
        ours, echo = (Usage(*usage) for usage in measured[f"{name} beside an echo"])
        for_a_byte = echo.total / echo.bytes
        ratios = (f"{seconds / ours.bytes / for_a_byte:.2f}" for seconds in (ours.busiest, ours.gil, ours.total))
        table.append([label, f"{1e9 * for_a_byte:.2f}", *ratios])
    print_table(["Rows", "An echo, s/GB", "The busiest thread", "The GIL", "All Python threads"], table)

    costs, table = record.costs_of(measured), []
    for name, label in ROWS.items():
        for kind, cost in zip(("one at a time", "in all"), getattr(costs, name), strict=True):
            table.append([label, kind, f"{1e6 * cost.step:,.0f}", f"{1e6 * cost.request:,.0f}", f"{cost.gigabyte:.2f}"])
    print()
    print_table(["Rows", "Time", "A step, µs", "A request, µs", "A GB, s"], table)

    table = []
    for ours, echo in zip(*([Usage(*u) for u in measured[key]] for key in ("front_end", "grpc_echo")), strict=True):
        rates = [1e9 * usage.total / usage.bytes for usage in (ours, echo)]
        table.append([f"{ours.bytes / ours.requests / 1e3:,.0f}", *(f"{r:.2f}" for r in (*rates, rates[0] / rates[1]))])
    print()
    print_table(["A request by gRPC, kB", "The front-end, s/GB", "A bare gRPC echo", "Ratio"], table)

    print()
    usages = [Usage(*usage) for usage in measured["sequencer"].values()]
    table = [
        ["One at a time, µs a step", *(f"{1e6 * usage.serial / usage.steps:,.0f}" for usage in usages)],
        ["In all", *(f"{1e6 * usage.total / usage.steps:,.0f}" for usage in usages)],
    ]
    print_table(["Hosts", *measured["sequencer"]], table)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.feeding", description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of each run (%(default)s)")
    parser.add_argument("--record", action="store_true", help="keep the figures, and print them for host_costs.py")
    options = parser.parse_args()
    show(measured := measure(options.seconds))
    if options.record:
        record.write(measured)
        print(f"\nMEASURED = {record.costs_of(measured)}")


def _sum(usages: tuple[Usage, ...]) -> Usage:
    return Usage(*map(sum, zip(*usages, strict=True)))


if __name__ == "__main__":
    main()
