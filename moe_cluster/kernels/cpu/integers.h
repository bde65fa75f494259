// Rows rounded to int8, and the integer dot products that multiply them by 4-bit and 8-bit weights.
//
// A row is a run of blocks of at most 32 inputs, each with a scale of its own. A block's products are summed exactly, in
// integers, so every instruction set and tile shape gives the same sum.
#pragma once

#include "job.h"
#include "vectors.h"

namespace moe {
namespace {

// Its values follow it: bytes for `Quads`, and 16-bit integers for `Twos`.
struct BlockHead {
  float scale;
  uint32_t start;  // What the sum starts from. It cancels the offset that makes the weights unsigned.
};

// Four unsigned bytes of weights meet four signed bytes of a row in each word.
//
// Without a dot instruction the sums are 16-bit, two to a word. They may wrap on the way, but they end within
// 16 * 16 * 127. So weights must lie within 16 of zero, and no pair of products can saturate.
struct Quads {
  static constexpr int kInputs = 4, kValueBytes = 1;
  static MOE_INLINE Words dot(Words sums, Words weights, Words row) { return dot_quads(sums, weights, row); }
  static MOE_INLINE Ints total(Words sums) { return kWideDot ? (Ints)sums : (Ints)dot_twos(Words{}, sums, Words{} + 0x10001); }
};

// Two 16-bit weights meet two 16-bit values. Of four inputs, one word holds the even ones and the next the odd ones.
struct Twos {
  static constexpr int kInputs = 2, kValueBytes = 2;
  static MOE_INLINE Words dot(Words sums, Words weights, Words row) { return dot_twos(sums, weights, row); }
  static MOE_INLINE Ints total(Words sums) { return (Ints)sums; }
};

// How each format's stored words become operands. One stored word gives kParts operands for its output.
// `centre` is what `centre_of` made of that output's zero point.
template <class Kind, int Parts, int Offset>
struct Codes {
  using Operands = Kind;
  static constexpr int kParts = Parts, kInputs = Parts * Kind::kInputs, kOffset = Offset;
  static constexpr float kUnit = 1;
  static constexpr bool kCentred = false;
};

// The low nibbles hold four inputs, and the high ones the next four.
MOE_INLINE Words nibbles(Words stored, int part) { return stored >> 4 * part & 0x0f0f0f0f; }

struct Fp4Codes : Codes<Quads, 2, 12> {
  static constexpr float kUnit = 0.5f;
  static MOE_INLINE Words part(Words stored, int part, const uint32_t*) { return twice_e2m1<12>(nibbles(stored, part)); }
};

// A nibble holds its value plus 8.
struct Int4Codes : Codes<Quads, 2, 8> {
  static MOE_INLINE Words part(Words stored, int part, const uint32_t*) { return nibbles(stored, part); }
};

struct CentredInt4Codes : Codes<Quads, 2, 16> {
  static constexpr bool kCentred = true;
  static MOE_INLINE Words centre_of(Ints zero_point) { return (Words)(8 - zero_point) * 0x01010101; }
  static MOE_INLINE Words part(Words stored, int part, const uint32_t* centre) { return nibbles(stored, part) + load<Words>(centre); }
};

struct Int8Codes : Codes<Quads, 1, kSignedDot ? 0 : 128> {
  static MOE_INLINE Words part(Words stored, int, const uint32_t*) { return kSignedDot ? stored : stored ^ 0x80808080; }
};

struct WidenedInt8Codes : Codes<Twos, 2, 0> {
  static MOE_INLINE Words part(Words stored, int part, const uint32_t*) {
    return (Words)((Shorts)((UnsignedShorts)stored << (8 - 8 * part)) >> 8);
  }
};

struct CentredInt8Codes : WidenedInt8Codes {
  static constexpr bool kCentred = true;
  static MOE_INLINE Words centre_of(Ints zero_point) { return ((Words)zero_point & 0xffff) * 0x10001; }
  static MOE_INLINE Words part(Words stored, int part, const uint32_t* centre) {
    return (Words)((Shorts)WidenedInt8Codes::part(stored, part, nullptr) - load<Shorts>(centre));
  }
};

// Operands that were made ready in a buffer.
template <class Kind>
struct ReadyCodes : Codes<Kind, 1, 0> {
  static MOE_INLINE Words part(Words stored, int, const uint32_t*) { return stored; }
};

// Calls `use` with the codes of this projection's format.
template <class Use>
MOE_INLINE void with_codes(const Projection& of, Use use) {
  if (of.element == Element::kInt4) return of.zero_points ? use(CentredInt4Codes{}) : use(Int4Codes{});
  if (of.element != Element::kInt8) return use(Fp4Codes{});
  if (of.zero_points) return use(CentredInt8Codes{});
  if constexpr (kWideDot) use(Int8Codes{});
  else use(WidenedInt8Codes{});
}

// A row's blocks never straddle the weights' own, which are multiples of 8.
MOE_INLINE int row_block(const Projection& of) { return of.block % 32 == 0 ? 32 : of.block % 16 == 0 ? 16 : 8; }

template <class Kind>
constexpr int block_bytes(int block) { return sizeof(BlockHead) + block * Kind::kValueBytes; }

// The block's largest value becomes 127. A NaN or an infinity becomes its scale, and so reaches the answer.
template <class Format, int Block>
MOE_INLINE void round_block(const float* from, uint8_t* to) {
  using Kind = typename Format::Operands;
  int32_t bits[Block], largest = 0;
  __builtin_memcpy(bits, from, sizeof bits);
  _Pragma("GCC unroll 1") for (int i = 0; i < Block; ++i) largest = (bits[i] & 0x7fffffff) > largest ? bits[i] & 0x7fffffff : largest;
  const float peak = load<float>(&largest), inverse = peak > 0x1p-118f ? 127 / peak : 0;  // Any less would give an infinity.
  int32_t whole[Block];
  _Pragma("GCC unroll 1") for (int i = 0; i < Block; ++i) {
    const float shifted = from[i] * inverse + 0x1.8p23f;  // The sum rounds to a whole number.
    whole[i] = load<int32_t>(&shifted) - 0x4b400000;
  }
  uint32_t sums[4] = {};
  for (int i = 0; i < Block; i += 4)
    for (int lane = 0; lane < 4; ++lane) sums[lane] += whole[i + lane];
  const uint32_t low = -Format::kOffset * (sums[0] + sums[1]), high = -Format::kOffset * (sums[2] + sums[3]);
  store(to, BlockHead{peak * (1.f / 127), kWideDot ? low + high : (low & 0xffff) | high << 16});
  if constexpr (Kind::kValueBytes == 1) {
    int8_t values[Block];
    for (int i = 0; i < Block; ++i) values[i] = whole[i];
    __builtin_memcpy(to + sizeof(BlockHead), values, sizeof values);
  } else {
    int16_t values[Block];
    for (int i = 0; i < Block; i += 4)
      values[i] = whole[i], values[i + 1] = whole[i + 2], values[i + 2] = whole[i + 1], values[i + 3] = whole[i + 3];
    __builtin_memcpy(to + sizeof(BlockHead), values, sizeof values);
  }
}

// Rounds one panel's width of a row for this projection. A rounded row takes less room than its floats would.
void round_inputs(const Projection& of, const float* from, int first, float* row) {
  with_codes(of, [&](auto format) {
    using Format = decltype(format);
    const int block = row_block(of), bytes = block_bytes<typename Format::Operands>(block);
    uint8_t* to = reinterpret_cast<uint8_t*>(row) + first / block * bytes;
    const auto round = block == 32 ? round_block<Format, 32> : block == 16 ? round_block<Format, 16> : round_block<Format, 8>;
    for (int at = 0; at < kPanel; at += block, to += bytes) round(from + at, to);
  });
}

}  // namespace
}  // namespace moe
