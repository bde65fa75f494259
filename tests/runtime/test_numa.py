import os
import subprocess
import sys

import pytest

from moe_cluster.runtime.numa import Seat, read_nodes, share_of


def made_up(folder, *nodes):
    """As sysfs has it, with its other files."""
    for number, cpus in enumerate(nodes):
        for name in (*(f"cpu{cpu}" for cpu in cpus), "cpulist", "cpumap", "memory7"):
            (folder / f"node{number}" / name).mkdir(parents=True)
    (folder / "online").write_text("0")
    return folder


def test_nodes_without_a_cpu_that_this_process_may_use_are_left_out(tmp_path):
    folder = made_up(tmp_path, [0, 1, 10, 11], [2, 3, 12], [], [4, 5])
    assert read_nodes(folder, {1, 2, 3, 10, 11}) == [{1, 10, 11}, {2, 3}]


@pytest.mark.parametrize(
    ("nodes", "hosts", "shares"),
    [
        (2, 2, [([0], 8), ([1], 8)]),
        (2, 4, [([0], 4), ([1], 4), ([0], 4), ([1], 4)]),
        (2, 3, [([0], 4), ([1], 8), ([0], 4)]),
        (4, 2, [([0, 2], 16), ([1, 3], 16)]),
        (2, 1, [([0, 1], 16)]),
    ],
)
def test_hosts_take_nodes_in_turn_and_share_their_cores(nodes, hosts, shares):
    topology = [frozenset(range(8 * node, 8 * node + 8)) for node in range(nodes)]
    found = [share_of(Seat(index, hosts), topology) for index in range(hosts)]
    assert [(sorted({cpu // 8 for cpu in share.cpus}), share.cores) for share in found] == shares


def test_every_thread_of_a_host_moves_to_its_node(tmp_path):
    cpus = sorted(os.sched_getaffinity(0))
    program = """
import os, pathlib, sys, threading, time
from moe_cluster.runtime.numa import Seat, settle
(early := threading.Thread(target=time.sleep, args=[60], daemon=True)).start()
print(settle(Seat(1, 2), pathlib.Path(sys.argv[1])), *os.sched_getaffinity(0), *os.sched_getaffinity(early.native_id))
"""
    printed = subprocess.check_output([sys.executable, "-c", program, made_up(tmp_path, cpus[:-1], cpus[-1:])])
    assert list(map(int, printed.split())) == [1, cpus[-1], cpus[-1]]
