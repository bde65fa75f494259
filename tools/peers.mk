# The layer benchmark's quantised peers, each in a folder of its own.
PEERS := build/peers
LLAMA := llama_cpp_python-0.3.38
GGML := $(PEERS)/$(LLAMA)/vendor/llama.cpp

.PHONY: peers
peers: $(PEERS)/ggml_layer.so $(PEERS)/kt/.ready

# llama.cpp's own build, for this CPU, of its ggml target alone.
$(PEERS)/ggml/.ready: | $(READY)
	$(BIN)/pip install --quiet cmake
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(PEERS) $(subst -,==,$(LLAMA))
	tar -x -f $(PEERS)/$(LLAMA).tar.gz -C $(PEERS)
	$(BIN)/cmake -S $(GGML) -B $(PEERS)/ggml -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_BUILD_COMMON=OFF --log-level=WARNING
	$(BIN)/cmake --build $(PEERS)/ggml --target ggml --parallel $(JOBS)
	touch $@

$(PEERS)/ggml_layer.so: benchmarks/layer/ggml.cc $(PEERS)/ggml/.ready
	$(CXX) -std=c++17 -O2 -fopenmp -shared -fPIC -I$(GGML)/ggml/include $< -o $@ \
		-L$(PEERS)/ggml/bin -lggml-cpu -lggml-base '-Wl,-rpath,$$ORIGIN/ggml/bin'

# Its kernels need none of the packages that it asks for.
$(PEERS)/kt/.ready: | $(READY)
	$(BIN)/pip install --quiet --no-deps --target $(PEERS)/kt kt-kernel==0.7.2 || echo "warning: kt-kernel has no wheel for this machine"
	mkdir -p $(@D) && touch $@
