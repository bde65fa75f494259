// Rows as integers, and the dot products that multiply them by 4-bit and 8-bit weights.
//
// A row is a run of blocks of at most 32 inputs, each with a scale of its own. A block's products are summed exactly, in
// integers, so every instruction set and tile shape gives the same sum.
//
// In `Form::kShorts` a block's scale is a power of two. So every bfloat16 value down to a 128th of the block's largest
// is held exactly, and a smaller one to within a 32,768th of the largest. A block with many such small values has
// an outlier, which the weights may ignore. It keeps its bfloat16 bits, and is multiplied as floats.
#pragma once

#include <cstddef>
#include <type_traits>

#include "formats.h"

namespace moe {
namespace {

// Its values follow it: bytes for `Quads`, and 16-bit integers for `Twos`.
struct BlockHead {
  float scale;
  uint32_t start;  // What the sum starts from. It cancels the offset that makes the weights unsigned.
  uint32_t sum;    // of its values, in the form of `start`
};

constexpr uint32_t kLeftAsFloats = 0x80000000;  // a scale of -0, so that the integer sum adds nothing

// Four unsigned bytes of weights meet four signed bytes of a row in each word.
//
// Without a dot instruction the sums are 16-bit, two to a word. They may wrap on the way, but they end within
// 16 * 16 * 127. So weights must lie within 16 of zero, and no pair of products can saturate.
struct Quads {
  static constexpr int kInputs = 4, kValueBytes = 1;
  static MOE_INLINE Words dot(Words sums, Words weights, Words row) { return dot_quads(sums, weights, row); }
  // A small whole number for each output, and its product with a block's sum.
  static MOE_INLINE Words factor(Ints number) { return kWideDot ? (Words)number : ((Words)number & 0xffff) | (Words)number << 16; }
  static MOE_INLINE Words times(Words factor, Words sum) { return kWideDot ? factor * sum : (Words)((UnsignedShorts)factor * (UnsignedShorts)sum); }
  static MOE_INLINE Ints total(Words sums) { return kWideDot ? (Ints)sums : (Ints)dot_twos(Words{}, sums, Words{} + 0x10001); }
};

// Two 16-bit weights meet two 16-bit values. Of four inputs, one word holds the even ones and the next the odd ones.
struct Twos {
  static constexpr int kInputs = 2, kValueBytes = 2;
  static MOE_INLINE Words dot(Words sums, Words weights, Words row) { return dot_twos(sums, weights, row); }
  static MOE_INLINE Words factor(Ints number) { return (Words)number; }
  static MOE_INLINE Words times(Words factor, Words sum) { return factor * sum; }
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
  using Uncentred = void;  // Codes that are quicker for a row or two, if the zero points are then taken off the sums.
  static constexpr bool kShorts = false;  // Its rows are in `Form::kShorts`.
};

struct Fp4Codes : Codes<Quads, 2, 12> {
  static constexpr float kUnit = 0.5f;
  static MOE_INLINE Words part(Words stored, int part, const uint32_t*) { return twice_e2m1<12>(nibbles(stored, part)); }
};

// A nibble holds its value plus 8.
struct Int4Codes : Codes<Quads, 2, 8> {
  static MOE_INLINE Words part(Words stored, int part, const uint32_t*) { return nibbles(stored, part); }
};

struct CentredInt4Codes : Codes<Quads, 2, 16> {
  using Uncentred = Int4Codes;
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

// A 4-bit format's bytes, widened to 16 bits.
template <class Format>
struct WidenedCodes : Format {
  using Operands = Twos;
  using Uncentred = std::conditional_t<Format::kCentred, WidenedCodes<Int4Codes>, void>;
  static constexpr int kParts = 4;
  static MOE_INLINE Words part(Words stored, int part, const uint32_t* centre) {
    if constexpr (std::is_same_v<Format, Int4Codes>) return (Words)((UnsignedShorts)stored >> (part % 2 * 8 + part / 2 * 4) & 15);
    const UnsignedShorts bytes = (UnsignedShorts)Format::part(stored, part / 2, centre);
    return (Words)(part % 2 ? bytes >> 8 : bytes & 0xff);
  }
};

template <class Format>
struct ForShorts : Format {
  static constexpr bool kShorts = true;
};

// Operands that were made ready in a buffer.
template <class Kind>
struct ReadyCodes : Codes<Kind, 1, 0> {
  static MOE_INLINE Words part(Words stored, int, const uint32_t*) { return stored; }
};

// Calls `use` with the codes of this projection's format.
template <class Use>
MOE_INLINE void with_codes(Form form, const Projection& of, Use use) {
  const auto either = [&](auto for_bytes, auto for_shorts) {
    if constexpr (kShortDot)
      if (form == Form::kShorts) return use(ForShorts<decltype(for_shorts)>{});
    use(for_bytes);
  };
  const auto narrow = [&](auto codes) { either(codes, WidenedCodes<decltype(codes)>{}); };
  if (of.element == Element::kInt4) return of.zero_points ? narrow(CentredInt4Codes{}) : narrow(Int4Codes{});
  if (of.element != Element::kInt8) return narrow(Fp4Codes{});
  if (of.zero_points) return either(CentredInt8Codes{}, CentredInt8Codes{});
  either(std::conditional_t<kWideDot, Int8Codes, WidenedInt8Codes>{}, WidenedInt8Codes{});
}

// A row's blocks never straddle the weights' own, which are multiples of 8.
MOE_INLINE int row_block(const Projection& of) { return of.block % 32 == 0 ? 32 : of.block % 16 == 0 ? 16 : 8; }

template <class Kind>
constexpr int block_bytes(int block) { return sizeof(BlockHead) + block * Kind::kValueBytes; }

// Blocks are rounded eight values at a time, whatever the instruction set's own width.
typedef float EightFloats __attribute__((vector_size(32)));
typedef int32_t EightInts __attribute__((vector_size(32)));

// Every lane becomes `join` of all. Without `whole`, it leaves out the lanes of the other half of each four.
template <class Join>
MOE_INLINE EightInts across(EightInts v, Join join, bool whole = true) {
  v = join(v, EightInts{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]});
  v = join(v, EightInts{v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]});
  return whole ? join(v, EightInts{v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]}) : v;
}

