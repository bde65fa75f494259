import os

# Before JAX loads. A machine with an accelerator names it in JAX_PLATFORMS.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
if os.environ["JAX_PLATFORMS"] == "cpu":  # a real slice may need the metadata server to find its hosts
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")

from hypothesis import HealthCheck, settings

from tests.skips import pytest_configure  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")
