"""What the chart renders, and what it refuses to."""

import json
import math
import re
import shutil

import pytest
import yaml

from moe_cluster.planning.chips import CHIPS, Slice
from moe_cluster.serving.host.spec import PORTS
from tests.k8s.chart import CHART, ROOT, WEIGHTS, Release, helm, needs

pytestmark = [pytest.mark.slow, needs("helm")]

ROLES = {"head", "host", "front-end"}
ACCELERATORS = {"v5e": "tpu-v5-lite-podslice", "v5p": "tpu-v5p-slice", "v6e": "tpu-v6e-slice", "v7x": "tpu7x"}
OPERATOR = "--api-versions", "monitoring.coreos.com/v1/PodMonitor"
GOOGLE = "--api-versions", "monitoring.googleapis.com/v1/PodMonitoring"
OWN_BUCKET = {"name": "adapters", "csi": {"driver": "gcsfuse.csi.storage.gke.io"}}

EVERY_SLICE = """
{{- range $name, $chip := include "moe.chips" . | fromYaml }}
{{- range $chip.topologies }}
{{ $name }}:{{ . }}: {{ include "moe.slice" (dict "tpu" (print $name ":" .) "chipsPerHost" 0) | fromYaml | toJson }}
{{- end }}
{{- end }}
"""


@pytest.fixture(scope="module")
def release():
    return Release()


def test_the_chart_knows_the_same_slices_as_the_planner(tmp_path):
    copy = shutil.copytree(CHART, tmp_path / "chart")
    (copy / "templates/slices.yaml").write_text(EVERY_SLICE)
    found = yaml.safe_load(helm("template", "moe", copy, "--show-only", "templates/slices.yaml").stdout)

    assert set(found) == {str(known) for chip in CHIPS.values() for known in chip.slices()}
    for name, derived in found.items():
        known = Slice.parse(name)
        assert (derived["chipsPerHost"], derived["hosts"] * known.chips_per_host) == (known.chips_per_host, known.chips)
        assert derived["nodeSelector"]["cloud.google.com/gke-tpu-accelerator"] == ACCELERATORS[known.chip.name]


@pytest.mark.parametrize(
    ("tpu", "option", "hosts"),
    [
        ("v5e:1x1", 0, 1),
        ("v5e:2x4", 0, 1),
        ("v6e:2x4", 4, 2),
        ("v6e:16x16", 0, 64),
        ("v5p:2x2x1", 0, 1),
        ("v7x:4x4x8", 0, 32),
    ],
)
def test_the_host_count_meets_the_tpu_webhooks_rule(tpu, option, hosts):
    release = Release(tpu=tpu, chipsPerHost=option)
    topology = release.pods["host"]["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"]
    container = release.container("host")
    (chips,) = {int(container["resources"][kind]["google.com/tpu"]) for kind in ("requests", "limits")}

    assert topology == tpu.partition(":")[2]
    assert release.slices["numOfHosts"] == max(1, math.prod(map(int, topology.split("x"))) // chips) == hosts
    assert f'{{"TPU": {chips}}}' in container["args"][0]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"tpu": ""}, "tpu is CHIP:TOPOLOGY"),
        ({"tpu": "v4:2x2x2"}, "for one of v5e, v5p, v6e, v7x"),
        ({"tpu": "v6e:3x3"}, 'v6e has no topology "3x3"; its smallest are 1x1, 2x2'),
        ({"tpu": "v7x:4x4"}, "v7x has no topology"),
        ({"tpu": "v5p:4x20x20"}, "v5p has no topology"),
        ({"chipsPerHost": 8}, "v6e:4x4 has no hosts of 8 chips"),
        ({"cpuHosts": 2}, "or cpuHosts, not both"),
        ({"volumes": [{"name": "tmp", "emptyDir": {}}]}, "already have a volume named tmp"),
        ({"volumeMounts": WEIGHTS["volumeMounts"]}, "names weights, which is not in volumes"),
        ({"model": ""}, "set model"),
        ({"model": "s3://bucket/model"}, "or gs://BUCKET/FOLDER"),
        ({"image": ""}, "set image"),
        ({"replicas": 0}, "replicas"),
        ({"replica": 2}, "replica"),
        ({"cache": {"bucket": "gs://programs"}}, "bucket"),
        ({"cache": {"bucket": "programs", "claim": "programs"}}, "not both"),
        ({"tls": {"mutual": True}}, "needs tls.secret"),
        ({"tls": {"secret": "mine", "insecure": True}}, "not both"),
    ],
)
def test_a_mistake_is_refused_by_name(values, words):
    result = helm("template", "moe", CHART, **values)
    assert result.returncode and words in result.stderr


