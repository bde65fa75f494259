PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
JOBS ?= 2
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
PROMPT ?= Why do Mixture-of-Experts models need an all-to-all exchange? Answer in two sentences.

BIN := .venv/bin
READY := .venv/.ready
BUILD_INPUTS := pyproject.toml constraints.txt setup.py $(wildcard moe_cluster/kernels/cpu/*.cc moe_cluster/kernels/cpu/*.h)
SLOW := slow and not exhaustive and not tpu
LAYER_TESTS := tests/kernels tests/layer tests/tpu
# Only tests need the TPU compiler. It is for x86-64 Linux alone, and not every package index offers it.
# Naming the JAX that is installed keeps pip from changing it in search of another libtpu.
install_tpu_compiler = $(1)/pip install --quiet "jax[tpu]==$$($(1)/python -c 'import jax; print(jax.__version__)')" \
	|| echo "warning: libtpu could not be installed, so the TPU kernels will be lowered, and NOT compiled"

.PHONY: demo test test-slow test-slow-layer test-slow-service test-exhaustive test-emulated
.PHONY: test-newest test-newest-service test-newest-layer test-without-ray tpu-record lint bench stubs

demo: $(READY)
	$(BIN)/moe-cluster generate $(MODEL) "$(PROMPT)"

test: $(READY)
	$(BIN)/pytest -q -n $(JOBS)

test-slow: test-slow-layer test-slow-service

test-slow-layer: $(READY)
	$(BIN)/pytest -q -m "$(SLOW)" -n $(JOBS) $(LAYER_TESTS)

# One at a time: Ray gives a node 30 s to start, which two clusters on two cores can miss.
test-slow-service: $(READY)
	$(BIN)/pytest -q -m "$(SLOW)" $(addprefix --ignore=,$(LAYER_TESTS))

test-exhaustive: $(READY) test-emulated test-without-ray
	$(BIN)/pytest -q -m exhaustive

test-emulated: $(READY)
	tools/emulate.sh arm
	tools/emulate.sh avx512

# As a user installs it: without constraints, so pip takes the newest of everything. Only the test tools are pinned.
# The newest JAX needs a newer Python. These tests need no torch.
.venv-newest/.ready: $(BUILD_INPUTS)
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install --quiet --editable '.[server,gpu]'
	@# Lowering for CUDA needs JAX's plugin, and none of the gigabytes of libraries that it asks for.
	.venv-newest/bin/pip install --quiet --no-deps "jax-cuda13-plugin==$$(.venv-newest/bin/python -c 'import jax; print(jax.__version__)')"
	.venv-newest/bin/pip install --quiet --constraint constraints.txt hypothesis pytest pytest-timeout pytest-xdist
	@$(call install_tpu_compiler,.venv-newest/bin)
	@touch $@

test-newest: test-newest-service test-newest-layer

# This starts Ray, so CI must not run it in the background.
test-newest-service: .venv-newest/.ready
	.venv-newest/bin/pytest -q -m newest tests/test_dummy.py
	.venv-newest/bin/pytest -q tests/serving/test_traced.py

test-newest-layer: .venv-newest/.ready
	.venv-newest/bin/pytest -q -n $(JOBS) $(LAYER_TESTS)

# As on a machine that is set up for other work: a JAX between ours, the oldest hub client that we allow, and no Ray.
.venv-without-ray/.ready: $(BUILD_INPUTS)
	$(NEWEST_PYTHON) -m venv --clear .venv-without-ray
	.venv-without-ray/bin/pip install --quiet --editable '.[local]' jax==0.11.2 huggingface_hub==1.33.0
	.venv-without-ray/bin/pip install --quiet --constraint constraints.txt hypothesis pytest pytest-timeout pytest-xdist \
		cryptography grpcio-health-checking grpcio-reflection uvloop
	@touch $@

test-without-ray: .venv-without-ray/.ready
	.venv-without-ray/bin/pytest -q -n $(JOBS) tests/kernels tests/layer tests/test_hub_client.py \
		$(addprefix tests/serving/test_,$(addsuffix .py,batching hosts traced tree))

# After a deliberate change to a TPU kernel, and whenever libtpu installs: see docs/tpu.md.
tpu-record: $(READY) .venv-newest/.ready
	$(BIN)/python -m benchmarks.tpu.matrix
	.venv-newest/bin/python -m benchmarks.tpu.matrix

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# This first builds the peers: vLLM's CPU kernels, in an environment of its own, and llama.cpp's.
bench: $(READY) .venv-vllm/.kernels-ready peers
	$(BIN)/python -m benchmarks.layer
	$(BIN)/python -m benchmarks.layer.quantised
	$(BIN)/python -m benchmarks.survey --quick
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.model
	$(BIN)/python -m benchmarks.engines.compiled
	$(BIN)/python -m benchmarks.engines.waiting
	$(BIN)/python -m benchmarks.engines.chat
	$(BIN)/python -m benchmarks.service.round_trip
	$(BIN)/python -m benchmarks.service.overhead
	$(BIN)/python -m benchmarks.service.convoys
	$(BIN)/python -m benchmarks.feeding $(FEEDING_FLAGS)
	$(BIN)/python -m benchmarks.service.update
	$(BIN)/python -m benchmarks.digests
	$(BIN)/python -m benchmarks.balance
	$(BIN)/python -m benchmarks.balance_service

stubs: $(READY)
	$(BIN)/python tools/generate_stubs.py

$(READY): $(BUILD_INPUTS)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "moe-cluster needs Python 3.11 or later: set PYTHON")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@$(call install_tpu_compiler,$(BIN))
	@$(BIN)/python -c 'from moe_cluster.kernels.cpu import native; native.is_built() or print("warning:", native.NOT_BUILT)'
	@touch $@

-include tools/vllm.mk tools/peers.mk
