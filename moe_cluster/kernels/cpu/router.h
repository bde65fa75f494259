// The router's product, in float32, on weights as XLA holds them: [hidden][outputs].
#pragma once

#include "vectors.h"

namespace moe {
namespace {

// Returns the first column that is left. Each column's sum has the same order, whatever the tile's shape.
template <int Rows, int Vectors>
MOE_INLINE int project_columns(const float* x, int hidden, const float* weight, int outputs, float* out, int column) {
  for (; column + Vectors * kLanes <= outputs; column += Vectors * kLanes) {
    Floats sums[Rows][Vectors] = {};
    for (int64_t input = 0; input < hidden; ++input) {
      const float* line = weight + input * outputs + column;
      MOE_UNROLL for (int at = 0; at < Vectors * kLanes; at += 16) __builtin_prefetch(line + 32 * outputs + at);
      MOE_UNROLL for (int r = 0; r < Rows; ++r)
        MOE_UNROLL for (int v = 0; v < Vectors; ++v)
          sums[r][v] = multiply_add(splat(x[r * hidden + input]), load<Floats>(line + v * kLanes), sums[r][v]);
    }
    MOE_UNROLL for (int r = 0; r < Rows; ++r) {
      MOE_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* total = out + r * outputs + column + v * kLanes;
        store(total, load<Floats>(total) + sums[r][v]);
      }
    }
  }
  return column;
}

// One copy of it for every tile, since a compiler may fuse its products in one place and not in another.
__attribute__((noinline)) float project_column(const float* x, int hidden, const float* column, int64_t outputs) {
  constexpr int kChains = 8;
  float sums[kChains] = {};
  int input = 0;
  for (; input + kChains <= hidden; input += kChains)
    MOE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] += x[input + i] * column[(input + i) * outputs];
  for (; input < hidden; ++input) sums[0] += x[input] * column[input * outputs];
  for (int i = 1; i < kChains; ++i) sums[0] += sums[i];
  return sums[0];
}

template <int Rows>
void project_rows(const float* x, int hidden, const float* weight, int outputs, float* out) {
  int column = 0;
  if constexpr (Rows == 1) {  // A lone row waits for memory, so it makes as few passes as it can.
    column = project_columns<1, 8>(x, hidden, weight, outputs, out, column);
    column = project_columns<1, 4>(x, hidden, weight, outputs, out, column);
  }
  column = project_columns<Rows, 2>(x, hidden, weight, outputs, out, column);
  for (; column < outputs; ++column)
    for (int r = 0; r < Rows; ++r) out[r * outputs + column] += project_column(x + r * hidden, hidden, weight + column, outputs);
}

void project(const float* x, int rows, int hidden, const float* weight, int outputs, float* out) {
  if (rows == kRouterRows) return project_rows<kRouterRows>(x, hidden, weight, outputs, out);
  for (int r = 0; r < rows; ++r) project_rows<1>(x + r * hidden, hidden, weight, outputs, out + r * outputs);
}

}  // namespace
}  // namespace moe
