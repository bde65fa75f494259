"""The rendered commands and environment, run on the CPU platform with each pod as a machine of its own."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from benchmarks.network import Network, unavailable
from benchmarks.stores import bucket_environment
from tests.checkpoints import block_output
from tests.cluster.conftest import Tiny
from tests.cluster.test_update import answers, fine_tune
from tests.k8s.chart import CHART, WEIGHTS, Release, needs
from tests.k8s.pods import Cluster
from tests.reference import row_error
from tests.service import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), needs("helm", "openssl")]

ON_CPU = ["--platform=cpu", "--max-batch-tokens=16", "--exchange=all_to_all"]
NAME = "moe-replicas.default.svc"


@contextmanager
def rehearsal(folder, *flags, **values):
    if reason := unavailable():
        pytest.skip(reason)
    with Network() as network:
        cluster = Cluster(Release(*flags, **{"extraArgs": ON_CPU} | values), network, folder)
        try:
            yield cluster
        finally:
            print(cluster.logs())


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


def is_right(tiny, answer):
    return row_error(np.array(answer), block_output(tiny.blocks[1], tiny.rows(len(answer)))) < 1e-4


def trust(cluster):
    """A client's TLS, for the certificate that the chart has made."""
    (file := cluster.folder / "ca.pem").write_text(cluster.secrets["moe-tls"]["ca.crt"])
    return {"ca": str(file)}


def require_rows_at_the_hosts(cluster, front_end, hosts, call):
    """On the ports that the NetworkPolicy opens, and on no others."""
    ports = {f"{front_end.node.ip}:{port}" for port in (50051, 50053)} | {f"{pod.node.ip}:50054" for pod in hosts}
    assert set(cluster.visit("peers", **call, token=cluster.secrets["moe-tokens"]["token"])) == ports


def fill(folder, tiny):
    folder.mkdir()
    for path in tiny.folder.iterdir():
        shutil.copyfile(path, folder / path.name)


def certificate(folder):
    """Signed by itself, so that it is also the authority and the client's."""
    key, cert = folder / "key.pem", folder / "cert.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=moe -addext"
    subprocess.run(
        [*make.split(), f"subjectAltName=DNS:{NAME}", "-keyout", key, "-out", cert], check=True, capture_output=True
    )
    secret = {"tls.key": key.read_text(), "tls.crt": cert.read_text(), "ca.crt": cert.read_text()}
    return secret, {"ca": str(cert), "cert": str(cert), "key": str(key)}


def test_a_slice_of_two_hosts_serves_a_gated_model_over_tls(tiny, tmp_path):
    hub = {"env": [{"name": "HF_ENDPOINT", "value": "http://visitor"}]}
    values = {"huggingFace": {"secret": "hub"}, "frontEnd": hub, "hosts": hub, "tls": {"secret": "tls", "mutual": True}}
    with rehearsal(tmp_path, tpu="v7x:2x2x2", cache={"bucket": "programs"}, **values) as cluster:
        cluster.secrets["hub"] = {"token": "hf_let_me_in"}
        cluster.secrets["tls"], tls = certificate(tmp_path)
        (store := cluster.start_visit("be_the_store", folder=str(tiny.folder), token="hf_let_me_in")).stdout.readline()

        # In the worst order: the front-end before the head, and the slice last.
        front_end, head = cluster.add_front_end(), cluster.add_head()
        head.wait_for("readiness")
        front_end.wait_for("startup")
        assert not front_end.passes("readiness")
        hosts = cluster.add_slice("tpu7x-16")
        front_end.wait_for("readiness")
        assert all(pod.passes("readiness", "liveness") for pod in (head, *hosts, front_end))

        call = {"address": f"{NAME}:50051", "tls": tls, "rows": tiny.rows(19).tolist()}
        answer, status = cluster.visit("forward", **call, token=cluster.secrets["moe-tokens"]["token"])
        assert is_right(tiny, answer)
        assert [host["address"] for host in status["replicas"][0]["hosts"]] == [pod.node.ip for pod in hosts]
        assert cluster.visit("forward", **call, token=None) == "UnauthenticatedError"
        require_rows_at_the_hosts(cluster, front_end, hosts, call)

        assert any(cluster.bucket("programs").glob("programs/*"))
        for pod in (head, *hosts, front_end):
            assert {child.uids().real for child in psutil.Process(pod.process.pid).children(recursive=True)} == {1000}
        assert cluster.visit("open_ports", host=head.node.ip, ports=[6379, 8265]) == [6379]
        head.node.run("bash", "-c", ": </dev/tcp/127.0.0.1/8265")  # where `kubectl port-forward` finds the dashboard

        def scrape(pod):
            code, text = cluster.visit("get", host=pod.node.ip, port=8080, path="/metrics")
            assert code == 200
            return text

        wait_until(lambda: all("\nray_node_cpu_count" in scrape(pod) for pod in hosts), 60)
        wait_until(lambda: "\nray_moe_requests_total" in scrape(front_end), 60)

        assert front_end.terminate() == 0
        assert store.poll() is None
        assert not re.search("[\x1b\r]", cluster.logs())


def started(pod):
    pod.wait_for("readiness")
    return pod


