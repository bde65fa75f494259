"""Serve an OpenAI-compatible chat endpoint, with attention in transformers and the experts on a cluster."""

import argparse
import logging
from contextlib import ExitStack

from moe_cluster.cli.connect import add_client_flags, client_options
from moe_cluster.cli.flags import add_settings, parsed_by, whole_number
from moe_cluster.client import Client
from moe_cluster.errors import ConfigError, needs_extra
from moe_cluster.monitoring.logs import start_logging
from moe_cluster.service import serve, values
from moe_cluster.service.config_file import make_config
from moe_cluster.serving.process import tune_process
from moe_cluster.transport.credentials import tokens_from

log = logging.getLogger(__name__)

CHAT_TOKEN_VARIABLE = "MOE_CLUSTER_CHAT_TOKEN"
_PROBE_SECONDS = 3.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder")
    add("--address", metavar="HOST:PORT", help="a running service; default: start one")
    add("--config", metavar="FILE", help="`serve`'s settings, for the service that is started")
    add("--port", type=parsed_by(values.port), default=8000, metavar="P", help="0: any free one (%(default)s)")
    add("--listen", type=parsed_by(values.ip_address), default="127.0.0.1", metavar="IP", help="(%(default)s)")
    add("--chat-token-file", metavar="FILE", help=f"the API keys that chats need; default: ${CHAT_TOKEN_VARIABLE}")
    add("--insecure", action="store_true", help="beyond loopback: use plain HTTP, and need no token")
    add("--cache-tokens", type=whole_number(64), default=16384, metavar="N", help="of all chats together (%(default)s)")
    add_settings(parser, ("revision", "adapter", "ignore_setting"))
    add_client_flags(parser)


def run(options: argparse.Namespace) -> None:
    if options.address and options.config:
        raise ConfigError("--config is for the service that chat-server starts: leave it out, or --address")
    tokens = tokens_from(options.chat_token_file, CHAT_TOKEN_VARIABLE)
    is_guarded = not (values.is_loopback(options.listen) or options.insecure)
    if is_guarded and not tokens:
        remedy = f"set {CHAT_TOKEN_VARIABLE} or --chat-token-file, or add --insecure to allow it"
        raise ConfigError(f"on {options.listen} anyone who reaches the port could chat: {remedy}")
    values.require_free_port(options.listen, options.port, "--port")
    with needs_extra("chat"):
        import openai  # noqa: F401  Without it, transformers' handlers fail with a NameError.

        from moe_cluster.integrations.chat.engine import Checkpoint
        from moe_cluster.integrations.chat.server import ChatServer
        from moe_cluster.service.certificate import authority_file, own_certificate

    start_logging()
    tls = own_certificate(options.listen) if is_guarded else None
    if tls:
        log.info("chats use HTTPS: give clients %s to trust, as SSL_CERT_FILE", authority_file())
    access = client_options(options)
    # The engine must load what the service does, whether a flag names that or the file.
    given = {"model": options.model, "revision": options.revision, "adapter": options.adapter, "port": 0}
    config = make_config(given | {"ignore_setting": options.ignore_setting}, options.config)
    with ExitStack() as stack:
        address = options.address
        if not address:
            service = stack.enter_context(serve(config))
            address, access["tls"] = service.address, service.tls or access["tls"]
        experts, probe = (stack.enter_context(Client(address, **access)) for _ in range(2))
        probe.describe()  # A wrong address is reported at once.
        experts.retries = True  # Chats wait for a service that restarts.
        probe.timeout = _PROBE_SECONDS
        checkpoint = Checkpoint(config.model, config.revision, config.adapter)
        server = ChatServer(checkpoint, experts, probe, options.cache_tokens, tokens)
        tune_process()
        server.run(options.listen, options.port, tls)
