"""A small model, and clients that check every answer against transformers' own block."""

import itertools
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

from moe_cluster import Client, Error, Receipt
from moe_cluster.checkpoint import Model, open_model
from moe_cluster.spec import Choices

_HIDDEN, _ROWS, _LAYERS = 64, 512, 2
_TOLERANCE = 1e-4  # of a row's length, in float32
_LATE_SECONDS = 1.0  # past its deadline, on a machine that the whole cluster shares


class Reference:
    """Two sets of weights, between which the service is updated."""

    def __init__(self, folder: Path) -> None:
        sizes = {"hidden_size": _HIDDEN, "intermediate_size": 32, "num_attention_heads": 4, "vocab_size": 64}
        config = transformers.OlmoeConfig(
            num_hidden_layers=_LAYERS,
            num_experts=8,
            num_experts_per_tok=2,
            eos_token_id=2,
            initializer_range=0.15,
            **sizes,
        )
        torch.manual_seed(0)
        x = torch.randn(1, _ROWS, _HIDDEN)
        self.x, self.folders = x[0].numpy(), [folder / "one", folder / "other"]
        self.y: list[list[np.ndarray]] = []  # by folder and layer
        for own in self.folders:
            (model := transformers.OlmoeForCausalLM(config).eval()).save_pretrained(own)
            with torch.no_grad():
                self.y.append([layer.mlp(x)[0].numpy() for layer in model.model.layers])
        self.versions = [_as_served(own) for own in self.folders]
        self.by_digest = {
            version.digest(layer): (number, self.y[number][layer])
            for number, version in enumerate(self.versions)
            for layer in range(_LAYERS)
        }


def _as_served(folder: Path) -> Model:
    model = open_model(str(folder))
    return model.as_read({layer: model.read_hashes(layer) for layer in model.specs}, Choices())


class Clients:
    """Threads that share the clients, and make passes: half by `forward`, and half by `submit`. Use it in a `with`."""

    def __init__(self, clients: list[Client], reference: Reference, timeouts: list[float]) -> None:
        self.counts: Counter[str] = Counter()
        self.longest = 0.0
        self._reference = reference
        self._stop, self._lock = threading.Event(), threading.Lock()
        ways = itertools.product(clients, (False, True), timeouts)
        self._threads = [threading.Thread(target=self._run, args=(n, *way), daemon=True) for n, way in enumerate(ways)]

    def __enter__(self) -> "Clients":
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, seed: int, client: Client, streamed: bool, timeout: float) -> None:
        rng = np.random.default_rng(seed)
        while not self._stop.wait(rng.exponential(0.06)):
            rows, versions = rng.integers(_ROWS, size=rng.choice([1, 3, 16, 40])), set[int]()
            for layer in range(_LAYERS):
                started = time.monotonic()
                try:
                    version, outcome = self._call(client, streamed, layer, rows, timeout)
                    versions.add(version)
                except Exception as error:
                    outcome = error.code if isinstance(error, Error) else repr(error)
                seconds = time.monotonic() - started
                with self._lock:
                    self.counts.update([outcome, *["late"] * (seconds > timeout + _LATE_SECONDS)])
                    self.counts.update(["of a mixed pass"] * (len(versions) > 1))
                    self.longest = max(self.longest, seconds)
                if outcome != "right":
                    break

    def _call(self, client: Client, streamed: bool, layer: int, rows: np.ndarray, timeout: float) -> tuple[int, str]:
        """Returns the version that answered, and the outcome."""
        x, receipts = self._reference.x[rows], list[Receipt]()
        y = (
            client.submit(layer, x, timeout=timeout, on_reply=receipts.append).result()
            if streamed
            else client.forward(layer, x, timeout=timeout, on_reply=receipts.append)
        )
        version, expected = self._reference.by_digest[receipts[0].weights_digest]
        errors = np.linalg.norm(y - expected[rows], axis=1) / np.linalg.norm(expected[rows], axis=1)
        return version, "right" if (errors < _TOLERANCE).all() else "wrong"
