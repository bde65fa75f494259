// One MoE layer on ggml's CPU backend, with the operations that llama.cpp uses for it. ggml.py calls this.
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

namespace {

struct Graph {
  ggml_cgraph* nodes;
  ggml_tensor *x, *y;
  ggml_gallocr_t memory;
  ggml_context* context;
};

struct Layer {
  ggml_tensor *router, *gate, *up, *down;
  int top_k;
  ggml_tensor *router_bias, *gate_bias, *up_bias, *down_bias;  // gpt-oss's, with its activation; else null
  Graph graph;  // for the last number of tokens
};

ggml_backend_t backend;

ggml_context* new_context() { return ggml_init({ggml_tensor_overhead() * 128 + ggml_graph_overhead(), nullptr, true}); }

ggml_backend_buffer_type_t repacked_memory() {
  const auto device = ggml_backend_get_device(backend);
  const auto extras = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
      ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts"));
  for (auto* kind = extras(device); *kind; ++kind)
    if (std::string(ggml_backend_buft_name(*kind)) == "CPU_REPACK") return *kind;
  return nullptr;
}

// Returns null if ggml cannot repack this type on this CPU.
ggml_tensor* new_weights(ggml_type type, bool repack, const float* values, int64_t inputs, int64_t outputs, int64_t experts) {
  ggml_context* context = new_context();
  ggml_tensor* tensor = ggml_new_tensor_3d(context, type, inputs, outputs, experts);
  ggml_backend_alloc_ctx_tensors_from_buft(context, repack ? repacked_memory() : ggml_backend_cpu_buffer_type());
  if (repack && !tensor->extra) return nullptr;
  std::vector<char> bytes(ggml_nbytes(tensor));
#pragma omp parallel for
  for (int64_t expert = 0; expert < experts; ++expert)
    ggml_quantize_chunk(type, values, bytes.data(), expert * outputs * inputs, outputs, inputs, nullptr);
  ggml_backend_tensor_set(tensor, bytes.data(), 0, bytes.size());
  return tensor;
}

Graph new_graph(const Layer& layer, int64_t tokens) {
  ggml_context* c = new_context();
  const int64_t hidden = layer.router->ne[0], experts = layer.router->ne[1], k = layer.top_k;
  ggml_tensor* x = ggml_new_tensor_2d(c, GGML_TYPE_F32, hidden, tokens);
  ggml_set_input(x);
  ggml_tensor* logits = ggml_mul_mat(c, layer.router, x);
  if (layer.router_bias) logits = ggml_add(c, logits, layer.router_bias);
  ggml_tensor* ids = ggml_argsort_top_k(c, logits, k);
  ggml_tensor* chosen = ggml_get_rows(c, ggml_reshape_3d(c, logits, 1, experts, tokens), ids);
  ggml_tensor* gates = ggml_reshape_3d(c, ggml_soft_max(c, ggml_reshape_2d(c, chosen, k, tokens)), 1, k, tokens);
  ggml_tensor* rows = ggml_reshape_3d(c, x, hidden, 1, tokens);
  const auto project = [&](ggml_tensor* weights, ggml_tensor* bias, ggml_tensor* input) {
    ggml_tensor* product = ggml_mul_mat_id(c, weights, input, ids);
    return bias ? ggml_add_id(c, product, bias, ids) : product;
  };
  ggml_tensor *gate = project(layer.gate, layer.gate_bias, rows), *up = project(layer.up, layer.up_bias, rows);
  ggml_tensor* inner = layer.gate_bias ? ggml_swiglu_oai(c, gate, up, 1.702f, 7) : ggml_swiglu_split(c, gate, up);
  ggml_tensor* parts = ggml_mul(c, project(layer.down, layer.down_bias, inner), gates);
  ggml_tensor* y = nullptr;
  for (int i = 0; i < k; ++i) {
    ggml_tensor* part = ggml_view_2d(c, parts, hidden, tokens, parts->nb[2], i * parts->nb[1]);
    y = y ? ggml_add(c, y, part) : part;
  }
  ggml_set_output(y);
  const Graph graph{ggml_new_graph(c), x, y, ggml_gallocr_new(ggml_backend_cpu_buffer_type()), c};
  ggml_build_forward_expand(graph.nodes, y);
  ggml_gallocr_alloc_graph(graph.memory, graph.nodes);
  return graph;
}

}  // namespace

extern "C" void start(int threads) {
  ggml_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
  ggml_backend_cpu_set_n_threads(backend = ggml_backend_cpu_init(), threads);
}

// `sizes` is experts, hidden, width and top-k. The weights are never freed.
extern "C" Layer* new_layer(const char* type_name, bool repack, const int* sizes, const float* router, const float* gate,
                            const float* up, const float* down) {
  auto type = GGML_TYPE_F32;
  while (!ggml_type_name(type) || std::strcmp(ggml_type_name(type), type_name)) type = static_cast<ggml_type>(type + 1);
  const int experts = sizes[0], hidden = sizes[1], width = sizes[2];
  if (hidden % ggml_blck_size(type) || width % ggml_blck_size(type)) return nullptr;
  ggml_tensor* gates = new_weights(type, repack, gate, hidden, width, experts);
  if (!gates) return nullptr;
  return new Layer{new_weights(GGML_TYPE_F32, false, router, hidden, experts, 1), gates,
                   new_weights(type, repack, up, hidden, width, experts), new_weights(type, repack, down, width, hidden, experts), sizes[3]};
}

extern "C" void add_biases(Layer* layer, const float* router, const float* gate, const float* up, const float* down) {
  const int64_t experts = layer->router->ne[1], hidden = layer->down->ne[1], width = layer->down->ne[0];
  layer->router_bias = new_weights(GGML_TYPE_F32, false, router, experts, 1, 1);
  layer->gate_bias = new_weights(GGML_TYPE_F32, false, gate, width, experts, 1);
  layer->up_bias = new_weights(GGML_TYPE_F32, false, up, width, experts, 1);
  layer->down_bias = new_weights(GGML_TYPE_F32, false, down, hidden, experts, 1);
}

// Builds the graph for these tokens and copies them in. Neither is timed.
extern "C" void prepare(Layer* layer, const float* x, int tokens) {
  Graph& graph = layer->graph;
  if (!graph.x || graph.x->ne[1] != tokens) {
    ggml_gallocr_free(graph.memory), ggml_free(graph.context);
    graph = new_graph(*layer, tokens);
    ggml_backend_tensor_set(graph.x, x, 0, ggml_nbytes(graph.x));
    ggml_backend_graph_compute(backend, graph.nodes);  // It touches the new pages.
  }
  ggml_backend_tensor_set(graph.x, x, 0, ggml_nbytes(graph.x));
}

extern "C" const float* compute(Layer* layer) {
  ggml_backend_graph_compute(backend, layer->graph.nodes);
  return static_cast<const float*>(layer->graph.y->data);
}
