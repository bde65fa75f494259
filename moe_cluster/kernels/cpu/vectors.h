// Vectors of kLanes floats, and the few operations that each instruction set spells its own way.
// The including file defines MOE_LANES, and at most one of MOE_AVX2, MOE_AVX512 and MOE_NEON. MOE_PAIRS says that there is
// an instruction which multiplies bfloat16 in pairs, and MOE_DOT one which adds four products of bytes to 32 bits.
#pragma once

#include <cstdint>
#if defined(MOE_AVX2) || defined(MOE_AVX512)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))
#if !defined(MOE_UNROLL)
#define MOE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace moe {
namespace {

constexpr int kLanes = MOE_LANES;
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
typedef int16_t Shorts __attribute__((vector_size(4 * kLanes)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(4 * kLanes)));

#if defined(MOE_PAIRS)
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif
#if defined(MOE_DOT)
constexpr bool kWideDot = true;
#else
constexpr bool kWideDot = false;
#endif
#if defined(MOE_AVX2) || MOE_LANES == 16
constexpr bool kShortDot = true;  // `dot_twos` is quicker than multiplying floats.
#else
constexpr bool kShortDot = false;
#endif
#if defined(MOE_NEON)
constexpr bool kSignedDot = true;  // Elsewhere the weights' side of `dot_quads` is unsigned.
#else
constexpr bool kSignedDot = false;
#endif

template <class T>
MOE_INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
MOE_INLINE void store(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

MOE_INLINE Floats splat(float value) { return value - Floats{}; }
MOE_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
MOE_INLINE Floats select(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

// These add in the order written. A compiler would reorder a chain of integer sums, and run out of registers.
#if defined(__AVX2__) && MOE_LANES == 8 || defined(__AVX512BW__)
MOE_INLINE Words add_shorts(Words sums, Words more) { asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(more)); return sums; }
MOE_INLINE Words add_words(Words sums, Words more) { asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(more)); return sums; }
MOE_INLINE Words in_register(Words value) { asm("" : "+v"(value)); return value; }  // so that it is loaded only once
#else
MOE_INLINE Words in_register(Words value) { return value; }
MOE_INLINE Words add_shorts(Words sums, Words more) { return (Words)((UnsignedShorts)sums + (UnsignedShorts)more); }
MOE_INLINE Words add_words(Words sums, Words more) { return sums + more; }
#endif

// Twice each E2M1 value, which is a whole number, plus `n`.
#define MOE_E2M1_TWICE(n) n, n + 1, n + 2, n + 3, n + 4, n + 6, n + 8, n + 12, n, n - 1, n - 2, n - 3, n - 4, n - 6, n - 8, n - 12

#if defined(MOE_AVX512)

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
#if defined(MOE_PAIRS)
MOE_INLINE Floats dot_pairs(Words a, Words b, Floats c) { return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b); }
#endif
MOE_INLINE UnsignedShorts load_int8_as_shorts(const void* from) { return (UnsignedShorts)_mm512_cvtepi8_epi16(load<__m256i>(from)); }
// `table[codes % 32]`, or `otherwise` where a code has any of `bits`.
MOE_INLINE UnsignedShorts look_up_unless(UnsignedShorts codes, short bits, UnsignedShorts table, UnsignedShorts otherwise) {
  const __mmask32 lacks = _mm512_testn_epi16_mask((__m512i)codes, _mm512_set1_epi16(bits));
  return (UnsignedShorts)_mm512_mask_permutexvar_epi16((__m512i)otherwise, lacks, (__m512i)codes, (__m512i)table);
}
#if defined(MOE_DOT)
MOE_INLINE Words dot_quads(Words sums, Words a, Words b) { return (Words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)a, (__m512i)b); }
MOE_INLINE Words dot_twos(Words sums, Words a, Words b) { return (Words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b); }
#else
MOE_INLINE Words dot_quads(Words sums, Words a, Words b) { return add_shorts(sums, (Words)_mm512_maddubs_epi16((__m512i)a, (__m512i)b)); }
MOE_INLINE Words dot_twos(Words sums, Words a, Words b) { return add_words(sums, (Words)_mm512_madd_epi16((__m512i)a, (__m512i)b)); }
#endif
MOE_INLINE Ints load_int8(const void* from) { return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(from)); }
MOE_INLINE Words widen(Halves bits) { return (Words)_mm512_cvtepu16_epi32((__m256i)bits); }
MOE_INLINE Floats from_float16(Halves bits) { return _mm512_cvtph_ps((__m256i)bits); }
MOE_INLINE Halves load_int8_as_halves(const void* from) { return (Halves)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
template <int Plus>
MOE_INLINE Words twice_e2m1(Words codes) {
  static constexpr int8_t kTable[64] = {MOE_E2M1_TWICE(Plus), MOE_E2M1_TWICE(Plus), MOE_E2M1_TWICE(Plus), MOE_E2M1_TWICE(Plus)};
  return (Words)_mm512_shuffle_epi8(load<__m512i>(kTable), (__m512i)codes);
}
MOE_INLINE Ints byte_on_top(Words words, int byte) { return (Ints)((words << (24 - 8 * byte)) & 0xff000000); }

#elif defined(MOE_AVX2)

MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MOE_INLINE Ints load_int8(const void* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
MOE_INLINE Words widen(Halves bits) { return (Words)_mm256_cvtepu16_epi32((__m128i)bits); }
MOE_INLINE Floats from_float16(Halves bits) { return _mm256_cvtph_ps((__m128i)bits); }
MOE_INLINE Halves load_int8_as_halves(const void* from) {
  return (Halves)_mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i*)from));
}
MOE_INLINE Words dot_quads(Words sums, Words a, Words b) { return add_shorts(sums, (Words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b)); }
MOE_INLINE Words dot_twos(Words sums, Words a, Words b) { return add_words(sums, (Words)_mm256_madd_epi16((__m256i)a, (__m256i)b)); }
template <int Plus>
MOE_INLINE Words twice_e2m1(Words codes) {
  return (Words)_mm256_shuffle_epi8(_mm256_setr_epi8(MOE_E2M1_TWICE(Plus), MOE_E2M1_TWICE(Plus)), (__m256i)codes);
}
MOE_INLINE Ints byte_on_top(Words words, int byte) {
  if (byte == 0) return (Ints)(words << 24);
  if (byte == 3) return (Ints)(words & 0xff000000);
  const Words source = (Words{0, 4, 8, 12, 0, 4, 8, 12} + byte) << 24 | 0x808080;  // 0x80 gives a zero byte
  return (Ints)_mm256_shuffle_epi8((__m256i)words, (__m256i)source);
}