def test_a_name_that_kuberay_would_shorten_is_refused():
    assert helm("template", "m" * 37, CHART).returncode == 0
    assert "at most 37" in helm("template", "m" * 38, CHART).stderr


def test_each_slice_has_a_front_end_and_they_are_replaced_one_at_a_time():
    release = Release(replicas=3, drainTimeout=100)
    deployment, budget = release.one("Deployment")["spec"], release.one("PodDisruptionBudget")["spec"]
    notice = release.container("front-end")["lifecycle"]["preStop"]["sleep"]["seconds"]

    assert deployment["replicas"] == release.slices["replicas"] == 3
    assert deployment["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert deployment["template"]["spec"]["terminationGracePeriodSeconds"] > notice + 100
    assert budget["maxUnavailable"] == 1
    for labels in (budget["selector"]["matchLabels"], *(found["spec"]["selector"] for found in release.all("Service"))):
        assert release.selected(labels) == {"front-end"}


def test_each_service_has_the_direct_port_under_the_number_that_clients_are_told(release):
    front_end = release.container("front-end")
    assert (
        "--direct-port=50053" in front_end["args"] and {"name": "direct", "containerPort": 50053} in front_end["ports"]
    )
    for service in release.all("Service"):
        assert {"name": "direct", "port": 50053, "targetPort": "direct"} in service["spec"]["ports"]
    assert len(Release(service={"port": 50053}).all("Service")[0]["spec"]["ports"]) == 1


def test_cpu_hosts_ask_for_no_tpu_and_volumes_reach_whoever_reads_weights():
    release = Release(tpu="", cpuHosts=3, replicas=2, **WEIGHTS)
    assert "tpu" not in json.dumps(release.pods).lower()
    assert (release.slices["replicas"], release.slices["numOfHosts"]) == (6, 1)
    assert "--hosts=3" in release.container("front-end")["args"]
    for role, pod in release.pods.items():
        mounted = WEIGHTS["volumeMounts"][0] in release.container(role)["volumeMounts"]
        assert mounted == (WEIGHTS["volumes"][0] in pod["spec"]["volumes"]) == (role != "head")


def test_optional_flags_are_passed_only_when_set(release):
    usual = release.container("front-end")["args"]
    more = Release(spareSlots=2, extraArgs=["--max-queued-bytes", 1 << 31]).container("front-end")["args"]
    assert more == [*usual, "--spare-slots=2", "--max-queued-bytes", "2147483648"]


def test_tls_is_on_unless_it_is_waived():
    def flags(**tls):
        (container,) = Release(tls=tls).one("Deployment")["spec"]["template"]["spec"]["containers"]
        return {flag for flag in container["args"] if flag.startswith(("--tls", "--insecure", "--plaintext"))}

    on = {"--tls-cert=/tls/tls.crt", "--tls-key=/tls/tls.key"}
    assert [flags(mutual=False), flags(secret="mine"), flags(plaintextRows=True)] == [on, on, {*on, "--plaintext-rows"}]
    assert flags(insecure=True) == {"--insecure"}
    for tls, made in (({"mutual": False}, True), ({"secret": "mine"}, False), ({"insecure": True}, False)):
        assert ("moe-tls" in {secret["metadata"]["name"] for secret in Release(tls=tls).all("Secret")}) == made


def test_only_the_front_end_holds_more_than_rays_token():
    release = Release(tokens={"secret": "mine"}, huggingFace={"secret": "hub"})

    def secrets(role):
        sources = (variable.get("valueFrom", {}) for variable in release.container(role)["env"])
        return {"{name}/{key}".format(**source["secretKeyRef"]) for source in sources if "secretKeyRef" in source}

    assert [secret["metadata"]["name"] for secret in release.all("Secret")] == ["mine-tls"]
    assert secrets("head") == secrets("host") == {"mine/ray-token"}
    assert secrets("front-end") == {"mine/ray-token", "mine/token", "mine/admin-token", "hub/token"}


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"model": "gs://weights", "extraArgs": ["--placement=/buckets/weights/p.json"]},
        {"cache": {"bucket": "programs"}},
        {"volumes": [OWN_BUCKET]},
    ],
)
def test_a_pod_asks_for_the_fuse_sidecar_just_when_it_mounts_a_bucket(values):
    for role, pod in Release(**values).pods.items():
        mounts = any("csi" in volume for volume in pod["spec"]["volumes"])
        assert mounts == ("gke-gcsfuse/volumes" in pod["metadata"]["annotations"]) == (bool(values) and role != "head")


