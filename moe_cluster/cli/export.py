"""Write a checkpoint without its routed experts, for engines, or with its experts quantised."""

import argparse
from pathlib import Path

from moe_cluster.cli.flags import add_settings, layer_list
from moe_cluster.errors import ConfigError, needs_extra
from moe_cluster.service.config import FLAGS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=FLAGS["model"].help)
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty one")
    parser.add_argument("--without-experts", action="store_true", help="all that transformers or vLLM keeps")
    parser.add_argument(
        "--keep-layers", type=layer_list, default=(), metavar="LIST", help="whose experts the engine keeps"
    )
    add_settings(parser, ("quantize", "revision", "ignore_setting"))


def run(options: argparse.Namespace) -> None:
    if options.without_experts == bool(options.quantize):
        raise ConfigError("give either --without-experts or --quantize FORMAT")
    if options.keep_layers and options.quantize:
        raise ConfigError("--keep-layers goes with --without-experts")
    if "://" in options.folder:
        raise ConfigError(f"{options.folder} is not a folder on this machine; export to one, and then upload it")
    with needs_extra("local"):
        from moe_cluster.checkpoint import ModelOptions, export, open_model
        from moe_cluster.checkpoint.drafts import new_folder

    folder, ignored = Path(options.folder).expanduser(), tuple(options.ignore_setting or ())
    how = ModelOptions(quantize=options.quantize, revision=options.revision, ignored_settings=ignored)
    with new_folder(folder) as draft:
        model = open_model(options.model, how)
        if options.quantize:
            export.write_quantised(model, draft)
        else:
            export.write_without_experts(model, draft, keep_layers=options.keep_layers)
    size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    print(f"wrote {size / 2**20:,.1f} MiB to {folder}")