@contextmanager
def from_a_bucket(tiny, folder, replicas):
    """Slices of one host, with no shared cache. Yields the cluster, and the arguments of a call."""
    own = {"env": [{"name": name, "value": value} for name, value in bucket_environment("http://visitor").items()]}
    values = {"model": "gs://weights/tiny", "frontEnd": own, "hosts": own}
    with rehearsal(folder, tpu="v6e:2x2", replicas=replicas, **values) as cluster:
        (store := cluster.start_visit("be_the_store", folder=str(tiny.folder))).stdout.readline()
        token = cluster.secrets["moe-tokens"]["token"]
        yield (
            cluster,
            {"address": f"{NAME}:50051", "token": token, "tls": trust(cluster), "rows": tiny.rows(5).tolist()},
        )
        assert store.poll() is None


@pytest.mark.exhaustive
def test_cpu_hosts_serve_from_a_volume(tiny, tmp_path):
    with rehearsal(tmp_path, "--values", CHART / "cpu.yaml", tpu="", extraArgs=ON_CPU[1:2], **WEIGHTS) as cluster:
        fill(cluster.bucket("weights") / "tiny", tiny)
        started(cluster.add_head())
        hosts = [started(cluster.add_cpu_host()) for _ in range(cluster.release.slices["replicas"])]
        front_end = started(cluster.add_front_end())
        call = {"address": f"{NAME}:50051", "tls": trust(cluster), "rows": tiny.rows(19).tolist()}
        assert is_right(tiny, cluster.visit("forward", **call, token=cluster.secrets["moe-tokens"]["token"])[0])
        require_rows_at_the_hosts(cluster, front_end, hosts, call)


@pytest.mark.exhaustive
def test_an_update_of_two_front_ends_drops_no_call(tiny, tmp_path):
    with from_a_bucket(tiny, tmp_path, replicas=2) as (cluster, call):
        started(cluster.add_head())
        for index in range(2):
            started(*cluster.add_slice("v6e-4", index))
        old = [started(cluster.add_front_end()) for _ in range(2)]

        caller = cluster.start_visit("keep_calling", **call)
        for pod in old:
            assert pod.terminate() == 0
            started(cluster.add_front_end())
            time.sleep(cluster.release.one("Deployment")["spec"]["minReadySeconds"])

        assert caller.poll() is None
        calls, seen = json.loads(caller.communicate()[0])
        assert calls > 100 and all(is_right(tiny, answer) for answer in seen)


@pytest.mark.exhaustive
def test_without_their_head_the_pods_end_and_their_successors_serve(tiny, tmp_path):
    with from_a_bucket(tiny, tmp_path, replicas=1) as (cluster, call):

        def start_all():
            return started(cluster.add_head()), started(*cluster.add_slice("v6e-4")), started(cluster.add_front_end())

        head, *others = start_all()
        head.node.close()
        for pod in others:
            pod.process.wait(300)
            pod.node.close()

        start_all()
        assert is_right(tiny, cluster.visit("forward", **call)[0])


def test_an_update_reaches_every_front_end_and_outlasts_them_until_the_model_is_changed(tiny, tmp_path):
    values = {"tpu": "", "cpuHosts": 1, "replicas": 2, "extraArgs": ON_CPU[1:2], **WEIGHTS}
    with rehearsal(tmp_path, "--values", CHART / "cpu.yaml", **values) as cluster:
        weights, x = cluster.bucket("weights"), tiny.rows(5)
        fill(weights / "tiny", tiny)
        for factor in (2, 3):
            for file in fine_tune(tiny.folder, weights / str(factor), factor).iterdir():
                file.chmod(0o644)
            (weights / str(factor)).chmod(0o755)
        started(cluster.add_head())
        for _ in range(2):
            cluster.add_cpu_host()
        pods = [started(pod) for pod in [cluster.add_front_end() for _ in range(2)]]
        assert "starting from the configured weights" in cluster.logs()
        access = {"token": cluster.secrets["moe-tokens"]["admin-token"], "tls": trust(cluster)}

        def at(pod):
            return access | {"address": f"{pod.node.ip}:50051", "tls": access["tls"] | {"server_name": "moe-cluster"}}

        def require_served(pod, folder):
            answer, _ = cluster.visit("forward", rows=x.tolist(), **at(pod))
            assert row_error(np.array(answer), answers(weights / folder, x)[1][0]) < 1e-4

        # By the name that stands for both, and then at one alone, as through a port-forward.
        assert cluster.visit("update", model="/weights/2", address=f"{NAME}:50051", **access) == 4
        for pod in pods:
            require_served(pod, "2")
        assert cluster.visit("update", model="/weights/3", **at(pods[0])) == 2
        require_served(pods[1], "3")

        # One restarts, and the other is updated while that one is loading.
        assert pods[1].terminate() == 0
        pods[1] = cluster.add_front_end()
        wait_until(lambda: "as the group's last update left it" in cluster.logs())
        assert cluster.visit("update", model="/weights/2", **at(pods[0])) == 2
        require_served(started(pods[1]), "2")

        assert [pod.terminate() for pod in pods] == [0, 0]
        require_served(restarted := started(cluster.add_front_end()), "2")
        assert restarted.terminate() == 0
        cluster.release = Release("--values", CHART / "cpu.yaml", **values | {"model": "/weights/3"})
        require_served(started(cluster.add_front_end()), "3")
