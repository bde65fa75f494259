"""Runs the Python snippet of docs/vllm.md with an address, then saves vLLM's logits for TEXT.

python -m tests.vllm.granite ADDRESS FILE
"""

import re
import resource
import sys
from pathlib import Path

import numpy as np

DOCS = (Path(__file__).parents[2] / "docs" / "vllm.md").read_text()
ADDRESS_IN_DOCS = "localhost:50051"
TEXT = """The lighthouse keeper climbed the stairs twice a day, once to light the lamp and once to put it out. In winter
the supply boat came only when the sea allowed, so he kept a careful list of flour, oil and tea. His daughter, who had
learned arithmetic from that list, later became an engineer and designed the bridge that joins the island to the coast.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2

Water boils at 100 degrees Celsius at sea level, and at a lower temperature on a mountain, because the air presses on it
less. A train that covers 180 kilometres in two hours has an average speed of 90 kilometres an hour.
Le marché ouvre le samedi matin, et les habitants du village y achètent du pain, du fromage et des pommes."""


def main(address, file):
    from vllm import SamplingParams

    names = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", DOCS, re.DOTALL)[1].replace(ADDRESS_IN_DOCS, address), names)
    llm, seen = names["llm"], []
    # The engine is in this process. It computes the last position's logits to sample, then those of all the others.
    llm.apply_model(
        lambda model: model.logits_processor.register_forward_hook(lambda *call: seen.append(call[-1].clone()))
    )
    (result,) = llm.generate(TEXT, SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0))
    last, others = (logits.float().numpy() for logits in seen)
    np.savez(
        file,
        ids=result.prompt_token_ids,
        logits=np.concatenate([others, last]),
        text=names["answer"][0].outputs[0].text,
        parameters=llm.apply_model(lambda model: sum(parameter.numel() for parameter in model.parameters()))[0],
        peak_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
