"""What digests and the checks on files add to loading granite. `python -m benchmarks.digests`"""

import statistics
import time
from collections.abc import Callable

import moe_cluster
from benchmarks.timing import GRANITE, print_table
from moe_cluster.checkpoint import open_model
from moe_cluster.checkpoint.source import Source


def seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def main() -> None:
    model = open_model(GRANITE)
    model.download()
    finder = model.finder
    assert finder
    folder = finder.tensors.store.local_path("config.json").parent  # type: ignore[union-attr]
    model = open_model(str(folder))

    def digests() -> None:
        assert model.finder
        source = Source(model.finder, model.specs)
        for layer, spec in model.specs.items():
            for _ in range(spec.num_experts):  # Loading checks the files' stamps after each expert.
                source._seals[layer].read(tuple)

    turns = [(seconds(lambda: moe_cluster.load(folder).close()), seconds(digests)) for _ in range(5)]
    load, added = map(statistics.median, zip(*turns, strict=True))
    row = [f"{load:.2f}", f"{added:.3f}", f"{added / (load - added):.1%}"]
    print_table(["Loading, s", "Of which digests and checks", "Added"], [row])


if __name__ == "__main__":
    main()
