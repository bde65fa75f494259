"""Serve an OpenAI-compatible chat endpoint, with attention in transformers and the experts on a cluster."""

import argparse
import importlib
from contextlib import ExitStack

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.cli.flags import add_settings, parsed_by
from moe_cluster.client import Client
from moe_cluster.errors import ClusterError, ConfigError, needs_extra, one_line
from moe_cluster.service import serve, values
from moe_cluster.service.config_file import make_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("--address", metavar="HOST:PORT", help="a running service; default: start one")
    add("--config", metavar="FILE", help="`serve`'s settings, for the service that is started")
    add("--port", type=parsed_by(values.port), default=8000, metavar="P", help="0: any free one (%(default)s)")
    add("--listen", type=parsed_by(values.ip_address), default="127.0.0.1", metavar="IP", help="(%(default)s)")
    add("--insecure", action="store_true", help="let anyone who can reach the port chat; it has no token")
    add_settings(parser, ("revision", "adapter"))
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    if options.address and options.config:
        raise ConfigError("--config is for the service that chat-server starts: leave it out, or --address")
    if not (values.is_loopback(options.listen) or options.insecure):
        raise ConfigError(f"on {options.listen} anyone who reaches the port could chat: add --insecure to allow it")
    values.require_free_port(options.listen, options.port, "--port")
    with needs_extra("chat"):
        for package in ("fastapi", "openai", "uvicorn"):
            importlib.import_module(package)
        from moe_cluster.integrations.chat import ChatModel, ChatServer, ExpertsLoader

    access = client_options(options)
    # The engine must load what the service does, whether a flag names that or the file.
    given = {"model": options.model, "revision": options.revision, "adapter": options.adapter, "port": 0}
    config = make_config(given, options.config)
    with ExitStack() as stack:
        address = options.address
        if not address:
            service = stack.enter_context(serve(config))
            address, access["tls"] = service.address, service.tls or access["tls"]
        with Client(address, **access) as client:
            client.describe()  # A wrong address is reported at once. Later calls wait for a service that restarts.
        loader = ExpertsLoader(
            ChatModel(config.model, config.revision, config.adapter), address, {**access, "retries": True}
        )
        try:
            ChatServer(options.model, loader, host=options.listen, port=options.port)
        except (OSError, RuntimeError, ValueError) as error:
            raise ClusterError(f"transformers' server stopped: {one_line(error)}") from None
