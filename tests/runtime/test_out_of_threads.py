"""The CPU kernel's own threads."""

import subprocess
import sys

import pytest

from tests.checkpoints import write_tiny

# From `pthread_setattr_default_np` on, no thread can be given a stack.
WITHOUT_NEW_THREADS = """
import ctypes, sys
import numpy as np
import moe_cluster

alone, many = (moe_cluster.load(sys.argv[1], threads=threads) for threads in (1, 64))
x = np.random.default_rng(0).normal(size=(200, 64)).astype(np.float32)
right = alone.forward(0, x)

libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(128)
libc.pthread_attr_init(attributes)
libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(1 << 60))
libc.pthread_setattr_default_np(attributes)
np.testing.assert_array_equal(many.forward(0, x), right)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_out_of_threads_it_says_so_and_gives_the_same_answer(tmp_path):
    write_tiny("granitemoe", tmp_path)
    result = subprocess.run([sys.executable, "-c", WITHOUT_NEW_THREADS, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "out of threads, so the CPU kernel goes on" in result.stderr
