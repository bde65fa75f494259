"""The `--config` file: YAML or JSON whose keys are `serve`'s flags."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from moe_cluster.errors import ConfigError, needs_extra, one_line
from moe_cluster.service.config import File, ServiceConfig, parse_settings
from moe_cluster.transport.credentials import read_text

VERSION = 1


def make_config(given: Mapping[str, object], file: File | None = None) -> ServiceConfig:
    """`given` is by flag, and wins over the file."""
    settings = ({} if file is None else read_config_file(file)) | parse_settings(given)
    return ServiceConfig(settings.pop("model", ""), **settings)


def read_config_file(file: File) -> dict[str, Any]:
    # YAML forbids tabs in indentation, and JSON allows them.
    text = read_text(file).replace("\t", " ")
    try:
        settings = _settings_in(text)
        if (found := settings.pop("version", None) or str(VERSION)) != str(VERSION):
            raise ConfigError(f"version {found} is not one that this release reads ({VERSION}); upgrade moe-cluster")
        return parse_settings(settings)
    except ConfigError as error:
        raise ConfigError(f"{Path(file).expanduser()}: {error}") from None


def _settings_in(text: str) -> dict[str, str | None]:
    with needs_extra("server"):
        import yaml
    try:
        # Values stay text, as a flag's do. YAML's own types would read the revision 1.10 as 1.1, and 010 as 8.
        document = yaml.compose(io.StringIO(text), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ConfigError(f"not valid YAML or JSON ({one_line(error)})") from None
    if document is None:
        return {}
    if not isinstance(document, yaml.MappingNode):
        raise ConfigError("expected settings such as `hosts: 2`, one to a line")
    settings: dict[str, str | None] = {}
    for key, value in document.value:
        name = _spell(key).strip().removeprefix("--").replace("-", "_")
        if name in settings:
            raise ConfigError(f"line {key.start_mark.line + 1} sets {_spell(key)} again; keep one")
        settings[name] = None if _spell(value) in ("", "null", "~") else _spell(value)
    return settings


def _spell(node: Any) -> str:
    """Lists and mappings are spelt as on the command line: `0,3` and `attn_dp=2,model=2`."""
    if isinstance(node.value, str):
        return node.value
    return ",".join("=".join(map(_spell, item)) if isinstance(item, tuple) else _spell(item) for item in node.value)