def test_outsiders_reach_only_the_api_and_the_metrics(release):
    policy = release.one("NetworkPolicy")["spec"]
    within, *others = policy["ingress"]

    assert release.selected(policy["podSelector"]["matchLabels"]) == ROLES
    assert within == {"from": [{"podSelector": policy["podSelector"]}]}
    api = [{"port": "grpc"}, {"port": "direct"}, *({"port": 50054 + n} for n in range(PORTS))]
    assert [rule["ports"] for rule in others] == [api, [{"port": "metrics"}]]
    assert "--ingress-port=50054" in release.container("front-end")["args"]
    for pod in release.pods.values():
        assert pod["spec"]["securityContext"]["sysctls"][0]["value"] == f"50051-{50054 + PORTS - 1}"
    closed = Release(networkPolicy={"clients": [], "scrapers": []})
    assert closed.one("NetworkPolicy")["spec"]["ingress"] == [within]


@pytest.mark.parametrize(
    ("flags", "monitor", "endpoints", "rules"),
    [
        (GOOGLE, "PodMonitoring", "endpoints", "Rules"),
        (GOOGLE + OPERATOR, "PodMonitor", "podMetricsEndpoints", "PrometheusRule"),
    ],
)
def test_the_clusters_prometheus_scrapes_every_pod(flags, monitor, endpoints, rules):
    release = Release(*flags)
    spec = release.one(monitor)["spec"]

    assert release.selected(spec["selector"]["matchLabels"]) == ROLES
    for role in ROLES:
        assert {"name": spec[endpoints][0]["port"], "containerPort": 8080} in release.container(role)["ports"]
    shipped, written = release.one(rules)["spec"], yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert shipped["groups"] == [{"interval": "30s"} | group for group in written["groups"]]


def test_without_a_prometheus_only_the_dashboard_is_shipped(release):
    assert not [found for found in release.objects if found["apiVersion"].startswith("monitoring.")]
    dashboard = release.one("ConfigMap")
    assert dashboard["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert dashboard["data"] == {"moe-cluster.json": (CHART / "files/dashboard.json").read_text()}


def test_rays_version_is_the_one_in_the_image(release):
    (pinned,) = re.findall(r"^ray==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert release.one("RayCluster")["spec"]["rayVersion"] == pinned


def test_a_model_in_a_bucket_is_read_without_a_mount():
    pods = Release(model="gs://weights/some/model").pods
    assert "gs://weights/some/model" in pods["front-end"]["spec"]["containers"][0]["args"]
    assert not any("csi" in volume for pod in pods.values() for volume in pod["spec"]["volumes"])


def test_libtpu_can_write_its_logs_and_has_its_metrics_port_declared():
    (host,) = Release().pods["host"]["spec"]["containers"]
    (folder,) = (variable["value"] for variable in host["env"] if variable["name"] == "TPU_LOG_DIR")
    assert any(
        folder.startswith(mount["mountPath"] + "/") and not mount.get("readOnly") for mount in host["volumeMounts"]
    )
    assert 8431 in [port["containerPort"] for port in host["ports"]]
