// Rows times one panel of weights.
//
// The inputs are taken a chunk at a time: a register tile sums the chunk from zero, and adds that, scaled, to the
// result. Every tile shape does this in the same order, so a row's bits do not depend on the rows beside it.
#pragma once

#include <type_traits>

#include "formats.h"

namespace moe {
namespace {

constexpr int kChunk = 128;  // inputs: a chunk of weights stays in L1 while all rows pass it
constexpr int kPairsChunk = 2 * kChunk;  // as many bytes as a chunk of floats
constexpr int kTileRows = 6;
constexpr int kAccumulators = kLanes == 16 ? 24 : 12;
constexpr int kLine = 64;

constexpr int tile_vectors(int rows) {
  int vectors = kPanel / kLanes;
  while (vectors * rows > kAccumulators) vectors /= 2;
  return vectors;
}

// Asks for a panel, line by line, in several runs side by side: memory gives those faster than it gives one.
struct Prefetcher {
  static constexpr int kRuns = 4;
  const uint8_t* at;
  int64_t apart;

  MOE_INLINE void next_lines() {
    MOE_UNROLL for (int run = 0; run < kRuns; ++run) __builtin_prefetch(at + run * apart, 0, 2);
    at += kLine;
  }
};

struct Chunk {
  const uint8_t* weights;
  const uint8_t* ahead;  // what to prefetch meanwhile
  const float* scales;   // [kPanel], or null
  int first, inputs;
};

template <class Format, int Rows, int Vectors>
MOE_INLINE void add_step(Floats (&sums)[Rows][Vectors], const float* const (&rows)[Rows], int64_t input,
                         const uint8_t* step) {
  if constexpr (Format::kPairs) {
    MOE_UNROLL for (int p = 0; p < Format::kInputs / 2; ++p) {
      Words weights[Vectors];
      MOE_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = Format::pair(step + v * Format::kVectorBytes, p);
      MOE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Words pair = Words{} + load<uint32_t>(reinterpret_cast<const uint16_t*>(rows[r]) + input + 2 * p);
        MOE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = dot_pairs(pair, weights[v], sums[r][v]);
      }
    }
  } else if constexpr (std::is_same_v<Format, Fp8>) {
    alignas(kLine) uint16_t staged[2][Vectors * kLanes];
    Fp8::stage(step, staged);
    MOE_UNROLL for (int i = 0; i < 2; ++i) add_step<Float16>(sums, rows, input + i, reinterpret_cast<const uint8_t*>(staged[i]));
  } else if constexpr (Rows < Vectors) {
    // Few rows: a decoded vector is used at once. With fewest, vectors take turns, since each one's sum is a chain.
    constexpr int kTurns = Rows <= 2 ? 4 : 1;
    MOE_UNROLL for (int first = 0; first < Vectors; first += kTurns) {
      MOE_UNROLL for (int i = 0; i < Format::kInputs; ++i) {
        MOE_UNROLL for (int v = first; v < first + kTurns; ++v) {
          const Floats weights = Format::at(step + v * Format::kVectorBytes, i);
          MOE_UNROLL for (int r = 0; r < Rows; ++r)
            sums[r][v] = multiply_add(splat(rows[r][input + i]), weights, sums[r][v]);
        }
      }
    }
  } else {
    MOE_UNROLL for (int i = 0; i < Format::kInputs; ++i) {
      Floats weights[Vectors];
      MOE_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = Format::at(step + v * Format::kVectorBytes, i);
      MOE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats value = splat(rows[r][input + i]);
        MOE_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(value, weights[v], sums[r][v]);
      }
    }
  }
}

