"""Answer a prompt, with attention in transformers and the experts on a cluster."""

import argparse
import os
import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.cli.flags import add_settings, whole_number
from moe_cluster.client import Client
from moe_cluster.errors import ConfigError, needs_extra
from moe_cluster.service import ServiceConfig, serve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("prompt", metavar="PROMPT")
    add("--address", metavar="HOST:PORT", help="a running service; default: start one for this answer")
    add("--hosts", type=whole_number(1), metavar="N", help="of the service that is started; default: 2")
    add("--max-new-tokens", type=whole_number(1), default=128, metavar="N", help="(%(default)s)")
    add_settings(parser, ("adapter", "ignore_setting"))
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    if options.address and options.hosts:
        raise ConfigError("--hosts is for the service that generate starts: leave it out, or --address")
    if not options.prompt:
        raise ConfigError("the prompt is empty")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's idle threads would spin on the hosts' cores
    with needs_extra("transformers"):
        from moe_cluster.integrations.transformers import check_now, from_pretrained, load_tokenizer

    access = client_options(options)
    config = ServiceConfig(options.model, hosts=options.hosts or 2, exchange="all_to_all", max_batch_tokens=128, port=0)
    config = replace(config, adapter=options.adapter, ignore_setting=options.ignore_setting)
    with ExitStack() as stack:
        address = options.address or stack.enter_context(serve(config)).address
        client = stack.enter_context(Client(address, **access))
        client.describe()
        client.retries = True  # now that the address is known to be right
        model = from_pretrained(options.model, client, adapter=options.adapter)
        check_now(model)
        _answer(model, load_tokenizer(options.model), options)
        if dashboard := client.status()["dashboard"]:
            print(
                f"Ray dashboard: {dashboard}{'' if options.address else ' (it ends with this command)'}",
                file=sys.stderr,
            )


def _answer(model: Any, tokenizer: Any, options: argparse.Namespace) -> None:
    from transformers import TextStreamer

    times: list[float] = []  # of the prompt, then of each new token

    class TimedStreamer(TextStreamer):
        def put(self, value: Any) -> None:
            times.append(time.perf_counter())
            super().put(value)

    if tokenizer.chat_template:
        turn = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    streamer = TimedStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    model.generate(**inputs, max_new_tokens=options.max_new_tokens, streamer=streamer)
    report = (
        f"\n{inputs['input_ids'].shape[1]} prompt tokens in {times[1] - times[0]:.2f} s; {len(times) - 1} new tokens"
    )
    rate = f" at {(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s" if len(times) > 2 else ""
    print(report + rate, file=sys.stderr)
