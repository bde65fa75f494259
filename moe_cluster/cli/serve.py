"""Serve a model's MoE layers over gRPC."""

import argparse
import sys

from moe_cluster.cli.flags import add_settings
from moe_cluster.errors import needs_extra
from moe_cluster.monitoring.logs import start_logging
from moe_cluster.service.config import FLAGS, ServiceConfig
from moe_cluster.service.config_file import make_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=FLAGS["model"].help)
    parser.add_argument("--config", metavar="FILE", help="YAML or JSON with any of these settings")
    add_settings(parser, [name for name in FLAGS if name != "model"], defaults=False)


def config_from(options: argparse.Namespace) -> ServiceConfig:
    return make_config({name: getattr(options, name) for name in FLAGS}, options.config)


def run(options: argparse.Namespace) -> None:
    config, out = config_from(options), sys.stdout
    start_logging(config.log_level)
    with needs_extra("server"):
        from moe_cluster.service import checks, launch

        launch.run(checks.check(config), lambda address: print(f"ready on {address}", file=out, flush=True))
