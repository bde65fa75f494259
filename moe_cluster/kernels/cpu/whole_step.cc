// A step from its tokens to its answer, in one call from Python: XLA's dispatch takes as long as a small step's work.

#include <cmath>

#include "experts.h"

namespace moe {
namespace {

// These two agree with whole_step.py.
struct Stack {
  const Part* parts;
  int32_t count, activation, gates_on_input, integers;  // no parts: no such expert
  float alpha, limit;
};

struct Layer {
  Router router, shared_gate;  // The second may have no weight.
  const int32_t* slot_of_expert;
  Stack routed, shared;
  int32_t hidden, bfloat16, instruction_set, threads;
};

// By the exponent's bits, which any compiler turns into vectors.
template <class Bits>
bool all_finite(const void* values, int64_t count, Bits exponent) {
  Bits found = 0;
  for (int64_t i = 0; i < count; ++i) found |= (static_cast<const Bits*>(values)[i] & exponent) == exponent;
  return !found;
}

const Stages& stages_of(const Layer& layer) { return *instruction_sets()[layer.instruction_set].stages; }

void run_stack(const Layer& layer, const Stack& stack, Rows x, Routes routes, Team team, void* y) {
  Job job{};
  job.rows = x.count, job.hidden = x.hidden, job.bfloat16 = x.bfloat16, job.x = x.values, job.y = y;
  job.activation = static_cast<Activation>(stack.activation);
  job.alpha = stack.alpha, job.limit = stack.limit, job.gates_on_input = stack.gates_on_input, job.integers = stack.integers;
  compute(job, stack.parts, stack.count, routes, stages_of(layer), team);
}

void add_shared_expert(const Layer& layer, Rows x, Team team, void* y) {
  std::vector<int32_t> everyone(x.count);
  std::vector<float> gates(x.count, 1), shared(int64_t{x.count} * x.hidden);
  if (layer.shared_gate.weight) route(layer.shared_gate, x, nullptr, stages_of(layer), team, everyone.data(), gates.data());
  run_stack(layer, layer.shared, x, {everyone.data(), gates.data(), 1}, team, shared.data());
  const Rows routed{y, x.count, x.hidden, x.bfloat16}, more{shared.data(), x.count, x.hidden, x.bfloat16};
  for (size_t i = 0; i < shared.size(); ++i) {
    const float sum = routed[i] + more[i];
    uint32_t bits;
    std::memcpy(&bits, &sum, sizeof bits);
    if (layer.bfloat16) {
      static_cast<uint16_t*>(y)[i] = std::isnan(sum) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    } else {
      static_cast<float*>(y)[i] = sum;
    }
  }
}

}  // namespace
}  // namespace moe

#pragma GCC visibility push(default)

// With `ids` and `weights`, or `logits`, it is the routed experts alone. Adds each slot's pairs to `load`, if not null.
// Returns false, having done nothing, if a value is not finite or an id is neither an expert's nor -1.
extern "C" bool MoeWholeStep(const moe::Layer* given, int rows, const void* x, const float* logits, const int32_t* ids,
                             const float* weights, void* y, int32_t* load, moe::Team::OpenMp openmp) {
  using namespace moe;
  const Layer& layer = *given;
  const Rule& rule = layer.router.rule;
  const Team team{layer.threads, openmp};
  const int pairs = rows * rule.top_k;
  const int64_t values = int64_t{rows} * layer.hidden;
  bool valid = layer.bfloat16 ? all_finite<uint16_t>(x, values, 0x7f80) : all_finite<uint32_t>(x, values, 0x7f800000);
  for (int i = 0; ids && i < pairs; ++i) valid &= ids[i] >= -1 && ids[i] < rule.experts && std::isfinite(weights[i]);
  if (logits) valid &= all_finite<uint32_t>(logits, int64_t{rows} * rule.experts, 0x7f800000);
  if (!valid) return false;

  const FlushSubnormals meanwhile;
  const Rows tokens{x, rows, layer.hidden, layer.bfloat16 != 0};
  std::vector<int32_t> slots(ids, ids ? ids + pairs : nullptr);
  std::vector<float> gates(weights, ids ? weights + pairs : nullptr);
  if (!ids) {
    slots.resize(pairs), gates.resize(pairs);
    route(layer.router, tokens, logits, stages_of(layer), team, slots.data(), gates.data());
  }
  for (int32_t& slot : slots) {
    if (slot >= 0) slot = layer.slot_of_expert[slot];
    if (slot >= 0 && load) ++load[slot];
  }
  run_stack(layer, layer.routed, tokens, {slots.data(), gates.data(), rule.top_k}, team, y);
  if (layer.shared.count && !ids && !logits) add_shared_expert(layer, tokens, team, y);
  return true;
}

#pragma GCC visibility pop
