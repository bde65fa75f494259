// A step from its tokens to its answer, in one call from Python: XLA's dispatch takes as long as a small step's work.
//
// The routing is layer/routing.py's rule, and one test holds both to the same reference.

#include <cmath>
#include <cstring>
#include <numeric>

#include "experts.h"

namespace moe {
namespace {

// These three agree with whole_step.py.
struct Stack {
  Projection gate, up, down;
  int32_t activation, gates_on_input, integers, slots;  // no slots: no such expert
  float alpha, limit;
};

struct Router {
  const float *weight, *bias, *selection_bias, *shared_gate;  // [hidden][experts], or as named; all but the first may be null
  const int32_t* slot_of_expert;
  int32_t experts, top_k, softmax, select_first, renormalize, groups, top_groups, top2_sum;
  float scale;
};

struct Layer {
  Router router;
  Stack routed, shared;
  int32_t hidden, bfloat16, instruction_set, threads;
};

float value_at(const Layer& layer, const void* rows, int64_t index) {
  if (!layer.bfloat16) return static_cast<const float*>(rows)[index];
  const uint32_t bits = uint32_t{static_cast<const uint16_t*>(rows)[index]} << 16;
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// By the exponent's bits, which any compiler turns into vectors.
template <class Bits>
bool all_finite(const void* values, int64_t count, Bits exponent) {
  Bits found = 0;
  for (int64_t i = 0; i < count; ++i) found |= (static_cast<const Bits*>(values)[i] & exponent) == exponent;
  return !found;
}

const Stages& stages_of(const Layer& layer) { return *instruction_sets()[layer.instruction_set].stages; }

// Calls `use(row, x[row] * weight[hidden][outputs] + bias)` for every row, on all threads.
void for_each_product(const Layer& layer, const Job& job, Team team, const float* weight, const float* bias, int outputs,
                      const std::function<void(int, const float*)>& use) {
  team.parallel_for((job.rows + kRouterRows - 1) / kRouterRows, [&](int task) {
    const int first = task * kRouterRows, rows = std::min(kRouterRows, job.rows - first);
    std::vector<float> x(rows * layer.hidden), out(rows * outputs);
    for (size_t i = 0; i < x.size(); ++i) x[i] = value_at(layer, job.x, int64_t{first} * layer.hidden + i);
    for (int r = 0; bias && r < rows; ++r) std::copy_n(bias, outputs, &out[r * outputs]);
    stages_of(layer).project(x.data(), rows, layer.hidden, weight, outputs, out.data());
    for (int r = 0; r < rows; ++r) use(first + r, &out[r * outputs]);
  });
}

float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }

void score(const Router& rule, float* values, int count) {
  if (!rule.softmax) return void(std::transform(values, values + count, values, sigmoid));
  const float peak = *std::max_element(values, values + count);
  float sum = 0;
  for (int i = 0; i < count; ++i) sum += values[i] = std::exp(values[i] - peak);
  for (int i = 0; i < count; ++i) values[i] /= sum;
}

// All indices, with the `count` best in front. Ties go to the lower index.
std::vector<int32_t> ranked(const std::vector<float>& merit, int count) {
  std::vector<int32_t> order(merit.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + count, order.end(),
                    [&](int a, int b) { return merit[a] > merit[b] || (merit[a] == merit[b] && a < b); });
  return order;
}

void keep_best_groups(const Router& rule, std::vector<float>& merit) {
  const int size = rule.experts / rule.groups, counted = rule.top2_sum && size > 1 ? 2 : 1;
  std::vector<float> of_groups(rule.groups);
  for (int group = 0; group < rule.groups; ++group) {
    float best[2] = {};
    std::partial_sort_copy(&merit[group * size], &merit[group * size] + size, best, best + counted, std::greater<>());
    of_groups[group] = best[0] + best[1];
  }
  const auto order = ranked(of_groups, rule.top_groups);
  for (int place = rule.top_groups; place < rule.groups; ++place) std::fill_n(&merit[order[place] * size], size, -INFINITY);
}

void choose(const Router& rule, const std::vector<float>& logits, int32_t* ids, float* gates) {
  std::vector<float> scores = logits;
  if (!rule.select_first) score(rule, scores.data(), rule.experts);
  const bool grouped = rule.top_groups < rule.groups;
  std::vector<float> merit = rule.selection_bias || grouped ? scores : logits;
  for (int expert = 0; expert < rule.experts; ++expert) {
    const float value = merit[expert] + (rule.selection_bias ? rule.selection_bias[expert] : 0);
    merit[expert] = std::isnan(value) ? 0 : std::clamp(value, -1e38f, 1e38f);
  }
  if (grouped) keep_best_groups(rule, merit);
  std::copy_n(ranked(merit, rule.top_k).begin(), rule.top_k, ids);
  for (int k = 0; k < rule.top_k; ++k) gates[k] = scores[ids[k]];
  if (rule.select_first) score(rule, gates, rule.top_k);
  const float sum = rule.renormalize ? std::accumulate(gates, gates + rule.top_k, 1e-20f) : 1;
  for (int k = 0; k < rule.top_k; ++k) gates[k] = gates[k] / sum * rule.scale;
}

void run_stack(const Layer& layer, const Stack& stack, Job job, Routes routes, Team team) {
  job.gate = stack.gate, job.up = stack.up, job.down = stack.down;
  job.activation = static_cast<Activation>(stack.activation);
  job.alpha = stack.alpha, job.limit = stack.limit, job.gates_on_input = stack.gates_on_input, job.integers = stack.integers;
  compute(job, routes, stack.slots, stages_of(layer), team);
}

void add_shared_expert(const Layer& layer, Job job, Team team) {
  const std::vector<int32_t> everyone(job.rows);
  std::vector<float> gates(job.rows, 1), shared(int64_t{job.rows} * layer.hidden);
  if (const float* weight = layer.router.shared_gate)
    for_each_product(layer, job, team, weight, nullptr, 1, [&](int row, const float* logit) { gates[row] = sigmoid(*logit); });
  void* y = job.y;
  job.y = shared.data();
  run_stack(layer, layer.shared, job, {everyone.data(), gates.data(), 1}, team);
  for (size_t i = 0; i < shared.size(); ++i) {
    const float sum = value_at(layer, y, i) + value_at(layer, shared.data(), i);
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
  const Router& router = layer.router;
  const Team team{layer.threads, openmp};
  const int pairs = rows * router.top_k;
  const int64_t values = int64_t{rows} * layer.hidden;
  bool valid = layer.bfloat16 ? all_finite<uint16_t>(x, values, 0x7f80) : all_finite<uint32_t>(x, values, 0x7f800000);
  for (int i = 0; ids && i < pairs; ++i) valid &= ids[i] >= -1 && ids[i] < router.experts && std::isfinite(weights[i]);
  if (logits) valid &= all_finite<uint32_t>(logits, int64_t{rows} * router.experts, 0x7f800000);
  if (!valid) return false;

  std::vector<int32_t> slots(ids, ids ? ids + pairs : nullptr);
  std::vector<float> gates(weights, ids ? weights + pairs : nullptr);
  Job job{};
  job.rows = rows, job.hidden = layer.hidden, job.bfloat16 = layer.bfloat16, job.x = x, job.y = y;
  if (!ids) {
    slots.resize(pairs), gates.resize(pairs);
    const auto route = [&](int row, const float* own) {
      choose(router, {own, own + router.experts}, &slots[row * router.top_k], &gates[row * router.top_k]);
    };
    if (logits) {
      for (int row = 0; row < rows; ++row) route(row, logits + int64_t{row} * router.experts);
    } else {
      for_each_product(layer, job, team, router.weight, router.bias, router.experts, route);
    }
  }
  for (int32_t& slot : slots) {
    if (slot >= 0) slot = router.slot_of_expert[slot];
    if (slot >= 0 && load) ++load[slot];
  }
  run_stack(layer, layer.routed, job, {slots.data(), gates.data(), router.top_k}, team);
  if (layer.shared.slots && !ids && !logits) add_shared_expert(layer, job, team);
  return true;
}

#pragma GCC visibility pop
