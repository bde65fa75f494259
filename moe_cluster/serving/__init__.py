"""The front-end: batches calls into steps and answers over gRPC. It needs no JAX, and is tested without a device."""