// A tile asks for all of the next chunk, or for one of `Shares` equal parts of it.
template <class Format, int Rows, int Shares = 1>
MOE_INLINE void add_tile(const Chunk& chunk, const float* const* row_list, float* out) {
  constexpr int kVectors = tile_vectors(Rows), kTileBytes = Format::kStepBytes * kVectors * kLanes / kPanel;
  // Prefetches go into L1 only if no other tile needs the room. Small formats in pairs are quicker through L2 even then.
  constexpr int kLocality = Rows < kTileRows && !(Format::kPairs && Format::kCostly) ? 3 : 2;
  const float* rows[Rows];
  MOE_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = row_list[r];
  const uint8_t* ahead = chunk.ahead;
  for (int column = 0; column < kPanel; column += kVectors * kLanes) {
    Floats sums[Rows][kVectors] = {};
    const uint8_t* step = chunk.weights + column / kLanes * Format::kVectorBytes;
    for (int64_t input = chunk.first, end = input + chunk.inputs; input < end; input += Format::kInputs) {
      // The tile reads its columns with a stride, but asks for the next chunk in order, at the pace of its reading.
      MOE_UNROLL for (int line = 0; line < kTileBytes / Shares; line += kLine)
        __builtin_prefetch(ahead + line, 0, kLocality);
      add_step<Format>(sums, rows, input, step);
      step += Format::kStepBytes;
      ahead += kTileBytes / Shares;
    }
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Floats scale = chunk.scales ? load<Floats>(chunk.scales + column + v * kLanes) : splat(1);
      MOE_UNROLL for (int r = 0; r < Rows; ++r) {
        float* total = out + r * kPanel + column + v * kLanes;
        store(total, multiply_add(sums[r][v], scale, chunk.first ? load<Floats>(total) : Floats{}));
      }
    }
  }
}

template <class Format>
void add_chunk(const Chunk& chunk, const float* const* rows, int count, float* out) {
  static constexpr decltype(&add_tile<Format, 1>) kTiles[kTileRows] = {
      add_tile<Format, 1>, add_tile<Format, 2>, add_tile<Format, 3>,
      add_tile<Format, 4>, add_tile<Format, 5>, add_tile<Format, 6>};
  int row = 0;
  if constexpr (Format::kPairs && !Format::kCostly) {
    // With many rows, a prefetch for every load would hold the multiplier up. So the tiles share that work.
    constexpr int kShares = 4;
    const int tiles = count / kTileRows, share = chunk.inputs / Format::kInputs * Format::kStepBytes / kShares;
    for (Chunk part = chunk; tiles >= kShares && row < tiles * kTileRows; row += kTileRows) {
      part.ahead = chunk.ahead + row / kTileRows % kShares * share;
      add_tile<Format, kTileRows, kShares>(part, rows + row, out + row * kPanel);
    }
  }
  for (; row < count; row += kTileRows)
    kTiles[(count - row < kTileRows ? count - row : kTileRows) - 1](chunk, rows + row, out + row * kPanel);
}

template <class Format>
void add_decoded_chunk(Chunk chunk, const float* const* rows, int count, float* out) {
  alignas(kLine) uint32_t decoded[kChunk][kPanel];
  for (int input = 0; input < chunk.inputs; input += Format::kInputs) {
    const int offset = input / Format::kInputs * Format::kStepBytes;
    MOE_UNROLL for (int line = 0; !Format::kPairs && line < Format::kStepBytes; line += kLine)
      __builtin_prefetch(chunk.ahead + offset + line, 0, 2);
    for (int v = 0; v < kPanel / kLanes; ++v) {
      const uint8_t* vector = chunk.weights + offset + v * Format::kVectorBytes;
      if constexpr (Format::kPairs) {
        MOE_UNROLL for (int p = 0; p < Format::kInputs / 2; ++p) store(&decoded[input / 2 + p][v * kLanes], Format::pair(vector, p));
      } else {
        MOE_UNROLL for (int i = 0; i < Format::kInputs; ++i) store(&decoded[input + i][v * kLanes], Format::at(vector, i));
      }
    }
  }
  chunk.weights = reinterpret_cast<const uint8_t*>(decoded);
  if (!Format::kPairs) chunk.ahead = chunk.weights;  // Pairs are decoded too quickly to hide memory's time, so their tiles prefetch.
  add_chunk<std::conditional_t<Format::kPairs, Pairs<Bfloat16>, Float32>>(chunk, rows, count, out);
}