#else

#if defined(__aarch64__) && MOE_LANES == 4
// Left to itself, a compiler fuses the two in some tiles and not in others, and a row's bits would depend on its tile.
MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
#else
MOE_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
#endif
MOE_INLINE Floats dot_pairs(Words a, Words b, Floats c) {  // as vdpbf16ps: the odd halves first
  return (Floats)(a << 16) * (Floats)(b << 16) + ((Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000) + c);
}
MOE_INLINE UnsignedShorts load_int8_as_shorts(const void* from) {
  typedef int8_t TwiceAsMany __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<TwiceAsMany>(from), UnsignedShorts);
}
MOE_INLINE UnsignedShorts look_up_unless(UnsignedShorts codes, short bits, UnsignedShorts table, UnsignedShorts otherwise) {
  for (int lane = 0; lane < 2 * kLanes; ++lane)
    if (!(codes[lane] & bits)) otherwise[lane] = table[codes[lane] % (2 * kLanes)];
  return otherwise;
}
MOE_INLINE Ints load_int8(const void* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
MOE_INLINE Halves load_int8_as_halves(const void* from) { return __builtin_convertvector(load<Bytes>(from), Halves); }
MOE_INLINE Words widen(Halves bits) { return __builtin_convertvector(bits, Words); }
// For finite values. Subnormals come out of normal arithmetic, since XLA's threads flush float32's own to zero.
MOE_INLINE Floats from_float16(Halves bits) {
  const Words wide = widen(bits);
  const Floats normal = (Floats)(((wide & 0x7fff) << 13) + (112u << 23));
  const Floats size = select((wide & 0x7c00) == 0, normal + normal - 0x1p-14f, normal);
  return (Floats)((Words)size | (wide & 0x8000) << 16);
}
MOE_INLINE Words dot_twos(Words sums, Words a, Words b) {
  return sums + (Words)(((Ints)(a << 16) >> 16) * ((Ints)(b << 16) >> 16)) + (Words)(((Ints)a >> 16) * ((Ints)b >> 16));
}
#if defined(MOE_NEON)
MOE_INLINE Words dot_quads(Words sums, Words a, Words b) { return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)a, (int8x16_t)b); }
template <int Plus>
MOE_INLINE Words twice_e2m1(Words codes) {
  static constexpr int8_t kTable[16] = {MOE_E2M1_TWICE(Plus)};
  return (Words)vqtbl1q_s8(vld1q_s8(kTable), (uint8x16_t)codes);
}
#else
MOE_INLINE Words dot_quads(Words sums, Words a, Words b) {
  const UnsignedShorts even = ((UnsignedShorts)a & 0xff) * (UnsignedShorts)((Shorts)((UnsignedShorts)b << 8) >> 8);
  const UnsignedShorts odd = ((UnsignedShorts)a >> 8) * (UnsignedShorts)((Shorts)b >> 8);
  if (!kWideDot) return add_shorts(sums, (Words)(even + odd));
  const Words ones = Words{} + 0x10001;
  return dot_twos(dot_twos(sums, (Words)even, ones), (Words)odd, ones);
}
template <int Plus>
MOE_INLINE Words twice_e2m1(Words codes) {  // four bytes at a time, with no carry between them
  const Words ones = Words{} + 0x01010101, size = codes & 0x07070707;
  const Words high = size >> 2 & ones, middle = size >> 1 & ones, low = size & ones;
  const Words twice = size + (high & low) + 2 * (high & middle) + 2 * (high & middle & low);
  const Words negative = codes >> 3 & (high | middle | low);
  const Words signs = (negative << 8) - negative;
  return Plus ? Plus * ones + (twice & ~signs) - (twice & signs) : (twice ^ signs) + negative;
}
#endif
MOE_INLINE Ints byte_on_top(Words words, int byte) { return (Ints)((words << (24 - 8 * byte)) & 0xff000000); }

#endif

// The nearest bfloat16, ties to even, in the upper half of each word.
MOE_INLINE Words round_to_bfloat16(Floats value) {
  const Words bits = (Words)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return (Words)select(value == value, (Floats)rounded, splat(__builtin_nanf("")));
}

MOE_INLINE Halves to_bfloat16(Floats value) { return __builtin_convertvector(round_to_bfloat16(value) >> 16, Halves); }
MOE_INLINE Floats from_bfloat16(Halves bits) { return (Floats)(widen(bits) << 16); }

}  // namespace
}  // namespace moe
