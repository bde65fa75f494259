import threading
from contextlib import ExitStack

import openai
import pytest
import torch

from moe_cluster import Client
from moe_cluster.integrations.chat.engine import Checkpoint
from moe_cluster.integrations.chat.server import ChatServer
from tests.checkpoints import write_tiny, write_tokenizer
from tests.service import Service, free_ports, wait_until


def write_chat_model(folder, seed=0):
    """Its answers never end by themselves. They begin after w4, and are parsed as those of a reasoning model are."""
    model = write_tiny("qwen3_moe", folder, seed=seed, eos_token_id=None, initializer_range=0.2)
    tokenizer = write_tokenizer(folder)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}w4"
    tokenizer.response_template = {"start_anchor": "w4", "fields": {"content": {"content": "text"}}}
    tokenizer.save_pretrained(folder)
    return model


class Running:
    """A chat server in this process, and OpenAI's client for it."""

    def __init__(self, folder, address, cache_tokens=1024, tokens=()):
        self.name, (port,) = str(folder), free_ports(1)
        self._clients = Client(address), Client(address, timeout=3, retries=False)
        self.server = ChatServer(Checkpoint(self.name, None, None), *self._clients, cache_tokens, tokens)
        self._thread = threading.Thread(target=self.server.run, args=("127.0.0.1", port))
        self._thread.start()
        wait_until(lambda: getattr(self.server, "server", None) and self.server.server.started, 30)
        self.url = f"http://127.0.0.1:{port}"
        self.api = openai.OpenAI(base_url=f"{self.url}/v1", api_key=next(iter(tokens), "none"), max_retries=0)

    def chat(self, text, **options):
        usual = {"model": self.name, "max_tokens": 10, "temperature": 0}
        return self.api.chat.completions.create(messages=[{"role": "user", "content": text}], **usual | options)

    def text(self, prompt, **options):
        answer = self.chat(prompt, **options)
        if options.get("stream"):
            return "".join(chunk.choices[0].delta.content or "" for chunk in answer if chunk.choices)
        return answer.choices[0].message.content

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.api.close()
        self.server.server.should_exit = True
        self._thread.join()
        for client in self._clients:
            client.close()


@pytest.fixture(scope="package", autouse=True)
def without_an_accelerator():
    """Other tests import torchax, which makes JAX torch's accelerator for the whole process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.accelerator.is_available", lambda: False)
        patch.setattr("torch.get_device_module", lambda *_: torch.cpu)
        patch.setattr(
            "transformers.generation.continuous_batching.input_outputs.get_available_devices", lambda: {"cpu"}
        )
        yield


@pytest.fixture(scope="package")
def first(tmp_path_factory):
    """A checkpoint's folder, and transformers' model."""
    return (folder := tmp_path_factory.mktemp("first")), write_chat_model(folder)


@pytest.fixture(scope="package")
def service(first):
    with Service(first[0], "--max-batch-tokens", 32) as service:
        yield service


@pytest.fixture
def start(first, service):
    with ExitStack() as stack:
        yield lambda folder=first[0], **options: stack.enter_context(Running(folder, service.address, **options))
