"""Writes moe_cluster/wire's stubs from the schema. With --check, fails if they are out of date instead."""

import sys
import tempfile
from pathlib import Path

from grpc_tools import protoc

ROOT = Path(__file__).parent.parent


def generate() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as out:
        flags = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
        if protoc.main(["protoc", f"-I{ROOT / 'proto'}", *flags, "moe_cluster/v1/moe.proto"]):
            sys.exit("protoc failed")
        return {
            path.name: path.read_text()
            .replace("from moe_cluster.v1 import", "from moe_cluster.wire import")
            .replace("'moe_cluster.v1.moe_pb2'", "'moe_cluster.wire.moe_pb2'")
            for path in Path(out).rglob("moe_pb2*")
        }


if __name__ == "__main__":
    for name, text in generate().items():
        target = ROOT / "moe_cluster" / "wire" / name
        if "--check" not in sys.argv:
            target.write_text(text)
        elif target.read_text() != text:
            sys.exit(f"{name} is out of date: run `make stubs`")
