"""Granite in transformers, with a slow network before its experts. `python -m benchmarks.engines.waiting`

The network is a relay on loopback that holds every byte back for half a round trip. It carries gRPC, since the direct
transport would go round it. Each figure is compared with the same relay when it holds nothing back.
"""

import queue
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import torch

from benchmarks.service.rig import service
from benchmarks.timing import GRANITE, Seconds, medians, print_table
from moe_cluster import Client
from moe_cluster.integrations.transformers import from_pretrained, load_tokenizer

ROUND_TRIP, NEW_TOKENS, GUESSES = 2e-3, 32, 10
REPEATING = (
    "The first rule of the harbour is that every boat must show a green light at night, and ring its bell in fog. " * 3
)


class Relay:
    def __init__(self, address: str) -> None:
        self.round_trip = 0.0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._start(self._accept, int(address.rpartition(":")[2]))

    def _start(self, work: Any, *arguments: Any) -> None:
        threading.Thread(target=work, args=arguments, daemon=True).start()

    def _accept(self, port: int) -> None:
        while True:
            ends = self._listener.accept()[0], socket.create_connection(("127.0.0.1", port))
            for source, target in ends, ends[::-1]:
                target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line: queue.SimpleQueue[tuple[float, bytes]] = queue.SimpleQueue()
                self._start(self._read, source, line)
                self._start(self._write, target, line)

    def _read(self, source: socket.socket, line: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 20):
                line.put((time.perf_counter() + self.round_trip / 2, data))

    def _write(self, target: socket.socket, line: queue.SimpleQueue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while True:
                due, data = line.get()
                time.sleep(max(0, due - time.perf_counter()))
                target.sendall(data)


class Clock:
    """A streamer that notes when the first new token came, so that the prompt's time is left out."""

    def __init__(self) -> None:
        self.marks: list[tuple[float, int]] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.marks.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass

    @property
    def seconds_a_token(self) -> Seconds:
        return Seconds((self.marks[-1][0] - self.marks[1][0]) / sum(count for _, count in self.marks[2:]))


def main() -> None:
    prompt = load_tokenizer(GRANITE)(REPEATING.strip(), return_tensors="pt").input_ids
    with service(GRANITE, max_batch_tokens=128) as address:
        relay = Relay(address)
        client = Client(relay.address, transport="grpc")
        remote, half = from_pretrained(GRANITE, client), from_pretrained(GRANITE, client, keep_layers=range(12))

        def decoding(model: Any, round_trip: float, **options: Any) -> Any:
            def run(_: int) -> Seconds:
                relay.round_trip, clock = round_trip, Clock()
                model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False, streamer=clock, **options)
                return clock.seconds_a_token

            return run

        ways = {
            "every layer remote": (remote, {}),
            "half of the layers kept": (half, {}),
            f"every layer remote, {GUESSES} tokens guessed by n-grams": (remote, {"prompt_lookup_num_tokens": GUESSES}),
        }
        rivals = {
            f"{name} {trip}": decoding(model, trip, **own)
            for name, (model, own) in ways.items()
            for trip in (0, ROUND_TRIP)
        }
        seconds = medians(rivals, calls=1, rounds=5)
    times = {name: [1e3 * seconds[f"{name} {trip}"] for trip in (0, ROUND_TRIP)] for name in ways}
    near, far = next(iter(times.values()))
    table = [
        [
            name,
            f"{own_near:.0f}",
            f"{own_far:.0f} ({far / own_far:.2f}x)",
            f"{own_far - own_near:.0f} ({(own_far - own_near) / (far - near):.0%})",
        ]
        for name, (own_near, own_far) in times.items()
    ]
    print_table(["ms for a token", "No delay", f"A trip of {1e3 * ROUND_TRIP:g} ms (speed)", "Added"], table)


if __name__ == "__main__":
    main()
