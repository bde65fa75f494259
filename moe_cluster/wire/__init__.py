"""The gRPC messages: stubs generated from `proto/`, and the codec between them and Python values."""
