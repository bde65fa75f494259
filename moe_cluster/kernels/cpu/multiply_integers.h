// Rounded rows times one panel of integer or FP4 weights.
//
// A register tile sums one block in integers, and adds that, times both scales, to the result. Every tile shape adds the
// blocks in their order, so a row's bits do not depend on the rows beside it.
#pragma once

#include "integers.h"
#include "multiply.h"

namespace moe {
namespace {

constexpr int kStepBytes = 4 * kPanel;  // one word for each output
constexpr int kSpanBlocks = 8;
constexpr int kInlineRows = 4;  // More rows than this share weights that were decoded into a buffer.

// A run of blocks, whose weights stay in L1 while all rows pass them.
struct Span {
  const uint8_t* weights;
  Prefetcher ahead;
  int blocks, block;
  int64_t offset;  // of its first block, in a row
  const float* scales[kSpanBlocks];      // each [kPanel]
  const uint32_t* centres[kSpanBlocks];  // likewise, if there are zero points
};

// Decoding needs registers of its own, so those tiles are narrower. A lone row reads its weights straight through.
template <class Format>
constexpr int integer_tile_vectors(int rows) {
  return tile_vectors(std::is_same_v<Format, ReadyCodes<typename Format::Operands>> || rows == 1 ? rows : rows < 3 ? 3 : kTileRows);
}

// A `Block` of 0 stands for any size.
template <class Format, int Rows, int Block>
MOE_INLINE void add_integer_blocks(const Span& span, const float* const* row_list, float* __restrict out) {
  using Kind = typename Format::Operands;
  constexpr bool kReady = std::is_same_v<Format, ReadyCodes<Kind>>;
  constexpr int kVectors = integer_tile_vectors<Format>(Rows);
  constexpr int kPasses = kPanel / (kVectors * kLanes);
  const int block = Block ? Block : span.block, steps = block / Format::kInputs;
  const uint8_t* rows[Rows];
  MOE_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = reinterpret_cast<const uint8_t*>(row_list[r]);
  const uint8_t* weights = span.weights;
  Prefetcher ahead = span.ahead;
  int64_t at = span.offset;
  for (int b = 0; b < span.blocks; ++b, weights += steps * kStepBytes, at += block_bytes<Kind>(block)) {
    const float* const scales = span.scales[b];
    const uint32_t* const centres = span.centres[b];
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Words sums[Rows][kVectors];
      MOE_UNROLL for (int r = 0; r < Rows; ++r)
        MOE_UNROLL for (int v = 0; v < kVectors; ++v)
          sums[r][v] = Format::Operands::kValueBytes == 1 ? Words{} + load<uint32_t>(rows[r] + at + 4) : Words{};
      _Pragma("GCC unroll 8") for (int step = 0; step < steps; ++step) {
        if (!kReady && (Block && steps >= kPasses ? step % kPasses == 0 : column == 0)) ahead.next_lines();
        const uint8_t* const stored = weights + step * kStepBytes + 4 * column;
        const auto operand = [&](int v, int part) {
          return Format::part(load<Words>(stored + 4 * v * kLanes), part, centres + column + v * kLanes);
        };
        const auto values = [&](int r, int part) {
          return Words{} + load<uint32_t>(rows[r] + at + sizeof(BlockHead) + 4 * (step * Format::kParts + part));
        };
        if constexpr (Rows < kVectors) {  // The fewer of the two stay in registers.
          MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
            MOE_UNROLL for (int part = 0; part < Format::kParts; ++part) {
              const Words operands = operand(v, part);
              MOE_UNROLL for (int r = 0; r < Rows; ++r) sums[r][v] = Kind::dot(sums[r][v], operands, values(r, part));
            }
          }
        } else {
          MOE_UNROLL for (int part = 0; part < Format::kParts; ++part) {
            Words operands[kVectors];
            MOE_UNROLL for (int v = 0; v < kVectors; ++v) operands[v] = operand(v, part);
            MOE_UNROLL for (int r = 0; r < Rows; ++r) {
              const Words row = values(r, part);
              MOE_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Kind::dot(sums[r][v], operands[v], row);
            }
          }
        }
      }
      MOE_UNROLL for (int r = 0; r < Rows; ++r) {
        const Floats scale = splat(load<float>(rows[r] + at));
        MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
          float* total = out + r * kPanel + column + v * kLanes;
          const Floats both = scale * load<Floats>(scales + column + v * kLanes);
          store(total, multiply_add(to_floats(Kind::total(sums[r][v])), both, load<Floats>(total)));
        }
      }
    }
  }
}

