"""Describes the interface of whichever `moe_cluster` is imported, and finds what a later one has lost.

Run as a script, it prints that description. It must work on the released code too.
"""

import argparse
import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import yaml

import moe_cluster
from moe_cluster.cli.main import make_parser
from moe_cluster.wire import moe_pb2

# What README.md and docs/ show, under the module or class that they take it from.
MANUAL = {
    "": "AsyncClient Client ServiceConfig Tls load serve integrations.transformers.from_pretrained"
    " Error CancelledError CheckpointError ClusterError ConfigError DeadlineExceededError GradientError InternalError"
    " InvalidArgumentError PermissionDeniedError ResourceExhaustedError UnauthenticatedError UnavailableError"
    " WeightsChangedError",
    ".Client": "describe forward pin profile rebalance status submit update",
    ".AsyncClient": "describe forward pin rebalance status update",
    ".checkpoint": "Family Names open_model register_family",
    ".layer": "Choices Expert HostLayer TopK make_mesh make_plan moe shard_weights",
    ".spec": "Activation LayerSpec MeshRoles MeshShape Routing",
    ".integrations.torchax": "ShardedMoE ShardedMoE.forward ShardedMoE.routed StackedExperts StackedExperts.of_vllm"
    " place shard_model",
}
CHART = Path(moe_cluster.__file__).parents[1] / "k8s"


def python():
    paths = [f"moe_cluster{owner}.{name}" for owner, names in MANUAL.items() for name in names.split()]
    return {path: _describe(pkgutil.resolve_name(path)) for path in paths}


def _describe(thing):
    if inspect.isclass(thing) and issubclass(thing, moe_cluster.Error):
        return {"code": thing.code}
    return {"parameters": _parameters(thing), "awaited": inspect.iscoroutinefunction(thing)}


def _parameters(function):
    """In order: `name`, `name=default`, `*name`, `**name`, and `keyword name` for what cannot go by position."""
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "keyword "}
    return [
        marks.get(p.kind.name, "") + p.name + ("" if p.default is p.empty else f"={_spell(p.default)}")
        for p in inspect.signature(function).parameters.values()
    ]


def _spell(value):
    """A dataclass shows only the fields that differ from their defaults, so that it may gain others."""
    if not dataclasses.is_dataclass(value):
        return getattr(value, "__name__", None) or repr(value)
    given = {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if getattr(value, f.name) != f.default}
    return f"{type(value).__name__}({', '.join(f'{name}={_spell(item)}' for name, item in given.items())})"


def commands():
    parser = make_parser()
    (group,) = (action for action in parser._actions if isinstance(action, argparse._SubParsersAction))
    return {name: _flags(command) for name, command in {"": parser, **group.choices}.items()}


def _flags(parser):
    flags = {"parameters": []}
    for action in parser._actions:
        if isinstance(action, argparse._HelpAction):
            continue
        if not action.option_strings:
            flags["parameters"].append(action.dest + ("" if action.required else "=None"))
        elif action.required:
            flags["parameters"].append(f"keyword {action.option_strings[0]}")
        listed = action.metavar[1:-1].split(",") if str(action.metavar).startswith("{") else []
        for flag in action.option_strings:
            flags[flag] = {"takes a value": action.nargs != 0, "choices": list(action.choices or listed)}
            flags[flag]["default"] = action.default  # `serve` has its defaults in ServiceConfig
    return flags


def protocol():
    file = moe_pb2.DESCRIPTOR
    found = {name: _message(getattr(moe_pb2, name).DESCRIPTOR) for name in file.message_types_by_name}
    found |= {name: _numbers(enum) for name, enum in file.enum_types_by_name.items()}
    for service in file.services_by_name.values():
        for call in service.methods:
            sent = "stream " * call.client_streaming + call.input_type.full_name
            found[call.full_name] = f"{sent} -> {'stream ' * call.server_streaming}{call.output_type.full_name}"
    return found


def _message(message):
    found = {inner.name: _message(inner) for inner in message.nested_types}
    found |= {enum.name: _numbers(enum) for enum in message.enum_types}
    for field in message.fields:
        kind = getattr(field.message_type or field.enum_type, "full_name", f"type {field.type}")
        label = "repeated " if field.is_repeated else "optional " if field.has_presence else ""
        found[field.name] = f"{label}{kind} = {field.number}"
    return found


def _numbers(enum):
    return {value.name: value.number for value in enum.values}


def chart():
    groups = yaml.safe_load((CHART / "files/alerts.yaml").read_text())["groups"]
    return {
        "values": shape_of(yaml.safe_load((CHART / "values.yaml").read_text())),
        "schema": json.loads((CHART / "values.schema.json").read_text()),
        "alerts": [rule["alert"] for group in groups for rule in group["rules"]],
    }


def shape_of(value):
    """The keys and types of a JSON value. A list stands for the union of its items."""
    if isinstance(value, dict):
        return {key: shape_of(item) for key, item in value.items()}
    if isinstance(value, list):
        items = [shape_of(item) for item in value]
        if items and isinstance(items[0], dict):
            return {"[]": {key: shape for item in items for key, shape in item.items()}}
        return {"[]": items[0]} if items else {}
    return {bool: "boolean", int: "number", float: "number", str: "string", type(None): None}[type(value)]


def losses(old, new, where=""):
    """What was in `old`, and is gone from `new` or different there. Additions are no loss."""
    if where.endswith("/parameters"):
        return _lost_parameters(old, new, where)
    if isinstance(old, dict) and isinstance(new, dict):
        gone = [f"{where}/{key} is gone" for key in old if key not in new]
        return gone + [loss for key in old if key in new for loss in losses(old[key], new[key], f"{where}/{key}")]
    if isinstance(old, list) and isinstance(new, list):
        if where.endswith("/required"):  # of a JSON schema
            return [f"{where} now has {item}" for item in new if item not in old]
        return [f"{where} has lost {item}" for item in old if item not in new]
    return [] if old is None or old == new else [f"{where} was {old!r}, and is {new!r}"]


def _lost_parameters(old, new, where):
    def name(parameter):
        return parameter.removeprefix("keyword ").partition("=")[0]

    def by_position(parameters):
        return [name(p) for p in parameters if not p.startswith(("keyword ", "**"))]

    defaults, found = {name(p): p.partition("=")[2] for p in new}, []
    if by_position(new)[: len(by_position(old))] != by_position(old):
        found.append(f"{where} began with {by_position(old)}, and are now {by_position(new)}")
    for parameter in old:
        if name(parameter) not in defaults and name(parameter).startswith("--"):
            continue  # A flag is listed here only while it is required.
        if name(parameter) not in defaults:
            found.append(f"{where} have lost {name(parameter)}")
        elif (default := parameter.partition("=")[2]) and default != defaults[name(parameter)]:
            found.append(f"{where}: {name(parameter)} no longer defaults to {default}")
    added = [key for key in defaults if key not in map(name, old) and key[0] != "*"]
    return found + [f"{where}: the new {key} has no default" for key in added if not defaults[key]]


if __name__ == "__main__":
    print(json.dumps({part.__name__: part() for part in (python, commands, protocol, chart)}))
