// The kernel's stages, for whichever instruction set the including file names.
#pragma once

#include "activations.h"
#include "multiply.h"
#include "router.h"

namespace moe {
namespace {

MOE_INLINE bool has_pairs(const Projection& of) {
  return of.element != Element::kFloat32 && of.element != Element::kFloat16 && of.block % 2 == 0;
}

// Whether the scratch holds bfloat16, for the instruction that multiplies those in pairs.
MOE_INLINE bool in_pairs(const Job& job) {
  return kLanes == 16 && job.bfloat16 && (!job.gate.values || has_pairs(job.gate)) && has_pairs(job.up) && has_pairs(job.down);
}

template <class Format>
void multiply_either_way(const Job& job, Panel panel, Panel next, const float* const* rows, int count, float* out) {
  if constexpr (kLanes == 16)
    if (in_pairs(job)) return multiply_as<Pairs<Format>>(panel, next, rows, count, out);
  multiply_as<Format>(panel, next, rows, count, out);
}

void multiply(const Job& job, Panel panel, Panel next, const float* const* rows, int count, float* out) {
  switch (panel.of.element) {
    case Element::kFloat32: return multiply_as<Float32>(panel, next, rows, count, out);
    case Element::kFloat16: return multiply_as<Float16>(panel, next, rows, count, out);
    case Element::kBfloat16: return multiply_either_way<Bfloat16>(job, panel, next, rows, count, out);
    case Element::kFp8: return multiply_either_way<Fp8>(job, panel, next, rows, count, out);
    case Element::kInt8: return multiply_either_way<Int8>(job, panel, next, rows, count, out);
    case Element::kInt4: return multiply_either_way<Int4>(job, panel, next, rows, count, out);
    case Element::kMxfp4:
    case Element::kNvfp4: return multiply_either_way<Fp4>(job, panel, next, rows, count, out);
  }
}

MOE_INLINE float* sums_at(const Job& job, int panel, int row) {
  return job.sums + (int64_t{panel} * job.rows + row) * kPanel;
}

void load_row(const Job& job, int row) {
  float* to = job.inputs + row * job.input_stride;
  const int item = job.bfloat16 ? 2 : 4, kept = job.bfloat16 && !in_pairs(job) ? 4 : item;
  const char* from = static_cast<const char*>(job.x) + int64_t{row} * job.hidden * item;
  if (kept == item) {
    __builtin_memcpy(to, from, job.hidden * item);
  } else {
    for (int i = 0; i < job.hidden; ++i) store(to + i, uint32_t{load<uint16_t>(from + 2 * i)} << 16);
  }
  __builtin_memset(reinterpret_cast<char*>(to) + job.hidden * kept, 0, (job.up.inputs - job.hidden) * kept);
  for (int panel = 0; panel < job.down.panels; ++panel) __builtin_memset(sums_at(job, panel, row), 0, 4 * kPanel);
}

// What gate (0) or up (1) multiplies for one of a group's pairs: its row, or a copy in that projection's own order.
MOE_INLINE float* input_of(const Job& job, const Group& group, int pair, int which) {
  if (!(which ? job.up : job.gate).order) return job.inputs + group.pairs[pair].row * job.input_stride;
  return job.reordered + (2 * (group.first + pair) + which) * job.input_stride;
}

void reorder(const Job& job, const Group& group) {
  for (int which = 0; which < 2; ++which) {
    const Projection& of = which ? job.up : job.gate;
    for (int r = 0; of.order && r < group.count; ++r) {
      const int32_t* order = of.order + int64_t{group.slot} * of.inputs;
      const float* from = job.inputs + group.pairs[r].row * job.input_stride;
      float* to = input_of(job, group, r, which);
      if (in_pairs(job)) {
        for (int i = 0; i < of.inputs; ++i)
          store(reinterpret_cast<uint16_t*>(to) + i, load<uint16_t>(reinterpret_cast<const uint16_t*>(from) + order[i]));
      } else {
        for (int i = 0; i < of.inputs; ++i) to[i] = from[order[i]];
      }
    }
  }
}

void gate_and_up(const Job& job, const Group& group, int first_panel, int end_panel) {
  const bool pairs = in_pairs(job), gated = job.gate.values;
  const float *gate_rows[kGroupRows], *up_rows[kGroupRows];
  alignas(kLine) float gates[kGroupRows][kPanel], ups[kGroupRows][kPanel];
  for (int r = 0; r < group.count; ++r) gate_rows[r] = input_of(job, group, r, 0), up_rows[r] = input_of(job, group, r, 1);
  for (int panel = first_panel; panel < end_panel; ++panel) {
    const int64_t index = int64_t{group.slot} * job.up.panels + panel;
    const Panel gate{job.gate, index}, up{job.up, index};
    if (gated) multiply(job, gate, up, gate_rows, group.count, gates[0]);
    multiply(job, up, Panel{gated ? job.gate : job.up, index + (panel + 1 < end_panel)}, up_rows, group.count, ups[0]);
    for (int r = 0; r < group.count; ++r) {
      const float factor = job.gates_on_input ? group.pairs[r].gate : 1;
      float* to = job.activations + (group.first + r) * job.activation_stride;
      for (int column = 0; column < kPanel; column += kLanes) {
        const Floats upped = load<Floats>(&ups[r][column]) * factor + up.bias(column);
        const Floats first = gated ? load<Floats>(&gates[r][column]) * factor + gate.bias(column) : upped;
        const Floats value = activate(job, first, gated ? upped : splat(1));
        const int at = panel * kPanel + column;
        if (pairs) {
          store(reinterpret_cast<uint16_t*>(to) + at, to_bfloat16(value));
        } else {
          store(to + at, job.bfloat16 ? (Floats)round_to_bfloat16(value) : value);
        }
      }
    }
  }
}

// One thread owns a panel of every row's sum, so it needs no lock, and adds the slots in their order.
void down(const Job& job, const Group* groups, int count, int panel) {
  const float* rows[kGroupRows];
  alignas(kLine) float out[kGroupRows][kPanel];
  const auto panel_of = [&](int g) { return Panel{job.down, int64_t{groups[g].slot} * job.down.panels + panel}; };
  for (int g = 0; g < count; ++g) {
    const Group& group = groups[g];
    const Panel weights = panel_of(g);
    for (int r = 0; r < group.count; ++r) rows[r] = job.activations + (group.first + r) * job.activation_stride;
    multiply(job, weights, panel_of(g + 1 < count ? g + 1 : g), rows, group.count, out[0]);
    for (int r = 0; r < group.count; ++r) {
      const float factor = job.gates_on_input ? 1 : group.pairs[r].gate;
      float* sum = sums_at(job, panel, group.pairs[r].row);
      for (int column = 0; column < kPanel; column += kLanes)
        store(sum + column, load<Floats>(sum + column) + (load<Floats>(&out[r][column]) + weights.bias(column)) * factor);
    }
  }
}

void store_row(const Job& job, int row) {
  const int item = job.bfloat16 ? 2 : 4;
  char* to = static_cast<char*>(job.y) + int64_t{row} * job.hidden * item;
  for (int panel = 0, left = job.hidden; left > 0; ++panel, left -= kPanel) {
    const float* sum = sums_at(job, panel, row);
    uint16_t rounded[kPanel];
    if (job.bfloat16)
      for (int column = 0; column < kPanel; column += kLanes) store(rounded + column, to_bfloat16(load<Floats>(sum + column)));
    const void* from = job.bfloat16 ? static_cast<const void*>(rounded) : sum;
    __builtin_memcpy(to + panel * kPanel * item, from, (left < kPanel ? left : kPanel) * item);
  }
}

constexpr Stages kStages{load_row, reorder, gate_and_up, down, store_row, project};

}  // namespace
}  // namespace moe
