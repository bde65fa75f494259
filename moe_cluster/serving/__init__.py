"""Takes requests, forms steps from them, and gives each caller its rows back. It needs neither JAX nor Ray.

A request's life:

1. It arrives at an `Ingress`. Our clients send it straight to a host's, on a `DirectSession`. Any other goes to the
   front-end's, by gRPC or on a `DirectSession`.
2. The ingress admits it, checks its shapes, and makes it a `Job`. At the front-end, the `Relay` passes that to a host.
3. On the host, the job waits in the `FairQueue`. The host's `Sequencer` tells the one on rank 0 what waits, in counts.
4. There the `Scheduler` names the next step, whose header goes down the tree to every host.
5. Each host's `Engine` takes its own rows for that step, has the runtime compute them, and finishes their jobs.
6. The session sends the reply, and releases the request's share of the queue once that has left.

The modules here serve the front-end and the hosts alike, and any thread may call them.
"""
