"""A client through what happens to processes: a fork, and Ctrl-C. Each runs in a program of its own."""

import subprocess
import sys

START = """
import os, random, signal, sys, threading, time
import numpy as np
import moe_cluster

client, x = moe_cluster.Client(sys.argv[1], transport=sys.argv[2], timeout=30), np.ones((2, 16), np.float32)
assert (client.submit(1, x).result() == 2).all()
"""

FORK = """
def keep_calling():
    while True:
        assert (client.forward(3, x) == 4).all()

threading.Thread(target=keep_calling, daemon=True).start()
for _ in range(3):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        for call in (lambda: client.forward(1, x, timeout=1), lambda: client.submit(1, x, timeout=1).result()):
            try:
                print("right" if (call() == 2).all() else "wrong", flush=True)
            except moe_cluster.Error:
                print("error", flush=True)
        os._exit(0)
    print("ended", os.waitpid(child, 0)[1], flush=True)
assert (client.submit(1, x).result() == 2).all()
os._exit(0)
"""

INTERRUPT = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
rng = random.Random(0)
for _ in range(800):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 2e-3))
        for _ in range(1000):
            if not ((client.submit(1, x).result() if rng.random() < 0.7 else client.forward(1, x)) == 2).all():
                sys.exit("wrong")
    except (KeyboardInterrupt, RuntimeError):  # A future's own lock raises the second, if it is interrupted.
        pass
print((client.submit(3, x).result(20) == 4).all(), (client.forward(3, x) == 4).all())
"""


def run(front, program):
    command = [sys.executable, "-c", START + program, front.address, front.transport]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=150, check=True).stdout.split("\n")


def test_a_forked_child_gets_an_answer_or_an_error_in_time(front):
    lines = run(front, FORK)
    assert lines.count("ended 0") == 3
    assert lines.count("right") + (lines.count("error") if front.transport == "grpc" else 0) == 6


def test_no_interrupt_stops_later_calls(front):
    assert run(front, INTERRUPT)[0] == "True True"
