"""Parses the command line, runs a command, and turns our errors into one line."""

import argparse
import os
import sys
from importlib.metadata import version

from moe_cluster.cli import bench, chat_server, export, generate, plan, profile, rebalance, serve, status, update
from moe_cluster.errors import Error, naming_exhaustion
from moe_cluster.monitoring.logs import start_logging

COMMANDS = {
    "serve": serve,
    "generate": generate,
    "chat-server": chat_server,
    "status": status,
    "rebalance": rebalance,
    "update": update,
    "bench": bench,
    "profile": profile,
    "plan": plan,
    "export": export,
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("moe-cluster", description="Serves Mixture-of-Experts layers over gRPC.")
    parser.add_argument("--version", action="version", version=version("moe-cluster"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        module.add_arguments(
            commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        )
    return parser


def parse(arguments: list[str]) -> argparse.Namespace:
    return make_parser().parse_args(arguments)


def main() -> None:
    start_logging()
    try:
        options = parse(sys.argv[1:])
        with naming_exhaustion():
            COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except Error as error:
        sys.exit(f"moe-cluster: {error}")
    except BrokenPipeError:  # as into `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)