// As float16 it takes half of the room in L1. The tiles prefetch, since staging is too brief to hide memory's time.
template <>
void add_decoded_chunk<Fp8>(Chunk chunk, const float* const* rows, int count, float* out) {
  alignas(kLine) uint16_t staged[kChunk / 2][2][kPanel];
  for (int step = 0; step < chunk.inputs / 2; ++step) Fp8::stage(chunk.weights + step * Fp8::kStepBytes, staged[step]);
  chunk.weights = reinterpret_cast<const uint8_t*>(staged);
  if constexpr (Float16::kCostly) add_decoded_chunk<Float16>(chunk, rows, count, out);
  else add_chunk<Float16>(chunk, rows, count, out);
}

// A zero point is the same for all of a chunk's inputs, so it needs only their sum.
template <class Format>
MOE_INLINE void subtract_zero_points(const Chunk& chunk, const int8_t* zero_points, const float* const* rows, int count, float* out) {
  Floats offsets[kPanel / kLanes];
  MOE_UNROLL for (int v = 0; v < kPanel / kLanes; ++v)
    offsets[v] = to_floats(load_int8(zero_points + v * kLanes)) * load<Floats>(chunk.scales + v * kLanes) * (-1 / Format::kUnit);
  for (int r = 0; r < count; ++r) {
    Floats sums{};
    int input = chunk.first;
    for (; input + kLanes <= chunk.first + chunk.inputs; input += kLanes) sums += load<Floats>(rows[r] + input);
    float sum = 0;
    MOE_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    for (; input < chunk.first + chunk.inputs; ++input) sum += rows[r][input];
    MOE_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
      float* total = out + r * kPanel + v * kLanes;
      store(total, multiply_add(splat(sum), offsets[v], load<Floats>(total)));
    }
  }
}

struct Panel {
  const Projection& of;
  int64_t index;  // slot * panels + panel

  const uint8_t* values() const { return of.values + index * of.panel_bytes; }
  const uint8_t* scales() const { return of.scales + index * of.panel_scale_bytes; }
  const int8_t* zero_points(int block) const {
    return of.zero_points + index * (of.panel_scale_bytes / scale_bytes(of.scale)) + block * kPanel;
  }
  // From the place that keeps pace with reading another panel at `offset`.
  Prefetcher prefetcher(int64_t offset) const { return {values() + offset / Prefetcher::kRuns, of.panel_bytes / Prefetcher::kRuns}; }
  Floats bias(int column) const { return of.bias ? load<Floats>(of.bias + index * kPanel + column) : Floats{}; }
};

MOE_INLINE void apply_factors(Panel panel, int count, float* out) {
  for (int at = 0; panel.of.factors && at < count * kPanel; at += kLanes)
    store(out + at, load<Floats>(out + at) * load<Floats>(panel.of.factors + panel.index * kPanel + at % kPanel));
}

