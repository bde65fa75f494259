// From rows to experts and gates. It is layer/routing.py's rule, and one test holds both to the same reference.
//
// A row's bits depend on no other row.

#include <cmath>
#include <numeric>

#include "experts.h"

namespace moe {
namespace {

float sigmoid(float value) { return 1 / (1 + std::exp(-value)); }
float sqrt_softplus(float value) { return std::sqrt(std::max(value, 0.f) + std::log1p(std::exp(-std::abs(value)))); }

void score(const Rule& rule, float* values, int count) {
  if (rule.score != Score::kSoftmax)
    return void(std::transform(values, values + count, values, rule.score == Score::kSigmoid ? sigmoid : sqrt_softplus));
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

void keep_best_groups(const Rule& rule, std::vector<float>& merit) {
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

void choose(const Rule& rule, const float* selection_bias, const std::vector<float>& logits, int32_t* ids, float* gates) {
  std::vector<float> scores = logits;
  if (!rule.select_first) score(rule, scores.data(), rule.experts);
  const bool grouped = rule.top_groups < rule.groups;
  std::vector<float> merit = selection_bias || grouped ? scores : logits;
  for (int expert = 0; expert < rule.experts; ++expert) {
    const float value = merit[expert] + (selection_bias ? selection_bias[expert] : 0);
    merit[expert] = std::isnan(value) ? 0 : std::clamp(value, -1e38f, 1e38f);
  }
  if (grouped) keep_best_groups(rule, merit);
  std::copy_n(ranked(merit, rule.top_k).begin(), rule.top_k, ids);
  for (int k = 0; k < rule.top_k; ++k) gates[k] = scores[ids[k]];
  if (rule.select_first) score(rule, gates, rule.top_k);
  const float sum = rule.renormalize ? std::accumulate(gates, gates + rule.top_k, 1e-20f) : 1;
  for (int k = 0; k < rule.top_k; ++k) gates[k] = gates[k] / sum * rule.scale;
}

}  // namespace

void route(const Router& router, Rows rows, const float* logits, const Stages& stages, Team team, int32_t* ids, float* gates) {
  const Rule& rule = router.rule;
  const int outputs = rule.experts;
  team.parallel_for((rows.count + kRouterRows - 1) / kRouterRows, [&](int task) {
    const int first = task * kRouterRows, count = std::min(kRouterRows, rows.count - first);
    std::vector<float> out(count * outputs);
    if (logits) {
      std::copy_n(logits + int64_t{first} * outputs, out.size(), out.begin());
    } else {
      std::vector<float> x(count * rows.hidden);
      for (size_t i = 0; i < x.size(); ++i) x[i] = rows[int64_t{first} * rows.hidden + i];
      for (int r = 0; router.bias && r < count; ++r) std::copy_n(router.bias, outputs, &out[r * outputs]);
      stages.project(x.data(), count, rows.hidden, router.weight, outputs, out.data());
    }
    for (int r = 0; r < count; ++r) {
      const int64_t at = int64_t{first + r} * rule.top_k;
      choose(rule, router.selection_bias, {&out[r * outputs], &out[r * outputs] + outputs}, ids + at, gates + at);
    }
  });
}

}  // namespace moe
