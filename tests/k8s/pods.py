"""Runs a release's pods as they were rendered, each on a node of a private network.

This stands in for the kubelet, KubeRay, the TPU webhook and GKE's device plugin, and adds only what they would.
"""

import base64
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.k8s.chart import ROOT
from tests.service import wait_until

# The image: this machine's system folders, this Python and this checkout. A pod sees no other part of the disk.
SYSTEM = [path for path in map(Path, ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr")) if path.exists()]
SOFTWARE = sorted({Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), ROOT})
IMAGE_ENV = {
    "PATH": f"{Path(sys.prefix).resolve()}/bin:/usr/bin:/bin:/usr/sbin",
    "PYTHONPATH": str(ROOT),
    "PYTHONUNBUFFERED": "1",
}


def expand(text, env):
    """As Kubernetes does in commands and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: env.get(found[1], found[0]) if found[1] else "$", text)


class Pod:
    def __init__(self, cluster, role, node, added_env):
        self.cluster, self.node = cluster, node
        self.spec, self.container = cluster.release.pods[role]["spec"], cluster.release.container(role)
        self.folder = cluster.folder / "pods" / node.name
        self.root = self.folder / "root"
        self.root.mkdir(parents=True)
        self._mount_all()
        for setting in self.spec["securityContext"]["sysctls"]:
            node.run("sh", "-c", f"echo {setting['value']} >/proc/sys/{setting['name'].replace('.', '/')}")

        self.env = IMAGE_ENV | added_env
        for variable in self.container["env"]:
            self.env[variable["name"]] = self._value(variable)
        self.start()

    def start(self):
        """Its container."""
        user = self.spec["securityContext"]
        enter = ["chroot", f"--userspec={user['runAsUser']}:{user['runAsGroup']}", "--groups=", self.root]
        command = [expand(word, self.env) for word in self.container["command"] + self.container["args"]]
        with (self.folder / "log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self.process = self.node.start(*enter, *command, env=self.env, **streams)

    def passes(self, *probes):
        """All of them, asked from another node as the kubelet would."""
        found = [self.container[f"{probe}Probe"] for probe in probes]
        return self.cluster.visit("probe", host=self.node.ip, probes=found)

    def wait_for(self, probe):
        def passes():
            assert self.process.poll() is None, f"{self.node.name} ended"
            return self.cluster.visit("probe", host=self.node.ip, probes=[self.container[f"{probe}Probe"]], patience=5)

        wait_until(passes, 300)

    def terminate(self):
        """Returns the exit status, which must come within the grace period."""
        notice = self.container["lifecycle"]["preStop"]["sleep"]["seconds"]
        time.sleep(notice)
        self.node.signal(self.process, signal.SIGTERM)
        status = self.process.wait(self.spec["terminationGracePeriodSeconds"] - notice)
        self.node.close()
        return status

    def _value(self, variable):
        match variable:
            case {"value": value}:
                return expand(value, self.env)
            case {"valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}:
                return self.node.ip
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return self.cluster.secrets[name][key]
        raise NotImplementedError(variable)

    def _mount_all(self):
        """The root belongs to root, so that the pod's user can write to its volumes alone."""
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        mounts = [(path, path, "rbind") for path in (*SYSTEM, "/dev", "/proc", "/sys")]
        for mount in self.container["volumeMounts"]:
            options = "bind,ro" if mount.get("readOnly") else "bind"
            mounts.append((self._source(volumes[mount["name"]]), mount["mountPath"], options))
        mounts += [(path, path, "bind,ro") for path in SOFTWARE]
        for source, target, options in mounts:
            self.node.run("mount", "--mkdir", "--options", options, source, f"{self.root}{target}")

    def _source(self, volume):
        match volume:
            case {"csi": {"volumeAttributes": {"bucketName": name}}} | {"persistentVolumeClaim": {"claimName": name}}:
                return self.cluster.bucket(name)
            case {"emptyDir": _}:
                (folder := self.folder / volume["name"]).mkdir()
                folder.chmod(0o777)
                return folder
            case {"secret": {"secretName": name, "defaultMode": mode}}:
                (folder := self.folder / volume["name"]).mkdir()
                for key, text in self.cluster.secrets[name].items():
                    (folder / key).write_text(text)
                    (folder / key).chmod(mode)
                    os.chown(folder / key, 0, self.spec["securityContext"]["fsGroup"])
                return folder
        raise NotImplementedError(volume)


class Cluster:
    def __init__(self, release, network, folder):
        self.release, self.network, self.folder = release, network, folder
        self.secrets = {
            secret["metadata"]["name"]: {key: base64.b64decode(text).decode() for key, text in secret["data"].items()}
            for secret in release.all("Secret")
        }
        self.visitor = network.add_node("visitor")  # outside the release: the kubelet, or a client

    def bucket(self, name):
        (folder := self.folder / "buckets" / name).mkdir(parents=True, exist_ok=True)
        folder.chmod(0o777)
        return folder

    def add_head(self):
        cluster = self.release.one("RayCluster")["metadata"]["name"]
        return Pod(self, "head", self._add_node("head", f"{cluster}-head-svc.default.svc"), {})

    def add_slice(self, kind, index=0):
        """`kind` is GKE's name for the slice, as v6e-16."""
        group, selector = self.release.slices, self.release.pods["host"]["spec"]["nodeSelector"]
        added = {
            "TPU_ACCELERATOR_TYPE": kind,
            "TPU_TOPOLOGY": selector["cloud.google.com/gke-tpu-topology"],
            "TPU_NAME": f"{group['groupName']}-{index}",
            "TPU_SKIP_MDS_QUERY": "true",
        }
        return [
            Pod(self, "host", self._add_node("host"), added | {"TPU_WORKER_ID": str(worker)})
            for worker in range(group["numOfHosts"])
        ]

    def add_cpu_host(self):
        return Pod(self, "host", self._add_node("host"), {})

    def add_front_end(self):
        names = [f"{service['metadata']['name']}.default.svc" for service in self.release.all("Service")]
        return Pod(self, "front-end", self._add_node("front-end", *names), {})

    def visit(self, errand, **arguments):
        """Runs a function of visitor.py on the visitor's node."""
        return json.loads(self.visitor.run(*self._command(errand, arguments), cwd=ROOT, timeout=300))

    def start_visit(self, errand, **arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return self.visitor.start(*self._command(errand, arguments), cwd=ROOT, **pipes)

    def logs(self):
        return "\n".join(f"== {log.parent.name}\n{log.read_text()[-4000:]}" for log in self.folder.glob("pods/*/log"))

    def _add_node(self, role, *names):
        return self.network.add_node(f"{role}-{len(self.network.nodes)}", *names)

    def _command(self, errand, arguments):
        return sys.executable, "-m", "tests.k8s.visitor", errand, json.dumps(arguments)
