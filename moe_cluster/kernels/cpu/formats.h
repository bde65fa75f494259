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
  static constexpr bool kCostly = kLanes < 8;  // Wider builds have an instruction for it.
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

// e4m3's bits, placed in a float16, are 2^8 too small.
struct Fp8 : Layout<2, 2> {
  static constexpr float kUnit = 256;

  // A step's inputs for `Outputs` outputs, as `Float16` reads them. CPUs convert those from memory far quicker than from
  // a register.
  template <int Outputs>
  static MOE_INLINE void stage(const uint8_t* step, uint16_t (&staged)[2][Outputs]) {
    MOE_UNROLL for (int at = 0; at < Outputs; at += 2 * kLanes) {
      const UnsignedShorts two = load<UnsignedShorts>(step + 2 * at);
      store(staged[0] + at, (UnsignedShorts)((Shorts)(two << 8) >> 1) & 0xbf80);
      store(staged[1] + at, (UnsignedShorts)((Shorts)two >> 1) & 0xbf80);
    }
    asm("" : "+m"(staged));
  }
};

// These two are for blocks that are no multiple of 8. Each step is one input.
struct LoneFp8 : Layout<1, 1> {
  static constexpr float kUnit = Fp8::kUnit;
  static MOE_INLINE Floats at(const uint8_t* vector, int) { return from_float16(load_int8_as_halves(vector) << 7 & 0xbf80); }
};

struct LoneInt8 : Layout<1, 1> {
  static MOE_INLINE Floats at(const uint8_t* vector, int) { return to_floats(load_int8(vector)); }
};

struct Int8 : Layout<4, 4> {
  static constexpr float kUnit = 0x1p-24f;  // the value, in the top byte
  static MOE_INLINE Floats at(const uint8_t* vector, int i) { return to_floats(byte_on_top(load<Words>(vector), i)); }
};

// A word's low nibbles hold four inputs, and its high ones the next four.
MOE_INLINE Words nibbles(Words stored, int part) { return stored >> 4 * part & 0x0f0f0f0f; }

struct Fp4 : Layout<8, 4> {
  static constexpr float kUnit = 0x1p-25f;  // twice the value, in the top byte
  static MOE_INLINE Floats at(const uint8_t* vector, int i) {
    return to_floats(byte_on_top(twice_e2m1<0>(nibbles(load<Words>(vector), i / 4)), i % 4));
  }
};

// A nibble holds its value plus 8.
struct Int4 : Layout<8, 4> {
  static constexpr float kUnit = 0x1p-28f;  // the value, in the top nibble
  static MOE_INLINE Floats at(const uint8_t* vector, int i) {
    return to_floats(byte_on_top((load<Words>(vector) ^ 0x88888888) << (4 - i / 4 * 4) & 0xf0f0f0f0, i % 4));
  }
};

constexpr int scale_bytes(Scale kind) { return kind == Scale::kFloat32 ? 4 : kind >= Scale::kE4m3 ? 1 : 2; }

// The scales of some blocks for a panel, each times `unit`.
MOE_INLINE void decode_scales(Scale kind, const uint8_t* from, float unit, float* to, int blocks = 1) {
#define MOE_EACH(value) \
  for (int first = 0; first < blocks * kPanel; first += kPanel) \
    MOE_UNROLL for (int column = 0, at = first; column < kPanel; column += kLanes, at += kLanes) store(to + at, value); \
  break
  switch (kind) {
    case Scale::kFloat32: MOE_EACH(load<Floats>(from + 4 * at) * unit);
    case Scale::kFloat16: MOE_EACH(from_float16(load<Halves>(from + 2 * at)) * unit);
    case Scale::kBfloat16: MOE_EACH(from_bfloat16(load<Halves>(from + 2 * at)) * unit);
    case Scale::kE4m3: MOE_EACH(LoneFp8::at(from + at, 0) * (Fp8::kUnit * unit));
    case Scale::kE8m0: MOE_EACH((Floats)(((Words)load_int8(from + at) & 0xff) << 23) * unit);
  }
#undef MOE_EACH
}

// For the instruction that multiplies bfloat16 in pairs. `pair` gives inputs 2p and 2p + 1, which bfloat16 holds exactly.
template <class Format>
struct Pairs;

#if defined(MOE_PAIRS)
template <>
struct Pairs<Fp8> : Fp8 {
  static constexpr bool kPairs = true;
  static MOE_INLINE Words pair(const uint8_t* vector, int) {
    // A normal number needs only its exponent raised. What makes a subnormal one normal depends on its three bits.
    constexpr UnsignedShorts kForSubnormal = {0, 0x36f0, 0x3760, 0x3790, 0x37c0, 0x37d0, 0x37e0, 0x37f0};
    const UnsignedShorts codes = load_int8_as_shorts(vector), for_normal = UnsignedShorts{} + (112 << 7);
    return (Words)((codes << 4 & 0x87f0) + look_up_unless(codes, 0x78, kForSubnormal, for_normal));
  }
};

template <>
struct Pairs<Bfloat16> : Bfloat16 {
  static constexpr bool kPairs = true;
  static MOE_INLINE Words pair(const uint8_t* vector, int) { return load<Words>(vector); }
};
#endif

}  // namespace
}  // namespace moe
