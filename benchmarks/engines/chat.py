"""Granite through `chat-server`: one chat, and many at once. `python -m benchmarks.engines.chat`"""

import argparse
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai

from benchmarks.service.rig import service
from benchmarks.timing import GRANITE, print_table

CHATS, NEW_TOKENS = (1, 4, 16), 96
_SUBJECTS = ["rivers", "bread", "chess", "glaciers", "bees", "jazz", "bridges", "tea"]
_SUBJECTS += ["comets", "maps", "coral", "trains", "ink", "deserts", "clocks", "wool"]


def run(api: openai.OpenAI, subjects: list[str]) -> tuple[float, float]:
    """Tokens a second of all chats together, prompts included, and the longest wait for a first word."""
    began = time.perf_counter()

    def chat(subject: str) -> tuple[int, float]:
        messages = [{"role": "user", "content": f"Write a long essay about {subject}."}]
        options = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream_options": {"include_usage": True}}
        first = 0.0
        for chunk in api.chat.completions.create(model=GRANITE, messages=messages, stream=True, **options):  # type: ignore[call-overload]
            if not first and chunk.choices and chunk.choices[0].delta.content:
                first = time.perf_counter() - began
        return chunk.usage.completion_tokens, first

    with ThreadPoolExecutor(len(subjects)) as pool:
        tokens, waits = zip(*pool.map(chat, subjects), strict=True)
    return sum(tokens) / (time.perf_counter() - began), max(waits)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.engines.chat", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    api = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with service(GRANITE, max_batch_tokens=512) as address:
        command = [sys.executable, "-m", "moe_cluster", "chat-server", GRANITE, "--address", address]
        with subprocess.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL) as server:
            try:
                while server.poll() is None:
                    with suppress(openai.APIConnectionError):
                        run(api, ["soup"])
                        break
                    time.sleep(0.5)
                # Each round has other prompts, or it would find them in the cache.
                turns = [
                    [run(api, [f"{one} in {1900 + 20 * turn + count}" for one in _SUBJECTS[:count]]) for count in CHATS]
                    for turn in range(rounds)
                ]
            finally:
                server.terminate()
    results = [[statistics.median(own) for own in zip(*runs, strict=True)] for runs in zip(*turns, strict=True)]
    table = [
        [str(count), f"{rate:.1f} ({rate / results[0][0]:.1f}x)", f"{wait:.1f}"]
        for count, (rate, wait) in zip(CHATS, results, strict=True)
    ]
    print_table(["Chats at once", "Tokens a second, in all", "Longest wait for a first word, s"], table)


if __name__ == "__main__":
    main()
