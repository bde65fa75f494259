"""Reinforcement learning in miniature: an engine samples through the service, and a trainer's steps reach both.

python examples/rl_loop.py MODEL
"""

import sys
import tempfile

import torch
import transformers

import moe_cluster
from moe_cluster.integrations.transformers import from_pretrained

name, prompts = sys.argv[1], torch.tensor([[3, 4, 5]] * 4)
trainer = transformers.AutoModelForCausalLM.from_pretrained(name)
optimiser = torch.optim.SGD(trainer.parameters(), lr=0.01)

with (
    tempfile.TemporaryDirectory() as checkpoints,
    moe_cluster.serve(name, port=0, max_batch_tokens=64) as service,
    moe_cluster.Client(service.address) as client,
):
    engine = from_pretrained(name, client)
    for step in range(1, 4):
        tokens = engine.generate(prompts, do_sample=True, min_new_tokens=8, max_new_tokens=8)
        rewards = (tokens % 2).float().mean(dim=1)  # for odd tokens
        losses = torch.stack([trainer(row[None], labels=row[None]).loss for row in tokens])
        (losses * rewards).mean().backward()
        optimiser.step()
        optimiser.zero_grad()

        trainer.save_pretrained(f"{checkpoints}/step-{step}")  # a new folder each time
        client.update(f"{checkpoints}/step-{step}")
        engine.load_state_dict({key: trainer.state_dict()[key] for key in engine.state_dict()})

        with torch.no_grad():
            error = (engine(tokens).logits - trainer(tokens).logits).abs().max()
        print(f"step {step}: digest {client.describe().model_digest} logits within {error:.1g}")
