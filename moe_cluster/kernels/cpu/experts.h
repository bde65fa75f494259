// What the two ways in share: XLA's (custom_call.cc) and Python's (whole_step.cc).
#pragma once

#include <cstring>
#include <string_view>
#include <vector>

#include "job.h"
#include "pool.h"

namespace moe {

struct InstructionSet {
  std::string_view name;
  const Stages* stages;
};

// What this CPU can run, fastest first.
const std::vector<InstructionSet>& instruction_sets();

struct Routes {
  const int32_t* slots;  // [rows][top_k]
  const float* gates;
  int top_k;
};

// What one device holds: a run of slots, or a range of their width.
struct Part {
  Projection gate, up, down;
  int32_t first_slot, slots;
};

// Fills `job.y` with the sum over the parts, which are alike in shape and format. The job needs no weights or scratch.
void compute(Job job, const Part* parts, int count, Routes routes, const Stages& stages, Team team);

// These three agree with native.py.
enum class Score : int32_t { kSigmoid, kSoftmax, kSqrtSoftplus };

struct Rule {
  int32_t experts, top_k;
  Score score;
  int32_t select_first, renormalize, groups, top_groups, top2_sum;
  float scale;
};

struct Router {
  const float *weight, *bias, *selection_bias;  // [hidden][experts], and two that may be null
  Rule rule;
};

struct Rows {
  const void* values;  // [count][hidden]
  int count, hidden;
  bool bfloat16;

  float operator[](int64_t index) const {
    if (!bfloat16) return static_cast<const float*>(values)[index];
    const uint32_t bits = uint32_t{static_cast<const uint16_t*>(values)[index]} << 16;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }
};

// Fills each row's `top_k` ids and gates, from `logits` unless that is null.
void route(const Router& router, Rows rows, const float* logits, const Stages& stages, Team team, int32_t* ids, float* gates);

}  // namespace moe
