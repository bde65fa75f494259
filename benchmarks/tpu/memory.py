"""Temp memory and sent bytes at 8,192 tokens on 16 devices, beside tpu-inference's. Needs libtpu, and no TPU.

python -m benchmarks.tpu.memory [--only WORD ...]

Temp leaves out VMEM, where `fused_ep` keeps an inbox that is small enough. Sent is `planning.traffic.sent_bytes`, hops
not counted, which a test holds to the bytes of a CPU run. `gmm_ep` uses `all_to_all`. DeepSeek-V3 is plain top-8 here,
without groups or its shared expert.

The peer has its default switches, and was compiled the same way; its best is the least of its four backends, with block
sizes that compile where its defaults do not. Its sent bytes are arithmetic on its collectives' shapes and its kernels'
source. Its figures are recorded here, and not compiled again.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax

from benchmarks.tpu.cases import SLICES, Case
from benchmarks.tpu.models import MODELS, in_format
from moe_cluster.planning.traffic import sent_bytes
from moe_cluster.spec import Routing

MIB = 2**20
TOKENS = 8192


@dataclass(frozen=True)
class Peer:
    """tpu-inference 0.32.0 on the same layer, in MiB per device; docs/tpu.md says how these were found."""

    grouped_ep_temp: float
    best_temp: float  # of its four backends
    best_sent: float


PEERS = {
    ("v6e", "Qwen3-235B"): Peer(706, 68, 60),
    ("v6e", "DeepSeek-V3"): Peer(1154, 224, 105),
    ("v6e", "gpt-oss-120b"): Peer(386, 60, 22.5),
    ("v7x", "Qwen3-235B"): Peer(964, 72, 60),
    ("v7x", "DeepSeek-V3"): Peer(1604, 126, 105),
    ("v7x", "gpt-oss-120b"): Peer(579, 54, 22.5),
}


def cases() -> Iterator[Case]:
    for chip, model in PEERS:
        spec = in_format(MODELS[model])
        if model == "DeepSeek-V3":  # as the peer's was compiled
            spec = replace(spec, routing=Routing(8), shared=None)
        for path in ("gmm_ep-all_to_all", "fused_ep"):
            yield Case(chip, SLICES[chip], model, spec, path, TOKENS)


def temp_limit(case: Case) -> float:
    peer = PEERS[case.chip, case.model]
    return MIB * (peer.best_temp if case.path == "fused_ep" else peer.grouped_ep_temp / 4)


def sent_limit(case: Case) -> float:
    """Sending once to each device gains little at top-4, so only top-8 layers have a limit."""
    return 0.9 * MIB * PEERS[case.chip, case.model].best_sent if case.spec.routing.top_k == 8 else float("inf")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="cases with all these words")
    words, missed = set(parser.parse_args().only), False
    print(f"JAX {jax.__version__}; MiB per device")
    for case in (case for case in cases() if words <= set(case.words)):
        plan = case.plan()
        temp = case.compile().temp_bytes
        sent = sent_bytes(case.spec, plan.backend, plan.exchange, plan.shape, TOKENS)
        missed |= temp > temp_limit(case) or sent > sent_limit(case)
        print(
            f"{case}: temp {temp / MIB:.1f} (limit {temp_limit(case) / MIB:.1f}), "
            f"sent {sent / MIB:.1f} (limit {sent_limit(case) / MIB:.1f})",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
