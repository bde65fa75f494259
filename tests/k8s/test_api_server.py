"""The chart against a real kube-apiserver on loopback, which knows KubeRay's schema."""

import gzip
import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.k8s.chart import CHART, WEIGHTS, Release, helm, needs
from tests.service import free_ports, wait_until

pytestmark = [
    pytest.mark.slow,
    needs("helm", "etcd", "kube-apiserver", "kubectl", "openssl", "setpriv"),
    pytest.mark.skipif(
        not os.environ.get("KUBERAY_CRD"), reason="KUBERAY_CRD does not name KubeRay's RayCluster schema"
    ),
]

EVERY_OPTION = {
    "model": "gs://weights/some/model",
    "replicas": 2,
    "spareSlots": 1,
    "cache": {"bucket": "programs"},
    "huggingFace": {"secret": "hub"},
    "tls": {"secret": "certificate", "mutual": True},
    "service": {"type": "LoadBalancer", "port": 443, "annotations": {"a": "b"}},
    "serviceAccount": {"annotations": {"a": "b"}},
    "imagePullSecrets": ["registry"],
    **{
        role: {
            "env": [{"name": "A", "value": "b"}],
            "nodeSelector": {"a": "b"},
            "tolerations": [{"key": "a", "operator": "Exists"}],
            "securityContext": {"readOnlyRootFilesystem": False},
        }
        for role in ("frontEnd", "head", "hosts")
    },
}


class ApiServer:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        (clients, peers, port), token = free_ports(3), secrets.token_hex()
        clients, peers = f"http://127.0.0.1:{clients}", f"http://127.0.0.1:{peers}"
        (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
        subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
        self._start(
            "etcd",
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self._start(
            "kube-apiserver",
            f"--etcd-servers={clients}",
            f"--secure-port={port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=192.0.2.0/24",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens",
            "--service-account-issuer=test",
            f"--service-account-key-file={folder}/key",
            f"--service-account-signing-key-file={folder}/key",
        )
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))

    def _start(self, program, *flags):
        log = self._stack.enter_context((self.folder / f"{program}.log").open("w"))
        process = subprocess.Popen(["setpriv", "--pdeathsig=KILL", program, *flags], stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)

    def kubectl(self, *arguments, text=None, check=True):
        command = ["kubectl", f"--kubeconfig={self.folder}/config", f"--cache-dir={self.folder}/cache", *arguments]
        result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)
        assert not (check and result.returncode), result.stderr
        return result

    def get(self, name):
        return json.loads(self.kubectl("get", name, "--output=json").stdout)

    def validate(self, objects):
        """The server's complaints, warnings included."""
        text = yaml.safe_dump_all(objects)  # not a List, which kubectl would check by itself
        flags = "--dry-run=server", "--validate=strict", "--filename=-"
        result = self.kubectl("apply", *flags, text=text, check=False)
        assert result.stderr or result.stdout.count("(server dry run)") == len(objects)
        return result.stderr

    def helm(self, action, name, **values):
        return helm(action, name, CHART, f"--kubeconfig={self.folder}/config", **values)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    schema = Path(os.environ["KUBERAY_CRD"])
    text = (gzip.decompress(schema.read_bytes()) if schema.suffix == ".gz" else schema.read_bytes()).decode()
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        server = ApiServer(tmp_path_factory.mktemp("api-server"), stack)
        patch.setenv("KUBECACHEDIR", str(server.folder / "cache"))
        wait_until(lambda: not server.kubectl("get", "namespace/default", check=False).returncode, 120)
        server.kubectl("create", "--filename=-", text=text)  # too large for `apply`
        wait_until(lambda: not server.kubectl("get", "rayclusters", check=False).returncode, 60)
        server.kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
        # A Pod is admitted only if its account exists.
        server.kubectl("apply", "--filename=-", text=json.dumps(Release().one("ServiceAccount")))
        yield server


def as_pods(release):
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": role}, "spec": pod["spec"]}
        for role, pod in release.pods.items()
    ]


@pytest.mark.parametrize(
    "values",
    [
        *({"tpu": tpu} for tpu in ("v5e:1x1", "v5e:4x4", "v5p:2x2x1", "v5p:4x4x4", "v6e:2x4", "v7x:2x2x1")),
        {"tpu": "v6e:4x4", **EVERY_OPTION},
        {"tpu": "v7x:2x2x2", "cache": {"claim": "programs"}, "tokens": {"secret": "mine"}},
        {"tpu": "", "cpuHosts": 2, **WEIGHTS},
    ],
    ids=lambda values: values["tpu"] or "cpu",
)
def test_every_object_is_valid_and_every_pod_meets_the_restricted_standard(server, values):
    release = Release(**values)
    assert server.validate([*release.objects, *as_pods(release)]) == ""


def test_the_server_does_catch_mistakes(server):
    release = Release(head={"securityContext": {"allowPrivilegeEscalation": True}})
    release.slices["numberOfHosts"] = 4
    release.container("host")["volumeMounts"][0]["name"] = "missing"

    complaints = server.validate([release.one("RayCluster"), *as_pods(release)])

    for words in ("strict decoding error", "numberOfHosts", 'Not found: "missing"', "violates PodSecurity"):
        assert words in complaints


def test_an_upgrade_keeps_the_secrets_and_refuses_to_leave_the_hosts_behind(server):
    installed = server.helm("install", "blue")
    assert "blue-replicas.default.svc:50051" in installed.stdout, installed.stderr
    tokens = server.get("secret/blue-tokens")["data"]
    assert len(set(tokens.values())) == 3
    certificate = server.get("secret/blue-tls")["data"]

    upgraded = server.helm("upgrade", "blue", model="other/model", replicas=2, extraArgs=["--quantize=fp8"])
    assert upgraded.returncode == 0, upgraded.stderr
    assert server.get("secret/blue-tokens")["data"] == tokens
    assert server.get("secret/blue-tls")["data"] == certificate
    assert server.get("raycluster/blue-ray")["spec"]["workerGroupSpecs"][0]["replicas"] == 2

    new = {"image": "example.invalid/moe-cluster:2"}
    assert "install a second release" in server.helm("upgrade", "blue", **new).stderr
    second = server.helm("install", "green", **new, tokens={"secret": "blue-tokens"})
    assert second.returncode == 0, second.stderr
    volumes = server.get("deployment/green")["spec"]["template"]["spec"]["volumes"]
    assert [volume["secret"]["secretName"] for volume in volumes if "secret" in volume] == ["blue-tls"]
    subprocess.run(["helm", "uninstall", "blue", f"--kubeconfig={server.folder}/config"], check=True)
    assert server.get("secret/blue-tokens")["data"] == tokens
    assert server.get("secret/blue-tls")["data"] == certificate
