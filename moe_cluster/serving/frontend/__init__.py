"""The front-end: gRPC, the relay to the hosts, and the view of all replicas. It runs in one event loop."""
