"""What it costs a host to move rows. `python -m benchmarks.feeding`"""
