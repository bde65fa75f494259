# Tests against real vLLM, in an environment of its own: it needs an older transformers than ours.
PYTHON ?= python3
VLLM_VENV := .venv-vllm
VLLM_PYTHON := $(VLLM_VENV)/bin/python

.PHONY: test-vllm test-vllm-generate

$(VLLM_VENV)/ready: tools/vllm_env.py pyproject.toml
	$(PYTHON) -m venv $(VLLM_VENV)
	$(VLLM_PYTHON) tools/vllm_env.py
	touch $@

$(VLLM_VENV)/kernels-ready: tools/vllm_kernels.py $(VLLM_VENV)/ready
	$(VLLM_PYTHON) tools/vllm_kernels.py
	touch $@

test-vllm: $(VLLM_VENV)/ready ## real vLLM layers against a live server
	$(VLLM_PYTHON) -m pytest tests/vllm

test-vllm-generate: $(VLLM_VENV)/kernels-ready ## compiles vLLM's CPU kernels, then generates with granite
	$(VLLM_PYTHON) -m pytest tests/vllm -m slow -s
