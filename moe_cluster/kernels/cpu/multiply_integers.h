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
constexpr int kInlineRows = kLanes == 16 ? 6 : 4;  // More rows than this share weights that were decoded into a buffer.
// The tallest tile for those. With 32 registers, three rows keep their results in them from block to block.
constexpr int kReadyRows = kLanes == 16 ? 3 : kTileRows;

constexpr int at_most(int value, int limit) { return value < limit ? value : limit; }

// A run of blocks, whose weights stay in L1 while all rows pass them.
struct Span {
  const uint8_t* weights;
  Prefetcher ahead;
  int blocks, block;
  int64_t offset;  // of its first block, in a row
  int own[kSpanBlocks];  // where each block's entries start in these two; blocks may share them
  const float* scales;
  const int8_t* zero_points;
  int prefetches = 0;  // for each block, by a tile of decoded weights
};

// One block's zero points, as its codes want them.
template <class Format>
struct Centres {
  alignas(kLine) uint32_t words[kPanel];

  MOE_INLINE explicit Centres(const int8_t* zero_points) {
    if constexpr (Format::kCentred)
      MOE_UNROLL for (int at = 0; at < kPanel; at += kLanes) store(words + at, Format::centre_of(load_int8(zero_points + at)));
  }
};

// Decoding needs registers of its own, so those tiles are narrower. A lone row reads its weights straight through.
template <class Format>
constexpr int integer_tile_vectors(int rows) {
  const bool is_ready = std::is_same_v<Format, ReadyCodes<typename Format::Operands>>;
  return tile_vectors(is_ready || (rows == 1 && Format::kParts < 4) ? rows : rows < 3 ? 3 : kTileRows);
}

// A `Block` of 0 stands for any size. With `ZeroPoints` the codes leave those in, and they come off the sums.
// Returns whether it passed over a block that was left as floats.
template <class Format, int Rows, int Block, bool ZeroPoints>
MOE_INLINE bool add_integer_blocks(const Span& span, const float* const* row_list, float* __restrict out) {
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
  uint32_t scale_bits = 0;
  constexpr bool kKeepsResults = kPasses == 1 && 2 * Rows * kVectors <= kAccumulators;
  Floats results[Rows * kVectors];
  if constexpr (kKeepsResults) MOE_UNROLL for (int n = 0; n < Rows * kVectors; ++n) results[n] = load<Floats>(out + n * kLanes);
  for (int b = 0; b < span.blocks; ++b, weights += steps * kStepBytes, at += block_bytes<Kind>(block)) {
    const float* const scales = span.scales + span.own[b];
    const int8_t* const zero_points = span.zero_points + span.own[b];
    const Centres<Format> centres(zero_points);
    if constexpr (kPasses == 1 && !kKeepsResults) asm("" : "+r"(out));  // A compiler would keep them on the stack as well.
    if constexpr (std::is_same_v<Kind, Twos>) MOE_UNROLL for (int r = 0; r < Rows; ++r) scale_bits |= load<uint32_t>(rows[r] + at);
    for (int n = 0; kReady && n < span.prefetches; ++n) ahead.next_lines();
    _Pragma("GCC unroll 1") for (int column = 0; column < kPanel; column += kVectors * kLanes) {
      Words sums[Rows][kVectors];
      MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Words offset = ZeroPoints ? Kind::factor(-Format::kOffset - load_int8(zero_points + column + v * kLanes)) : Words{};
        MOE_UNROLL for (int r = 0; r < Rows; ++r) {
          const auto head = [&](size_t field) { return Words{} + load<uint32_t>(rows[r] + at + field); };
          sums[r][v] = ZeroPoints ? Kind::times(offset, head(offsetof(BlockHead, sum))) : head(offsetof(BlockHead, start));
        }
      }
      _Pragma("GCC unroll 8") for (int step = 0; step < steps; ++step) {
        if (!kReady && (Block && steps >= kPasses ? step % kPasses == 0 : column == 0)) ahead.next_lines();
        const uint8_t* const stored = weights + step * kStepBytes + 4 * column;
        const auto operand = [&](int v, int part) {
          return Format::part(load<Words>(stored + 4 * v * kLanes), part, centres.words + column + v * kLanes);
        };
        const auto values = [&](int r, int part) {
          return Words{} + load<uint32_t>(rows[r] + at + sizeof(BlockHead) + 4 * (step * Format::kParts + part));
        };
        if constexpr (Rows < kVectors) {  // The fewer of the two stay in registers.
          MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
            MOE_UNROLL for (int part = 0; part < Format::kParts; ++part) {
              Words operands = operand(v, part);
              if constexpr (kReady) operands = in_register(operands);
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
          const Floats block_sum = to_floats(Kind::total(sums[r][v]));
          if constexpr (kKeepsResults) results[r * kVectors + v] = multiply_add(block_sum, both, results[r * kVectors + v]);
          else store(total, multiply_add(block_sum, both, load<Floats>(total)));
        }
      }
    }
  }
  if constexpr (kKeepsResults) MOE_UNROLL for (int n = 0; n < Rows * kVectors; ++n) store(out + n * kLanes, results[n]);
  return scale_bits & kLeftAsFloats;
}

