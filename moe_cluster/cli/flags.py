"""Makes flags out of a service's settings, and out of the parsers of values."""

import argparse
from collections.abc import Callable, Iterable
from typing import TypeVar

from moe_cluster import spec
from moe_cluster.errors import ConfigError
from moe_cluster.service import values
from moe_cluster.service.config import DEFAULTS, FLAGS

T = TypeVar("T")


def parsed_by(parse: Callable[[str], T]) -> Callable[[str], T]:
    """argparse hides the message of any error but its own."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def whole_number(least: int, most: float = float("inf")) -> Callable[[str], int]:
    return parsed_by(values.whole_number(least, most))


seconds, layer_list = parsed_by(values.seconds), parsed_by(spec.layer_list)


def add_settings(parser: argparse.ArgumentParser, names: Iterable[str], defaults: bool = True) -> None:
    """Adds a flag for each of these fields of `ServiceConfig`. Without `defaults`, one that is left out reads None."""
    flags = {name: FLAGS[name] for name in names}
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(f.group for f in flags.values())}
    for name, flag in flags.items():
        add, usual, spelling = groups[flag.group].add_argument, DEFAULTS[name], "--" + name.replace("_", "-")
        default = usual if defaults else None
        if isinstance(usual, bool):
            action = argparse.BooleanOptionalAction if usual else "store_true"
            add(spelling, action=action, default=default, help=flag.help)
        else:
            help = flag.help if usual is None else f"{flag.help} ({usual})".strip()
            how = "extend" if flag.parse is spec.key_list else "store"  # That flag may be repeated.
            add(spelling, action=how, type=parsed_by(flag.parse), default=default, metavar=flag.metavar, help=help)
