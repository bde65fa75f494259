"""Errands that the rehearsal runs inside its network: `python -m tests.k8s.visitor FUNCTION JSON_ARGUMENTS`."""

import http.client
import json
import select
import socket
import sys
import time
from pathlib import Path

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

import moe_cluster
from benchmarks.stores import MockStore


def get(host, port, path):
    """The status and the body."""
    connection = http.client.HTTPConnection(host, port, timeout=20)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def _passes(host, spec):
    try:
        if where := spec.get("httpGet"):
            return get(host, where["port"], where["path"])[0] == 200
        with grpc.insecure_channel(f"{host}:{spec['grpc']['port']}") as channel:
            request = health_pb2.HealthCheckRequest(service=spec["grpc"]["service"])
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=20)
        return reply.status == reply.SERVING
    except (OSError, grpc.RpcError):
        return False


def probe(host, probes, patience=0):
    deadline = time.monotonic() + patience
    while not (passed := all(_passes(host, spec) for spec in probes)) and time.monotonic() < deadline:
        time.sleep(0.25)
    return passed


def open_ports(host, ports):
    def is_open(port):
        with socket.socket() as attempt:
            return attempt.connect_ex((host, port)) == 0

    return list(filter(is_open, ports))


def _client(address, token, tls=None):
    return moe_cluster.Client(address, timeout=60, token=token, tls=tls and moe_cluster.Tls(**tls))


def forward(rows, **options):
    """The answer and the status, or the name of the error."""
    with _client(**options) as client:
        try:
            return client.forward(1, np.array(rows, np.float32)).tolist(), client.status()
        except moe_cluster.Error as error:
            return type(error).__name__


def update(model, **options):
    """Returns how many layers were reported."""
    with _client(**options) as client:
        return len(client.update(model, timeout=120))


def peers(rows, **options):
    """The addresses that a client has connections to after a call."""
    with _client(**options) as client:
        client.forward(1, np.array(rows, np.float32))
        found = (connection.raddr for connection in psutil.Process().net_connections() if connection.raddr)
        return sorted({f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in found})


def keep_calling(rows, **options):
    """Until standard input closes. Any failed call ends it early. Returns the count and the distinct answers."""
    calls, answers = 0, {}
    with _client(**options) as client:
        while not select.select([sys.stdin], [], [], 0.02)[0]:
            y = client.forward(1, np.array(rows, np.float32), timeout=10)
            calls, answers[y.tobytes()] = calls + 1, y.tolist()
    return calls, list(answers.values())


def be_the_store(folder, token=None):
    """Serves `folder` on port 80, as a model on Hugging Face and in a bucket."""
    with MockStore(Path(folder), token, address=("", 80)):
        print(flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
