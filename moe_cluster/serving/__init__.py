"""Takes requests, forms steps from them, and gives each caller its rows back. It needs neither JAX nor Ray.

A request's life:

1. It arrives at an `Ingress`. Our clients send it straight to the one in a host's `Station`, by a `DirectSession`.
   Any other goes to the one in the front-end's `Server`, by gRPC (`grpc_sessions`) or by a `DirectSession`.
2. The ingress admits it, checks it, and makes it a `Job`. At the front-end, the `Relay` passes the job on to a host.
3. On the host, the job waits in the `FairQueue`. The host's `Sequencer` tells the one on rank 0 what waits, in counts.
4. There the `Scheduler` names the next step, whose header goes down the tree to every host.
5. Each host's `Stepper` takes its own rows for that step, has the runtime compute them, and finishes their jobs.
6. The ingress that accepted the job replies, and releases its share of the queue once the reply has left.

All of it runs in one event loop for each process. Only steps that are long, or that wait for other hosts, use threads.
The front-end's `Fleet` watches the hosts through a `GangLink` for each replica, and tells clients where they are.
"""
