"""CUDA graphs, without a GPU: vLLM's own capture, round a stand-in that records torch's operators and replays them."""

from types import SimpleNamespace

import pytest
import torch
import vllm.platforms
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm.compilation import breakable_cudagraph
from vllm.config import CUDAGraphMode
from vllm.forward_context import set_forward_context
from vllm.model_executor import model_loader
from vllm.platforms import Platform, PlatformEnum
from vllm.v1.worker.gpu_worker import Worker

from moe_cluster import InternalError
from moe_cluster.integrations.vllm import BREAKABLE_GRAPHS
from tests.checkpoints import block_output, moe_blocks
from tests.reference import row_error
from tests.vllm.engine import blocks, configure, loaded, plugin, ranks, tokens


class Graph(TorchDispatchMode):
    """As on a GPU: a capture leaves rubbish in its results, and a replay runs no Python and writes to that memory."""

    def capture_begin(self):
        self._operations, self._results = [], []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for result in self._results:
            if isinstance(result, torch.Tensor):
                result.fill_(1000)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if not operator.is_view and "empty" not in operator.name():
            self._operations.append((operator, arguments, keywords or {}, result))
            self._results += [one for one in tree_leaves(result) if all(one is not given for given in arguments)]
        return result

    def replay(self):
        for operator, arguments, keywords, result in self._operations:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*arguments, **keywords)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)


@pytest.fixture
def captured(tiny, deepseek, monkeypatch):
    """`captured(mode)` is a worker's step that replays both MoE blocks, the capture, and transformers' answer."""
    monkeypatch.setenv(BREAKABLE_GRAPHS, "1")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(breakable_cudagraph, "weak_ref_tensor", lambda tensor: tensor)
    monkeypatch.setattr(Worker, "execute_model", lambda worker, scheduled: worker.replay())
    folder, oracle = tiny("deepseek_v3")
    with loaded(folder, deepseek.address) as (config, model), torch.no_grad():

        def capture(mode):
            x = torch.tensor(tokens(5))
            context = lambda: set_forward_context(None, config, len(x), cudagraph_runtime_mode=mode)  # noqa: E731
            with context(), breakable_cudagraph.BreakableCUDAGraphCapture() as pieces:
                y = blocks(model)[2](blocks(model)[1](x))

            def step(rows):
                x.copy_(torch.tensor(rows))
                with context():
                    worker = SimpleNamespace(vllm_config=config, replay=pieces.replay)
                    Worker.execute_model(worker, SimpleNamespace(total_num_scheduled_tokens=len(x)))
                return y.numpy()

            return step, pieces

        yield capture, lambda x: block_output(moe_blocks(oracle)[2], block_output(moe_blocks(oracle)[1], x))


def test_a_piecewise_graph_calls_the_service_in_every_replay(captured):
    capture, expected = captured
    step, pieces = capture(CUDAGraphMode.PIECEWISE)
    assert (pieces.num_graphs, pieces.num_eager_breaks) == (3, 2)
    for seed in 1, 2:
        assert row_error(step(tokens(5, seed)), expected(tokens(5, seed))) < 1e-4


def test_a_step_whose_graph_has_swallowed_the_calls_is_an_error(captured):
    step, pieces = captured[0](CUDAGraphMode.FULL)
    assert pieces.num_graphs == 1
    with pytest.raises(InternalError, match=r"did not call moe-cluster in layers \[1, 2\]"):
        step(tokens(5, 1))


@pytest.mark.parametrize(("breakable", "mode"), [("1", CUDAGraphMode.PIECEWISE), ("0", CUDAGraphMode.NONE)])
def test_only_graphs_that_can_break_are_kept(tiny, deepseek, monkeypatch, breakable, mode):
    monkeypatch.setenv(BREAKABLE_GRAPHS, breakable)
    with plugin(deepseek.address):
        config = configure(tiny("deepseek_v3")[0])
        config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
        with ranks(config):
            model_loader.get_model(vllm_config=config)
    assert config.compilation_config.cudagraph_mode == mode


def test_on_a_gpu_vllm_is_asked_for_graphs_that_can_break(monkeypatch):
    with plugin("local"):
        assert not breakable_cudagraph.is_breakable_cudagraph_enabled()
    monkeypatch.setattr(vllm.platforms, "_current_platform", type("Gpu", (Platform,), {"_enum": PlatformEnum.CUDA})())
    with plugin("local"):
        assert breakable_cudagraph.is_breakable_cudagraph_enabled()
