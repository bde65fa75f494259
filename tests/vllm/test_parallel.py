"""Under vLLM's own parallelism, in real processes, every token is computed once and counted once."""

from concurrent.futures import ProcessPoolExecutor

import pytest
from vllm.model_executor.model_loader import get_model

from tests.checkpoints import block_output, moe_blocks
from tests.reference import row_error
from tests.vllm.engine import blocks, call, configure, pairs_computed, plugin, ranks, tokens

LAYOUTS = {  # tensor, data and pipeline parallel sizes, and --enable-expert-parallel
    "tensor": (2, 1, 1, False),
    "tensor-expert": (2, 1, 1, True),
    "data": (1, 2, 1, False),
    "tensor-data": (2, 2, 1, False),
    "tensor-data-expert": (2, 2, 1, True),  # where vLLM splits the sequence instead of summing
    "pipeline": (1, 1, 2, False),
}
STEPS = [[5, 3], [1, 1]]  # tokens of each data-parallel rank: uneven, and fewer than the tensor-parallel ranks


@pytest.fixture(scope="module")
def workers(processes):
    with ProcessPoolExecutor(4, processes) as pool:
        yield pool


def one_rank(folder, address, layout, rank, meeting):
    tensor, data, pipeline, expert = layout
    sizes = {"tensor_parallel_size": tensor, "data_parallel_size": data, "pipeline_parallel_size": pipeline}
    with plugin(address):
        config = configure(folder, **sizes, enable_expert_parallel=expert)
        with ranks(config, rank, meeting):
            own, answers = config.parallel_config.data_parallel_rank, []
            for number, block in blocks(get_model(vllm_config=config)).items():
                for counts in STEPS:
                    x = tokens(counts[own], seed=own)
                    answers.append((number, x, call(block, x, config, counts[:data])))
            return answers, config.parallel_config.use_sequence_parallel_moe


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_token_is_computed_once(layout, workers, tiny, deepseek, tmp_path):
    (folder, oracle), (tensor, data, pipeline, _) = tiny("deepseek_v3"), layout
    before, theirs = pairs_computed(deepseek), moe_blocks(oracle)
    jobs = [
        workers.submit(one_rank, folder, deepseek.address, layout, rank, tmp_path / "ranks")
        for rank in range(tensor * data * pipeline)
    ]
    results = [job.result(timeout=120) for job in jobs]
    for answers, _ in results:
        assert answers
        for number, x, y in answers:
            assert row_error(y, block_output(theirs[number], x)) < 1e-4
    multiple = tensor if results[0][1] else 1  # vLLM pads a sequence that it splits
    rows = sum(-(-count // multiple) * multiple for counts in STEPS for count in counts[:data])
    assert pairs_computed(deepseek) - before == rows * len(theirs) * oracle.config.num_experts_per_tok
