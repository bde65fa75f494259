"""A client made from the schema alone, without the moe_cluster package.

python -m grpc_tools.protoc -I proto/moe_cluster/v1 --python_out=. --grpc_python_out=. moe.proto
PYTHONPATH=. python examples/bare_stubs.py localhost:50051
"""

import struct
import sys

import grpc
import moe_pb2
import moe_pb2_grpc

with grpc.insecure_channel(sys.argv[1]) as channel:
    service = moe_pb2_grpc.MoeClusterStub(channel)
    info = service.Describe(moe_pb2.DescribeRequest()).layers[0]
    row = struct.Struct(f"<{info.hidden}f")
    x = moe_pb2.Tensor(dtype=moe_pb2.DTYPE_FLOAT32, shape=[1, info.hidden], data=row.pack(*[1.0] * info.hidden))
    reply = service.Forward(moe_pb2.ForwardRequest(layer=info.layer, x=x), timeout=60)
    print(*row.unpack(reply.y.data))
