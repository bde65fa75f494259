"""Points the hub's client at a mock."""

from huggingface_hub import constants
from huggingface_hub.hf_api import api


def use_hub(url, home, monkeypatch):
    settings = {"ENDPOINT": url, "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}"}
    settings |= {"HF_HUB_CACHE": str(home / "cache"), "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(api, "endpoint", url)
