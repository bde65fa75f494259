# Tests against real vLLM, in an environment of its own: it needs an older transformers than ours.
# tpu-inference is there too, and its JAX needs a newer Python.
VLLM_VENV := .venv-vllm
# The install compiles no bytecode, so the first import must be allowed to.
VLLM_PYTHON := PYTHONDONTWRITEBYTECODE= $(VLLM_VENV)/bin/python

.PHONY: test-vllm test-vllm-generate

$(VLLM_VENV)/.ready: tools/vllm_env.py pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(VLLM_VENV)
	$(VLLM_PYTHON) tools/vllm_env.py
	touch $@

$(VLLM_VENV)/.kernels-ready: tools/vllm_kernels.py $(VLLM_VENV)/.ready
	$(VLLM_PYTHON) tools/vllm_kernels.py
	touch $@

test-vllm: $(VLLM_VENV)/.ready
	$(VLLM_PYTHON) -m pytest -q tests/vllm

test-vllm-generate: $(VLLM_VENV)/.kernels-ready
	$(VLLM_PYTHON) -m pytest tests/vllm -m slow -s