template <class Format, int Rows>
__attribute__((noinline)) bool add_integer_tile(const Span& span, const float* const* rows, float* out) {
  constexpr bool kZeroPoints = !std::is_void_v<typename Format::Uncentred>;
  using Own = std::conditional_t<kZeroPoints, typename Format::Uncentred, Format>;
#if defined(MOE_AVX2) || defined(MOE_AVX512) || defined(MOE_NEON)
  if (span.block == 32) return add_integer_blocks<Own, Rows, 32, kZeroPoints>(span, rows, out);
  if (span.block == 16) return add_integer_blocks<Own, Rows, 16, kZeroPoints>(span, rows, out);
#endif
  return add_integer_blocks<Own, Rows, 0, kZeroPoints>(span, rows, out);
}

// Calls the tile of `count` rows.
template <class Format, int Fewest, int Most>
MOE_INLINE bool add_integer_rows(const Span& span, const float* const* rows, int count, float* out) {
  if constexpr (Fewest < Most)
    if (count > Fewest) return add_integer_rows<Format, Fewest + 1, Most>(span, rows, count, out);
  return add_integer_tile<Format, Fewest>(span, rows, out);
}

template <class Format>
void add_decoded_blocks(Span span, const float* const* rows, int count, float* out, bool* left_floats) {
  using Ready = ReadyCodes<typename Format::Operands>;
  alignas(kLine) uint32_t decoded[kSpanBlocks * 32 / Quads::kInputs][kPanel];
  const int steps = span.block / Format::kInputs;
  for (int b = 0, step = 0; b < span.blocks; ++b) {
    const Centres<Format> centres(span.zero_points + span.own[b]);
    for (; step < (b + 1) * steps; ++step) {
      MOE_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
        const Words word = load<Words>(span.weights + step * kStepBytes + 4 * column);
        MOE_UNROLL for (int part = 0; part < Format::kParts; ++part)
          store(&decoded[step * Format::kParts + part][column], Format::part(word, part, centres.words + column));
      }
    }
  }
  span.weights = reinterpret_cast<const uint8_t*>(decoded);
  int unasked = steps;  // The tiles share the prefetching, since decoding is too brief to hide memory's time.
  // Even tiles: one of a row or two would wait for its loads.
  for (int tiles = (count + kReadyRows - 1) / kReadyRows, row = 0; tiles; --tiles) {
    const int size = (count - row) / tiles;
    span.prefetches = (unasked + tiles - 1) / tiles;
    if (add_integer_rows<Ready, (kReadyRows + 1) / 2, kReadyRows>(span, rows + row, size, out + row * kPanel))
      __builtin_memset(left_floats + row, true, size);
    span.ahead.at += span.prefetches * span.blocks * kLine;
    unasked -= span.prefetches;
    row += size;
  }
}

// The 16-bit operands of the longest blocks fit in L1 only half a span at a time.
template <class Format>
void add_decoded_span(const Span& span, const float* const* rows, int count, float* out, bool* left_floats) {
  using Kind = typename Format::Operands;
  const int most = kSpanBlocks * 32 / Kind::kValueBytes / span.block;
  const int steps = span.block / Format::kInputs;
  for (int first = 0; first < span.blocks; first += most) {
    Span part = span;
    part.weights += first * steps * kStepBytes;
    part.ahead.at += first * steps * kLine;
    part.blocks = at_most(span.blocks - first, most);
    part.offset += first * block_bytes<Kind>(span.block);
    for (int b = 0; b < part.blocks; ++b) part.own[b] = span.own[first + b];
    add_decoded_blocks<Format>(part, rows, count, out, left_floats);
  }
}