// For so few rows only memory matters, and the CPU's own prefetcher reads several runs side by side faster than one.
// So the chunks' sums grow in turns, and are added in their usual order afterwards.
template <class Format, int Rows>
void multiply_in_runs(Panel panel, Panel next, const float* const* row_list, float* out) {
  constexpr int kRuns = 4, kTurn = 4, kHead = 8, kInputBytes = Format::kStepBytes / Format::kInputs, kSpanChunks = 32, kVectors = tile_vectors(Rows);
  const float* rows[Rows];
  MOE_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = row_list[r];
  __builtin_memset(out, 0, 4 * Rows * kPanel);
  for (int span = 0; span < panel.of.inputs; span += kSpanChunks * kChunk) {
    const int left = panel.of.inputs - span, inputs = left < kSpanChunks * kChunk ? left : kSpanChunks * kChunk;
    const int chunks = (inputs + kChunk - 1) / kChunk, run = (chunks + kRuns - 1) / kRuns * kChunk;
    const uint8_t* const values = panel.values() + span / Format::kInputs * Format::kStepBytes;
    alignas(kLine) float parts[kSpanChunks][Rows * kPanel];
    __builtin_memset(parts, 0, chunks * sizeof parts[0]);
    for (int turn = 0; turn < run; turn += kTurn) {
      for (int first = turn; first < inputs; first += run) {
        if (turn + kHead >= run)  // That prefetcher cannot know where the next panel's runs begin.
          MOE_UNROLL for (int line = 0; line < kTurn * kInputBytes; line += kLine)
            __builtin_prefetch(next.values() + (first + kHead - run) * kInputBytes + line, 0, 2);
        for (int column = 0; column < kPanel; column += kVectors * kLanes) {
          const uint8_t* step = values + first / Format::kInputs * Format::kStepBytes + column / kLanes * Format::kVectorBytes;
          float* const part = parts[first / kChunk] + column;
          Floats sums[Rows][kVectors];
          MOE_UNROLL for (int r = 0; r < Rows; ++r)
            MOE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = load<Floats>(part + r * kPanel + v * kLanes);
          MOE_UNROLL for (int i = 0; i < kTurn; i += Format::kInputs, step += Format::kStepBytes)
            add_step<Format>(sums, rows, span + first + i, step);
          MOE_UNROLL for (int r = 0; r < Rows; ++r)
            MOE_UNROLL for (int v = 0; v < kVectors; ++v) store(part + r * kPanel + v * kLanes, sums[r][v]);
        }
      }
    }
    for (int chunk = 0; chunk < chunks; ++chunk)
      for (int at = 0; at < Rows * kPanel; at += kLanes) store(out + at, load<Floats>(out + at) + load<Floats>(parts[chunk] + at));
  }
}

// out[count][kPanel] = rows * panel. `next` is the panel that this thread will want afterwards.
template <class Format>
void multiply_as(Panel panel, Panel next, const float* const* rows, int count, float* out) {
  if constexpr (kLanes < 16 && !Format::kCostly) {
    if (count == 1 && !panel.of.scales) return multiply_in_runs<Format, 1>(panel, next, rows, out);
    if (count == 2 && !panel.of.scales) return multiply_in_runs<Format, 2>(panel, next, rows, out);
  }
  constexpr int kAhead = 4096;  // bytes: beyond memory's latency
  constexpr int kMost = Format::kPairs ? kPairsChunk : kChunk;
  constexpr int kMostInline = (Format::kPairs ? 2 : 1) * kTileRows;  // rows, for which each tile decodes for itself
  const int inputs = panel.of.inputs, block = panel.of.block;
  alignas(kLine) float scales[kPanel];
  for (int first = 0, size, blocks = 0; first < inputs; first += size) {
    blocks += first == blocks * block;  // that have begun
    const int left_in_block = blocks * block - first;
    size = left_in_block < kMost ? left_in_block : kMost;
    size = inputs - first < size ? inputs - first : size;
    if (panel.of.scales) {
      const int scales_size = kPanel * scale_bytes(panel.of.scale), at = (blocks - 1) * scales_size;
      for (int line = 0; line < scales_size; line += kLine) __builtin_prefetch(next.scales() + at + line, 0, 2);
      decode_scales(panel.of.scale, panel.scales() + at, Format::kUnit, scales);
    }
    const int64_t offset = first / Format::kInputs * Format::kStepBytes, bytes = size / Format::kInputs * Format::kStepBytes;
    const int64_t ahead = offset + (bytes > kAhead ? bytes : kAhead), past_end = ahead - panel.of.panel_bytes;
    const Chunk chunk{panel.values() + offset, past_end < 0 ? panel.values() + ahead : next.values() + past_end,
                      panel.of.scales ? scales : nullptr, first, size};
    if (Format::kCostly && count > kMostInline) {
      if constexpr (Format::kCostly) add_decoded_chunk<Format>(chunk, rows, count, out);
    } else if (count == 1) {
      add_tile<Format, 1>(chunk, rows, out);  // inlined, since a block of 32 inputs is over in a few dozen cycles
    } else {
      add_chunk<Format>(chunk, rows, count, out);
    }
    if (panel.of.zero_points) {
      __builtin_prefetch(next.zero_points(blocks - 1));
      subtract_zero_points<Format>(chunk, panel.zero_points(blocks - 1), rows, count, out);
    }
  }
  apply_factors(panel, count, out);
}

}  // namespace
}  // namespace moe