template <class Format, int Rows>
void add_integer_tile(const Span& span, const float* const* rows, float* out) {
#if defined(MOE_AVX2) || defined(MOE_AVX512) || defined(MOE_NEON)
  if (span.block == 32) return add_integer_blocks<Format, Rows, 32>(span, rows, out);
  if (span.block == 16) return add_integer_blocks<Format, Rows, 16>(span, rows, out);
#endif
  add_integer_blocks<Format, Rows, 0>(span, rows, out);
}

template <class Format>
void add_decoded_span(Span span, const float* const* rows, int count, float* out) {
  using Ready = ReadyCodes<typename Format::Operands>;
  alignas(kLine) uint32_t decoded[kSpanBlocks * 32 / Ready::kInputs][kPanel];
  const int steps = span.block / Format::kInputs;
  for (int b = 0, step = 0; b < span.blocks; ++b) {
    for (; step < (b + 1) * steps; ++step) {
      span.ahead.next_lines();
      MOE_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
        const Words stored = load<Words>(span.weights + step * kStepBytes + 4 * column);
        MOE_UNROLL for (int part = 0; part < Format::kParts; ++part)
          store(&decoded[step * Format::kParts + part][column], Format::part(stored, part, span.centres[b] + column));
      }
    }
  }
  span.weights = reinterpret_cast<const uint8_t*>(decoded);
  static constexpr decltype(&add_integer_tile<Ready, 3>) kTiles[] = {
      add_integer_tile<Ready, 3>, add_integer_tile<Ready, 4>, add_integer_tile<Ready, 5>, add_integer_tile<Ready, 6>};
  // Even tiles: one of a row or two would wait for its loads.
  for (int tiles = (count + kTileRows - 1) / kTileRows, row = 0; tiles; --tiles) {
    const int size = (count - row) / tiles;
    kTiles[size - 3](span, rows + row, out + row * kPanel);
    row += size;
  }
}

// out[count][kPanel] = rows * panel. `next` is the panel that this thread will want afterwards.
template <class Format>
void multiply_integers(Panel panel, Panel next, const float* const* rows, int count, float* out) {
  using Kind = typename Format::Operands;
  static constexpr decltype(&add_integer_tile<Format, 1>) kTiles[kInlineRows] = {
      add_integer_tile<Format, 1>, add_integer_tile<Format, 2>, add_integer_tile<Format, 3>, add_integer_tile<Format, 4>};
  const Projection& of = panel.of;
  const int block = row_block(of), most = kSpanBlocks / Kind::kValueBytes, stored_bytes = block / Format::kInputs * kStepBytes;
  alignas(kLine) float scales[kSpanBlocks][kPanel];
  alignas(kLine) uint32_t centres[kSpanBlocks][kPanel];
  __builtin_memset(out, 0, 4 * count * kPanel);
  for (int first = 0, blocks = of.inputs / block; first < blocks; first += most) {
    const int64_t offset = int64_t{first} * stored_bytes;
    Span span{panel.values() + offset, next.prefetcher(offset),
              blocks - first < most ? blocks - first : most, block, int64_t{first} * block_bytes<Kind>(block)};
    for (int b = 0, own = -1, group = first * block / of.block, left = of.block - first * block % of.block; b < span.blocks; ++b) {
      if (b == 0 || left == 0) {
        if (b) ++group, left = of.block;
        const int at = group * kPanel * scale_bytes(of.scale);
        for (int line = 0; line < kPanel * scale_bytes(of.scale); line += kLine) __builtin_prefetch(next.scales() + at + line, 0, 2);
        decode_scales(of.scale, panel.scales() + at, Format::kUnit, scales[++own]);
        if constexpr (Format::kCentred) {
          __builtin_prefetch(next.zero_points(group), 0, 2);
          MOE_UNROLL for (int column = 0; column < kPanel; column += kLanes)
            store(centres[own] + column, Format::centre_of(load_int8(panel.zero_points(group) + column)));
        }
      }
      span.scales[b] = scales[own], span.centres[b] = centres[own], left -= block;
    }
    if (count <= kInlineRows) kTiles[count - 1](span, rows, out);
    else add_decoded_span<Format>(span, rows, count, out);
  }
  apply_factors(panel, count, out);
}

}  // namespace
}  // namespace moe
