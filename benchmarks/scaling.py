"""The estimates in docs/planning.md. `python -m benchmarks.scaling`"""

from benchmarks.timing import print_table
from benchmarks.tpu.models import MODELS
from moe_cluster.formats import WeightFormat
from moe_cluster.planning.capacity import Question, best_layout, lay_out, report
from moe_cluster.planning.chips import CHIPS, Slice
from moe_cluster.planning.cost import Deployment, Path, estimate, link_seconds
from moe_cluster.spec import ExpertSpec, Formats, LayerSpec, MeshShape, Routing

DEEPSEEK_LAYERS = 58


def against_published() -> None:
    slice = Slice.parse("v7x:2x2x4")
    spec = LayerSpec(8192, 256, Routing(8), ExpertSpec(2048, formats=Formats.all(WeightFormat("fp8"))))
    deployment, fused = Deployment(spec, slice, MeshShape(attn_dp=32)), Path("fused_ep", "all_to_all")
    values = 2 * 16384 * 8 // 32 * 8192 * 31 / 32  # a row for every pair, out and back
    cases = {
        "The fused layer, 16,384 tokens": (2.42, estimate(deployment, fused, 16384).seconds),
        "The fused layer, 512 tokens": (0.211, estimate(deployment, fused, 512).seconds),
        "Its all-to-all alone, bfloat16": (2.09, link_seconds(2 * values, "all_to_all", slice)),
        "Its all-to-all alone, FP8": (1.34, link_seconds(values, "all_to_all", slice)),
    }
    rows = [[name, f"{ms}", f"{1e3 * ours:.3g}", f"{1e3 * ours / ms - 1:+.0%}"] for name, (ms, ours) in cases.items()]
    print_table(["Case", "Published ms", "Estimated ms", "Error"], rows)


def scaling() -> None:
    question, rows = Question([MODELS["DeepSeek-V3"]] * DEEPSEEK_LAYERS, tokens=8192), []
    for chips in (8, 16, 32, 64, 128, 256):
        rows.append([str(chips)])
        for chip in CHIPS.values():
            layout = best_layout(question, next(slice for slice in chip.slices() if slice.chips == chips))
            step = layout.buckets[-1] if layout else None
            rows[-1].append(f"{1e3 * step['estimated_seconds']:.2f} ({step['bound']})" if step else "does not fit")
    print_table(["Chips", *CHIPS], rows)


def feeding() -> None:
    question, slice = Question([MODELS["DeepSeek-V3"]] * DEEPSEEK_LAYERS, tokens=8192), Slice.parse("v6e:4x8")
    found = report("", question, lay_out(question, slice, MeshShape(attn_dp=slice.devices)))
    rows = [
        [
            name,
            *(f"{rate:,.0f}" for rate in fed["stage_tokens_per_second"].values()),
            f"{fed['share']:.0%}",
            f"{1e3 * fed['added_seconds_alone']:.0f}",
        ]
        for name, fed in (
            ("bfloat16", found["fed"]),
            ("FP8", found["fed_with_fp8_rows"]),
            ("TLS", found["fed_with_tls"]),
        )
    ]
    print_table(["Rows", *found["fed"]["stage_tokens_per_second"], "Share fed", "Added to a token when idle, ms"], rows)


if __name__ == "__main__":
    against_published()
    print()
    scaling()
    print()
    feeding()