MOE_INLINE EightInts larger(EightInts a, EightInts b) { return a > b ? a : b; }
MOE_INLINE EightInts plus(EightInts a, EightInts b) { return a + b; }

template <class Kind>
MOE_INLINE void store_values(uint8_t* to, EightInts v) {
  typedef int8_t EightBytes __attribute__((vector_size(8)));
  typedef int16_t EightShorts __attribute__((vector_size(16)));
  if constexpr (Kind::kValueBytes == 1) store(to, __builtin_convertvector(__builtin_convertvector(v, EightShorts), EightBytes));
  else store(to, __builtin_convertvector(EightInts{v[0], v[2], v[1], v[3], v[4], v[6], v[5], v[7]}, EightShorts));
}

// As bytes, the block's largest value becomes 127. A NaN or an infinity becomes its scale, and so reaches the answer.
template <class Format, int Block>
void round_block(const float* from, uint8_t* to, int tolerance) {
  using Kind = typename Format::Operands;
  constexpr int kVectors = Block / 8, kOne = 1 << 23;  // in an exponent
  uint8_t* const values = to + sizeof(BlockHead);
  EightInts sizes[kVectors], peaks{};
  MOE_UNROLL for (int v = 0; v < kVectors; ++v) peaks = larger(peaks, sizes[v] = load<EightInts>(from + 8 * v) & 0x7fffffff);
  const int32_t largest = across(peaks, larger)[0];
  float scale, inverse;
  if constexpr (Format::kShorts) {
    const int32_t power = largest < 15 * kOne ? 15 * kOne : largest & 0x7f800000;  // Any less would leave no scale.
    EightInts excess{};  // of small values over those that are tolerated, in quarters
    MOE_UNROLL for (int v = 0; v < kVectors; ++v) excess += (sizes[v] > 0) & (((sizes[v] < power - 6 * kOne) & 4) - tolerance);
    if (power == 0x7f800000 || (largest >= 15 * kOne && across(excess, plus)[0] >= 0)) {
      store(to, BlockHead{load<float>(&kLeftAsFloats), 0, 0});
      MOE_UNROLL for (int v = 0; v < kVectors; ++v) store_values<Kind>(values + 16 * v, load<EightInts>(from + 8 * v) >> 16);
      return;
    }
    const uint32_t bits[] = {uint32_t(power - 14 * kOne), 268u * kOne - power};
    scale = load<float>(bits), inverse = load<float>(bits + 1);
  } else {
    const float peak = load<float>(&largest);
    scale = peak * (1.f / 127), inverse = peak > 0x1p-118f ? 127 / peak : 0;  // Any less would give an infinity.
  }
  EightInts sums{};
  MOE_UNROLL for (int v = 0; v < kVectors; ++v) {
    const EightInts whole = (EightInts)(load<EightFloats>(from + 8 * v) * inverse + 0x1.8p23f) - 0x4b400000;  // The sum rounds.
    store_values<Kind>(values + 8 * Kind::kValueBytes * v, whole);
    sums += whole;
  }
  sums = across(sums, plus, false);
  const auto times = [&](uint32_t factor) {
    const uint32_t low = factor * sums[0], high = factor * sums[2];
    return kWideDot || Kind::kValueBytes == 2 ? low + high : (low & 0xffff) | high << 16;
  };
  // Field by field: read back whole from the stack, the head would wait for its parts to reach the cache.
  store(to + offsetof(BlockHead, scale), scale);
  store(to + offsetof(BlockHead, start), times(-Format::kOffset));
  store(to + offsetof(BlockHead, sum), times(1));
}

// Rounds one panel's width of a row for this projection. A rounded row takes less room than its floats would.
void round_inputs(const Job& job, const Projection& of, const float* from, int first, float* row) {
  // Quarters of a block that may be small beside its largest. An activation is a product, and so is often small.
  const int tolerance = &of == &job.down ? 2 : 1;
  with_codes(job.form, of, [&](auto format) {
    using Format = decltype(format);
    const int block = row_block(of), bytes = block_bytes<typename Format::Operands>(block);
    uint8_t* to = reinterpret_cast<uint8_t*>(row) + first / block * bytes;
    const auto round = block == 32 ? round_block<Format, 32> : block == 16 ? round_block<Format, 16> : round_block<Format, 8>;
    for (int at = 0; at < kPanel; at += block, to += bytes) round(from + at, to, tolerance);
  });
}

}  // namespace
}  // namespace moe
