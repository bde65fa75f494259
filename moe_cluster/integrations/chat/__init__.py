"""An OpenAI-compatible server, on a transformers model whose routed experts are ours.

    transformers' routes and handlers ── requests ──▶ engine thread: admit ▶ step ▶ send tokens
    (server.py, handlers.py)          ◀── tokens ───  (engine.py, batches.py, sampling.py)

transformers speaks HTTP and batches the steps. Ours is what depends on the service: the engine outlives its failures,
and follows its updates. transformers' own server would end at the first failed step.
"""
