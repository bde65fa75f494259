// The kernel's stages, for whichever instruction set the including file names.
#pragma once

#include "activations.h"
#include "multiply_integers.h"
#include "router.h"

namespace moe {
namespace {

template <class Format>
void multiply_either_way(const Job& job, Panel panel, Panel next, const float* const* rows, int count, float* out) {
  if constexpr (kHasPairs)
    if (job.form == Form::kPairs) return multiply_as<Pairs<Format>>(panel, next, rows, count, out);
  multiply_as<Format>(panel, next, rows, count, out);
}

void multiply(const Job& job, Panel panel, Panel next, const float* const* rows, int count, float* out) {
  if (is_integer(job.form))
    return with_codes(job.form, panel.of, [&](auto codes) { multiply_integers<decltype(codes)>(panel, next, rows, count, out); });
  switch (panel.of.element) {
    case Element::kFloat32: return multiply_as<Float32>(panel, next, rows, count, out);
    case Element::kFloat16: return multiply_as<Float16>(panel, next, rows, count, out);
    case Element::kBfloat16: return multiply_either_way<Bfloat16>(job, panel, next, rows, count, out);
    case Element::kFp8:
      if (panel.of.block % 8) return multiply_as<LoneFp8>(panel, next, rows, count, out);
      return multiply_either_way<Fp8>(job, panel, next, rows, count, out);
    case Element::kInt8: return (panel.of.block % 8 ? multiply_as<LoneInt8> : multiply_as<Int8>)(panel, next, rows, count, out);
    case Element::kInt4: return multiply_as<Int4>(panel, next, rows, count, out);
    case Element::kMxfp4:
    case Element::kNvfp4: return multiply_as<Fp4>(panel, next, rows, count, out);
  }
}

MOE_INLINE float* sums_at(const Job& job, int panel, int row) {
  return job.sums + (int64_t{panel} * job.rows + row) * kPanel;
}

// One panel's width of a row of `x`, as floats, with zeros past its end.
MOE_INLINE void read_floats(const Job& job, int row, int first, float* to) {
  const int count = job.hidden - first < kPanel ? job.hidden - first : kPanel;
  const int64_t start = int64_t{row} * job.hidden + first;
  if (job.bfloat16) {
    for (int i = 0; i < count; ++i) store(to + i, uint32_t{static_cast<const uint16_t*>(job.x)[start + i]} << 16);
  } else {
    __builtin_memcpy(to, static_cast<const float*>(job.x) + start, 4 * count);
  }
  for (int i = count; i < kPanel; ++i) to[i] = 0;
}

void load_row(const Job& job, int row) {
  float* to = job.inputs + row * job.input_stride;
  if (job.form == Form::kPairs) {
    __builtin_memcpy(to, static_cast<const uint16_t*>(job.x) + int64_t{row} * job.hidden, 2 * job.hidden);
    __builtin_memset(reinterpret_cast<uint16_t*>(to) + job.hidden, 0, 2 * (job.up.inputs - job.hidden));
  } else {
    const bool rounded = is_integer(job.form) && !job.copies;
    alignas(kLine) float floats[kPanel];
    for (int first = 0; first < job.up.inputs; first += kPanel) {
      read_floats(job, row, first, rounded ? floats : to + first);
      if (rounded) round_inputs(job, job.up, floats, first, to);
    }
  }
  for (int panel = 0; panel < job.down.panels; ++panel) __builtin_memset(sums_at(job, panel, row), 0, 4 * kPanel);
}

// What gate (0) or up (1) multiplies for one of a group's pairs: its row, or a copy in that projection's own form.
MOE_INLINE float* input_of(const Job& job, const Group& group, int pair, int which) {
  if (!job.copies) return job.inputs + group.pairs[pair].row * job.input_stride;
  return job.copies + (2 * (group.first + pair) + which) * job.input_stride;
}

void copy_rows(const Job& job, const Group& group) {
  for (int which = !job.gate.values; which < 2; ++which) {
    const Projection& of = which ? job.up : job.gate;
    const int32_t* order = of.order ? of.order + int64_t{group.slot} * of.inputs : nullptr;
    for (int r = 0; r < group.count; ++r) {
      const float* from = job.inputs + group.pairs[r].row * job.input_stride;
      float* to = input_of(job, group, r, which);
      if (job.form == Form::kPairs) {
        for (int i = 0; i < of.inputs; ++i)
          store(reinterpret_cast<uint16_t*>(to) + i, load<uint16_t>(reinterpret_cast<const uint16_t*>(from) + (order ? order[i] : i)));
        continue;
      }
      alignas(kLine) float floats[kPanel];
      for (int first = 0; first < of.inputs; first += kPanel) {
        float* part = is_integer(job.form) ? floats : to + first;
        for (int i = 0; i < kPanel; ++i) part[i] = from[order ? order[first + i] : first + i];
        if (is_integer(job.form)) round_inputs(job, of, floats, first, to);
      }
    }
  }
}

void gate_and_up(const Job& job, const Group& group, int first_panel, int end_panel, int64_t then) {
  const bool gated = job.gate.values;
  const float *gate_rows[kGroupRows], *up_rows[kGroupRows];
  alignas(kLine) float gates[kGroupRows][kPanel], ups[kGroupRows][kPanel];
  for (int r = 0; r < group.count; ++r) gate_rows[r] = input_of(job, group, r, 0), up_rows[r] = input_of(job, group, r, 1);
  for (int panel = first_panel; panel < end_panel; ++panel) {
    const int64_t index = int64_t{group.slot} * job.up.panels + panel;
    const Panel gate{job.gate, index}, up{job.up, index};
    if (gated) multiply(job, gate, up, gate_rows, group.count, gates[0]);
    multiply(job, up, Panel{gated ? job.gate : job.up, panel + 1 < end_panel ? index + 1 : then}, up_rows, group.count, ups[0]);
    for (int r = 0; r < group.count; ++r) {
      const float factor = job.gates_on_input ? group.pairs[r].gate : 1;
      float* to = job.activations + (group.first + r) * job.activation_stride;
      for (int column = 0; column < kPanel; column += kLanes) {
        const Floats upped = load<Floats>(&ups[r][column]) * factor + up.bias(column);
        const Floats first = gated ? load<Floats>(&gates[r][column]) * factor + gate.bias(column) : upped;
        const Floats value = activate(job, first, gated ? upped : splat(1));
        const int at = panel * kPanel + column;
        if (is_integer(job.form)) {
          store(&ups[r][column], job.form == Form::kShorts ? (Floats)round_to_bfloat16(value) : value);
        } else if (job.form == Form::kPairs) {
          store(reinterpret_cast<uint16_t*>(to) + at, to_bfloat16(value));
        } else {
          store(to + at, job.bfloat16 ? (Floats)round_to_bfloat16(value) : value);
        }
      }
      if (is_integer(job.form)) round_inputs(job, job.down, ups[r], panel * kPanel, to);
    }
  }
}

// One thread owns a panel of every row's sum, so it needs no lock, and adds the slots in their order.
void down(const Job& job, const Group* groups, int count, int panel, int64_t then) {
  const float* rows[kGroupRows];
  alignas(kLine) float out[kGroupRows][kPanel];
  const auto panel_of = [&](int g) { return Panel{job.down, int64_t{groups[g].slot} * job.down.panels + panel}; };
  for (int g = 0; g < count; ++g) {
    const Group& group = groups[g];
    const Panel weights = panel_of(g);
    for (int r = 0; r < group.count; ++r) rows[r] = job.activations + (group.first + r) * job.activation_stride;
    multiply(job, weights, g + 1 < count ? panel_of(g + 1) : Panel{job.down, then}, rows, group.count, out[0]);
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

constexpr Stages kStages{kHasPairs, kShortDot, load_row, copy_rows, gate_and_up, down, store_row, project};

}  // namespace
}  // namespace moe
