"""Each alert fires on its own fault and on no other, in a real Prometheus that scrapes made-up services."""

import itertools
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from moe_cluster.monitoring.series import samples
from tests.monitoring.prometheus import Prometheus, needs_prometheus, panel_queries, rules
from tests.monitoring.statuses import host, status
from tests.service import wait_until

pytestmark = [pytest.mark.slow, needs_prometheus]


def services(scrapes):
    """By model name. Counts grow fast, since a few seconds stand for each rule's minutes."""
    n = scrapes * 10**7

    def service(second_host=None, replica=None, **changes):
        hosts = [
            host(rank, process_index=1 - rank, **{"steps": n, "step_seconds": n / 100, "compiles": 9} | (own or {}))
            for rank, own in enumerate([None, second_host])
        ]
        usual = {"tokens": n, "outcomes": [{"code": "OK", "count": n}], "queue_seconds": queued([n, 0, 0])}
        made = status(hosts=hosts, **usual | changes)
        made["replicas"][0] |= replica or {}
        return made

    def queued(counts):
        return {"bounds": [0.001, 1], "counts": counts}

    return {
        "healthy": service(),
        "without memory figures": service({"memory_used": 0, "memory_limit": 0}),
        "refusing bad requests": service(outcomes=[{"code": "INVALID_ARGUMENT", "count": n}]),
        "just restarted": service({"compiles": scrapes}, {"generation": scrapes}),
        "down": service(state="restarting"),
        "MoeReplicaRestarting": service(replica={"restarts": 3 * scrapes}),
        "MoeRequestsFailing": service(outcomes=[{"code": "OK", "count": n}, {"code": "INTERNAL", "count": n // 50}]),
        "MoeQueueing": service(queue_seconds=queued([n, n, 0])),
        "MoeStraggler": service({"step_seconds": n / 300}),
        "MoeDevicesUneven": service(loads=[[9, 1, 1, 1]], devices=4),
        "MoeMemoryNearlyFull": service({"memory_used": 2**34 - 1}),
        "MoeCompilingWhileServing": service({"compiles": scrapes}),
    }


class Exporter(BaseHTTPRequestHandler):
    scrapes = itertools.count(1)

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        for model, made in services(next(self.scrapes)).items():
            for name, _, labels, value in samples(made | {"model": model}):
                pairs = ",".join(f'{label}="{text}"' for label, text in labels.items())
                self.wfile.write(f"ray_{name}{{{pairs}}} {value}\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    with HTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with Prometheus(tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{server.server_port}") as prometheus:
            wait_until(lambda: prometheus.query("count_over_time(ray_moe_replica_ready[1m]) > 1"), 60)
            yield prometheus
        server.shutdown()


@pytest.mark.parametrize("alert", rules())
def test_an_alert_fires_on_its_own_fault_alone(prometheus, alert):
    wanted = {"MoeNoMetrics": [], "MoeNoReadyReplica": ["down"], "MoeReplicaDown": ["down"]}.get(alert, [alert])

    firing = [labels for labels, _ in prometheus.query(rules()[alert]["expr"])]

    assert [labels["model"] for labels in firing] == wanted
    for labels in firing:
        assert set(re.findall(r"\$labels\.(\w+)", rules()[alert]["annotations"]["summary"])) <= set(labels)
        assert labels.get("rank", "1") == "1"


def test_a_host_without_a_figure_has_no_line_rather_than_a_zero(prometheus):
    def ranks(panel):
        query = panel_queries()[panel].replace('model=~".*"', 'model="without memory figures"')
        return sorted(labels["rank"] for labels, _ in prometheus.query(query))

    assert ranks("Step time by host A") == ["0", "1"]
    assert ranks("Device memory A") == ["0"]


def test_no_panel_makes_up_a_figure_for_a_service_that_is_absent(prometheus):
    for title, query in panel_queries().items():
        assert not prometheus.query(query.replace('model=~".*"', 'model="absent"')), title
