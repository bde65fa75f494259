"""Shows what a service is doing: meters, metric series, profiler traces, and load to measure it by. It needs no JAX."""
