from tests.layers import no_races  # noqa: F401
