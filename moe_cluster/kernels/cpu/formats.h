// How each weight format is read from a panel. One step of a panel holds kInputs inputs for each of its outputs.
//
// `at` gives input `i` of a step for one vector of outputs. The true weights are that, times the scale, times kUnit.
#pragma once

#include "job.h"
#include "vectors.h"

namespace moe {
namespace {

template <int Inputs, int BytesPerOutput>
struct Layout {
  static constexpr int kInputs = Inputs;
  static constexpr int kVectorBytes = BytesPerOutput * kLanes, kStepBytes = BytesPerOutput * kPanel;
  static constexpr float kUnit = 1;
  static constexpr bool kPairs = false;   // multiplies bfloat16 rows, two inputs at once
  static constexpr bool kCostly = true;   // worth decoding once for many rows
};

struct Float32 : Layout<1, 4> {
  static constexpr bool kCostly = false;
  static MOE_INLINE Floats at(const uint8_t* vector, int) { return load<Floats>(vector); }
};

struct Float16 : Layout<1, 2> {
  static MOE_INLINE Floats at(const uint8_t* vector, int) { return from_float16(load<Halves>(vector)); }
};

struct Bfloat16 : Layout<2, 4> {
  static constexpr bool kCostly = false;
  static MOE_INLINE Floats at(const uint8_t* vector, int i) {
    if (i == 0) return (Floats)(load<Words>(vector) << 16);
    // Loads the word and the mask afresh: AVX2's tile has no register to spare for either.
    static const Words kUpperHalf = Words{} + 0xffff0000;
    const Words* mask = &kUpperHalf;
    asm("" : "+r"(vector), "+r"(mask));
    return (Floats)(load<Words>(vector) & *mask);
  }
};

struct Fp8 : Layout<1, 1> {
  static constexpr float kUnit = 256;  // e4m3's bits, placed in a float16, are 2^8 too small
  static MOE_INLINE Floats at(const uint8_t* vector, int) {
    return from_float16(load_int8_as_halves(vector) << 7 & 0xbf80);
  }
};

struct Int8 : Layout<1, 1> {
  static MOE_INLINE Floats at(const uint8_t* vector, int) { return to_floats(load_int8(vector)); }
};

// A word's lower half holds the even inputs, and its upper half the odd ones.
struct Fp4 : Layout<8, 4> {
  static constexpr float kUnit = 0x1p-25f;  // twice the value, in the top byte
  static MOE_INLINE Floats at(const uint8_t* vector, int i) {
    const int nibble = i / 2 + i % 2 * 4;
    return to_floats(byte_on_top(twice_e2m1<0>(load<Words>(vector) >> (nibble % 2 * 4) & 0x0f0f0f0f), nibble / 2));
  }
};

// In the same order.
struct Int4 : Layout<8, 4> {
  static constexpr float kUnit = 0x1p-28f;  // the value, in the top nibble
  static MOE_INLINE Floats at(const uint8_t* vector, int i) {
    const int nibble = i / 2 + i % 2 * 4;
    return to_floats(byte_on_top(load<Words>(vector) << (4 - nibble % 2 * 4) & 0xf0f0f0f0, nibble / 2));
  }
};

constexpr int scale_bytes(Scale kind) { return kind == Scale::kFloat32 ? 4 : kind >= Scale::kE4m3 ? 1 : 2; }

// One block's scales for a panel, each times `unit`.
MOE_INLINE void decode_scales(Scale kind, const uint8_t* from, float unit, float* to) {
#define MOE_EACH(value) \
  MOE_UNROLL for (int at = 0; at < kPanel; at += kLanes) store(to + at, value); \
  break
  switch (kind) {
    case Scale::kFloat32: MOE_EACH(load<Floats>(from + 4 * at) * unit);
    case Scale::kFloat16: MOE_EACH(from_float16(load<Halves>(from + 2 * at)) * unit);
    case Scale::kBfloat16: MOE_EACH(from_bfloat16(load<Halves>(from + 2 * at)) * unit);
    case Scale::kE4m3: MOE_EACH(Fp8::at(from + at, 0) * (Fp8::kUnit * unit));
    case Scale::kE8m0: MOE_EACH((Floats)(((Words)load_int8(from + at) & 0xff) << 23) * unit);
  }
#undef MOE_EACH
}

// For the instruction that multiplies bfloat16 in pairs. `pair` gives inputs 2p and 2p + 1, which bfloat16 holds exactly.
template <class Format>
struct Pairs : Format {
  static constexpr int kInputs = 2, kStepBytes = 2 * Format::kStepBytes;
  static constexpr bool kPairs = true;
  static MOE_INLINE Words pair(const uint8_t* vector, int) {
    return (Words)Format::at(vector, 0) >> 16 | (Words)Format::at(vector + Format::kStepBytes, 0);
  }
};

template <>
struct Pairs<Bfloat16> : Bfloat16 {
  static constexpr bool kPairs = true;
  static MOE_INLINE Words pair(const uint8_t* vector, int) { return load<Words>(vector); }
};

template <>
struct Pairs<Int4> : Int4 {
  static constexpr bool kPairs = true;
  static MOE_INLINE Words pair(const uint8_t* vector, int p) { return (Words)at(vector, 2 * p) >> 16 | (Words)at(vector, 2 * p + 1); }
};

template <>
struct Pairs<Fp4> : Fp4 {
  static constexpr bool kPairs = true;
#if defined(MOE_AVX512)
  static constexpr float kUnit = 1;
  static MOE_INLINE Words pair(const uint8_t* vector, int p) { return e2m1_as_bfloat16(load<Words>(vector) >> 4 * p); }
#else
  static MOE_INLINE Words pair(const uint8_t* vector, int p) { return (Words)at(vector, 2 * p) >> 16 | (Words)at(vector, 2 * p + 1); }
#endif
};

}  // namespace
}  // namespace moe