// The block `b` of one row, which was left as floats.
template <class Format>
void add_float_block(const Span& span, int b, const uint8_t* values, float* out) {
  const int steps = span.block / Format::kInputs;
  const uint8_t* weights = span.weights + b * steps * kStepBytes;
  Floats sums[kPanel / kLanes] = {};
  const Centres<Format> centres(span.zero_points + span.own[b]);
  for (int step = 0; step < steps; ++step, weights += kStepBytes) {
    for (int part = 0; part < Format::kParts; ++part, values += 4) {
      const Words two = Words{} + load<uint32_t>(values);
      MOE_UNROLL for (int v = 0; v < kPanel / kLanes; ++v) {
        const Words codes = Format::part(load<Words>(weights + 4 * v * kLanes), part, centres.words + v * kLanes);
        const Words exact = (Words)((Shorts)codes - int16_t{Format::kOffset});
        sums[v] = multiply_add((Floats)(two << 16), to_floats((Ints)(exact << 16) >> 16), sums[v]);
        sums[v] = multiply_add((Floats)(two & 0xffff0000), to_floats((Ints)exact >> 16), sums[v]);
      }
    }
  }
  for (int at = 0; at < kPanel; at += kLanes)
    store(out + at, multiply_add(sums[at / kLanes], load<Floats>(span.scales + span.own[b] + at), load<Floats>(out + at)));
}

template <class Format>
MOE_INLINE void add_float_blocks(const Span& span, const float* row, float* out) {
  const uint8_t* head = reinterpret_cast<const uint8_t*>(row) + span.offset;
  for (int b = 0; b < span.blocks; ++b, head += block_bytes<Twos>(span.block))
    if (load<uint32_t>(head) == kLeftAsFloats) add_float_block<Format>(span, b, head + sizeof(BlockHead), out);
}

// out[count][kPanel] = rows * panel. `next` is the panel that this thread will want afterwards.
template <class Format>
void multiply_integers(Panel panel, Panel next, const float* const* rows, int count, float* out) {
  using Kind = typename Format::Operands;
  const Projection& of = panel.of;
  const int block = row_block(of), blocks = of.inputs / block, stored_bytes = block / Format::kInputs * kStepBytes;
  const int blocks_per_scale = of.block / block, scale_size = scale_bytes(of.scale);
  alignas(kLine) float scales[kSpanBlocks * kPanel];
  __builtin_memset(out, 0, 4 * count * kPanel);
  bool left_floats[kGroupRows] = {};  // rows that may have such a block in this span
  int group = 0, used = 0;  // the weights' own block, and how many of the row's blocks it has met
  for (int first = 0; first < blocks; first += kSpanBlocks) {
    const int64_t offset = int64_t{first} * stored_bytes;
    const int first_group = group;
    Span span{panel.values() + offset, next.prefetcher(offset), at_most(blocks - first, kSpanBlocks), block,
              int64_t{first} * block_bytes<Kind>(block), {}, scales, Format::kCentred ? panel.zero_points(group) : nullptr};
    for (int b = 0; b < span.blocks; ++b) {
      span.own[b] = (group - first_group) * kPanel;
      if (++used == blocks_per_scale) ++group, used = 0;
    }
    const int groups = group - first_group + (used > 0), at = first_group * kPanel * scale_size;
    const uint8_t* const next_scales = next.scales() + at;
    for (int line = 0; line < groups * kPanel * scale_size; line += kLine) __builtin_prefetch(next_scales + line, 0, 2);
    if constexpr (Format::kCentred) {
      const int8_t* const next_zero_points = next.zero_points(first_group);
      for (int line = 0; line < groups * kPanel; line += kLine) __builtin_prefetch(next_zero_points + line, 0, 2);
    }
    decode_scales(of.scale, panel.scales() + at, Format::kUnit, scales, groups);
    if (count > kInlineRows) add_decoded_span<Format>(span, rows, count, out, left_floats);
    else if (add_integer_rows<Format, 1, kInlineRows>(span, rows, count, out)) __builtin_memset(left_floats, true, count);
    if constexpr (Format::kShorts)
      for (int r = 0; r < count; ++r)
        if (left_floats[r]) add_float_blocks<Format>(span, rows[r], out + r * kPanel), left_floats[r] = false;
  }
  apply_factors(panel, count, out);
}

}  // namespace
}  // namespace moe
