"""What a real service meets on a real machine: frozen hosts, idle connections, damaged caches and killed starts."""

import json
import os
import re
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import openai
import psutil
import pytest

from benchmarks.network import Network, unavailable
from moe_cluster import serve
from moe_cluster.actors.cluster import claim_folder
from moe_cluster.transport.capacity import raise_file_limit
from tests.checkpoints import write_tiny, write_tokenizer
from tests.service import COMMAND, Service, free_ports, wait_until


@pytest.mark.slow
def test_a_frozen_host_is_named_and_idle_connections_do_not_stop_a_restart(tiny):
    raise_file_limit()
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > 2500
    flags = "--hosts", 2, "--layers", 1, "--exchange", "gather", "--direct-port", (direct := free_ports(1)[0])
    with Service(tiny.folder, *flags, command=["prlimit", "--nofile=1024", *COMMAND]) as service, ExitStack() as stack:
        tiny.check(service.client, 5)
        (host := psutil.Process(service.replica()["hosts"][1]["pid"])).suspend()
        answer = service.client.submit(1, tiny.rows(5))
        time.sleep(3)
        host.resume()
        answer.result()
        slowest = wait_until(lambda: service.client.status()["slowest"], 20)[0]
        assert slowest["seconds"] > 2.5 and slowest["late_hosts"][-1].endswith("rank1")
        assert (
            len(re.findall(r"^[\d-]+ [\d:,]+ WARNING slow \w+ \d+ .* layer 1, .*late: \S*rank1$", service.log, re.M))
            == 1
        )

        ports = [int(service.address.rpartition(":")[2]), direct] * 1200
        idle = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for port in ports]
        assert psutil.Process(service.process.pid).num_fds() < 700
        host.kill()
        service.wait_for_generation(2)
        tiny.check(service.client, 5)
        for connection in idle:
            connection.settimeout(30)
            while connection.recv(4096):
                pass
    assert not re.search("[\x1b\r]|Gloo|Traceback", service.log)


def test_a_start_removes_the_folders_of_dead_clusters_and_no_others(tmp_path):
    claim = (
        "import sys, pathlib; from moe_cluster.actors.cluster import claim_folder as c; c(pathlib.Path(sys.argv[1]))"
    )
    alive, lock = claim_folder(tmp_path)
    subprocess.run([sys.executable, "-c", claim, tmp_path], check=True)
    (dead,) = set(tmp_path.iterdir()) - {alive}
    (users := tmp_path / "moe-model").mkdir()
    (link := tmp_path / "moe-link").symlink_to(dead.rename(tmp_path / "elsewhere"))
    subprocess.run([sys.executable, "-c", claim, tmp_path], check=True)

    new, other_lock = claim_folder(tmp_path)

    assert set(tmp_path.iterdir()) == {alive, users, link, tmp_path / "elsewhere", new}
    os.close(lock), os.close(other_lock)


COMPILE = """
import json, sys, jax
from moe_cluster.actors import gang_spec, jax_group
counter = jax_group.CompileCounter()
jax_group.join(gang_spec.Group("", 1, "cpu", 1, sys.argv[1], 10), 0, "127.0.0.1")
def counts(damage=None):
    for entry in __import__("pathlib").Path(sys.argv[1]).glob("programs/*-cache") if damage else ():
        entry.write_bytes(entry.read_bytes()[damage])
    jax.clear_caches()
    jax.jit(jax.numpy.sin).lower(1.0).compile()
    return counter.compiles, counter.cache_hits
print(json.dumps([counts(), counts(), counts(slice(99)), counts(), counts(slice(0)), counts()]))
"""


@pytest.mark.parametrize(("cache", "hits"), [("true", [0, 1, 1, 2, 2, 3]), ("false", [0] * 6)])
def test_a_truncated_program_is_replaced_and_compiles_count_without_a_cache(cache, hits, tmp_path):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": cache}
    counts = json.loads(subprocess.check_output([sys.executable, "-c", COMPILE, tmp_path], env=environment))
    assert counts == [[compiles, own] for compiles, own in enumerate(hits, start=1)]


CALL = """
import time, moe_cluster
with moe_cluster.Client("experts:50051", timeout=120) as client:
    print(flush=True)
    client.describe()
    print(time.monotonic())
"""
LISTEN = """
import sys
from tests.serving.conftest import Front, Ports
Front(ports=Ports("0.0.0.0", 50051))
print(flush=True)
sys.stdin.read()
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_client_finds_a_name_that_is_back_after_a_long_absence():
    """gRPC's own look-ups would come after about 43 s and 70 s."""
    if reason := unavailable():
        pytest.skip(reason)
    with Network() as network:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        client = network.add_node("client").start(sys.executable, "-c", CALL, **pipes)
        client.stdout.readline()
        time.sleep(50)
        (server := network.add_node("server", "experts").start(sys.executable, "-c", LISTEN, **pipes)).stdout.readline()
        back = time.monotonic()
        assert float(client.stdout.readline()) - back < 6
        assert server.poll() is None


@pytest.mark.slow
def test_the_openai_client_chats_twice_at_once_and_across_a_restart_of_the_service(tmp_path):
    write_tiny("qwen3_moe", model := tmp_path / "model")
    write_tokenizer(model)
    (model / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }} {% endfor %}")
    experts, port = free_ports(2)
    settings = {"port": experts, "dashboard": False, "max_batch_tokens": 8, "cache_dir": tmp_path / "cache"}
    command = [*COMMAND, "chat-server", model, "--address", f"127.0.0.1:{experts}", "--port", str(port)]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)

    def chat(text, **options):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(
            model=str(model), messages=messages, max_tokens=12, temperature=0, **options
        )

    def listening():
        assert server.poll() is None
        return [one.laddr for one in psutil.Process(server.pid).net_connections() if one.status == "LISTEN"]

    with ExitStack() as stack:
        service = stack.enter_context(serve(model, **settings))
        server = stack.enter_context(subprocess.Popen(command))
        stack.callback(server.terminate)
        assert wait_until(listening) == [("127.0.0.1", port)]
        texts = "w5 w6 w7", "w20 w9"
        alone = [chat(text).choices[0].message.content for text in texts]
        streams = [chat(text, stream=True) for text in texts]
        pieces = [
            [piece for chunk in stream if chunk.choices and (piece := chunk.choices[0].delta.content)]
            for stream in streams
        ]
        assert min(map(len, pieces)) > 1 and alone[0] != alone[1]
        assert ["".join(own).strip() for own in pieces] == [text.strip() for text in alone]

        service.stop()
        waiting = chat(texts[0], stream=True)
        stack.enter_context(serve(model, **settings))
        assert "".join(chunk.choices[0].delta.content or "" for chunk in waiting if chunk.choices) == "".join(pieces[0])


def test_a_chat_server_beyond_loopback_must_be_asked_for():
    result = subprocess.run([*COMMAND, "chat-server", "model", "--listen", "0.0.0.0"], capture_output=True, text=True)
    assert result.returncode == 1 and "--insecure" in result.stderr
