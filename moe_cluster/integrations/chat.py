"""transformers' own OpenAI-compatible server, on a model whose routed experts are ours."""

import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from transformers.cli.serve import Serve
from transformers.cli.serving.model_manager import ModelLoader

from moe_cluster.client import Client
from moe_cluster.errors import require_private_names
from moe_cluster.integrations.transformers import check_now, from_pretrained
from moe_cluster.monitoring.logs import start_logging

require_private_names(ModelLoader, "_load_model", library="'transformers>=5.27,<6'")


class ChatModel(NamedTuple):
    model: str
    revision: str | None
    adapter: str | os.PathLike[str] | None


class ExpertsLoader(ModelLoader):
    """The server sends it to a process of its own, where the model is loaded."""

    def __init__(self, source: ChatModel, address: str, access: Mapping[str, Any]) -> None:
        super().__init__()
        self._source, self._address, self._access = source, address, access
        self._id = f"{source.model}@{source.revision}" if source.revision else source.model

    def load_config(self, _: str) -> Any:
        return super().load_config(self._id)

    def load_processor(self, _: str) -> Any:
        return super().load_processor(self._id)

    def _load_model(self, *_: Any, **__: Any) -> Any:
        start_logging()
        (name, revision, adapter), client = self._source, Client(self._address, **self._access)
        model = from_pretrained(name, client, adapter=adapter, revision=revision, device_map=self.device)
        check_now(model)
        return model


class ChatServer(Serve):
    """Making one runs it, until a signal stops it."""

    def __init__(self, model: str, loader: ExpertsLoader, **options: Any) -> None:
        self._experts_loader = loader
        super().__init__(model, **options)

    def run(self, socket: socket.socket | None = None, engine_connection: Any = None) -> None:
        self.loader = self._experts_loader
        super().run(socket, engine_connection)
