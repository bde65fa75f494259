import os

import psutil
import pytest
import torch

from moe_cluster.kernels.cpu import openmp
from tests.service import wait_until

pytestmark = pytest.mark.skipif(not openmp.entry(), reason="this torch has no GNU OpenMP")


@pytest.fixture(autouse=True)
def three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def test_torch_works_while_its_threads_sleep_and_has_them_back_after_an_error():
    x = torch.ones(1 << 20)
    with openmp.asleep():
        assert openmp._runtime().omp_get_num_threads() == 3
        assert x.sum() == len(x)
    threads = psutil.Process(os.getpid()).num_threads()
    for _ in range(20):
        with pytest.raises(KeyError), openmp.asleep():
            raise KeyError
        assert x.sum() == len(x)
    assert not openmp._runtime().omp_in_parallel()
    assert psutil.Process(os.getpid()).num_threads() <= threads


def test_a_dismissed_team_ends_and_comes_back_when_needed():
    x, process = torch.ones(1 << 20), psutil.Process(os.getpid())
    assert x.sum() == len(x)
    threads = process.num_threads()
    openmp.dismiss()
    wait_until(lambda: process.num_threads() < threads, 10)
    assert x.sum() == len(x)
