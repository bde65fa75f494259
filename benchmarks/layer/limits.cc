// This machine's read bandwidth and multiply rates, on one thread. Built for the CPU that runs it.
#include <cstdint>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__ARM_NEON)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Floats __attribute__((vector_size(kBytes)));
typedef uint64_t Words __attribute__((vector_size(kBytes), aligned(1)));

// Reads `streams` equal runs side by side: some CPUs need several to fill their memory queues.
extern "C" uint64_t read_all(const char* data, int64_t size, int streams, int ahead) {
  Words sum = {};
  const int64_t run = size / streams;
  for (int64_t at = 0; at + 128 <= run; at += 128) {
    for (int stream = 0; stream < streams; ++stream) {
      const char* line = data + stream * run + at;
      if (ahead) __builtin_prefetch(line + ahead, 0, 2), __builtin_prefetch(line + ahead + 64, 0, 2);
      for (int part = 0; part < 128; part += kBytes) sum ^= *reinterpret_cast<const Words*>(line + part);
    }
  }
  for (int lane = 1; lane < kBytes / 8; ++lane) sum[0] ^= sum[lane];
  return sum[0];
}

// Returns the operations done. Without bfloat16 instructions, the best that a CPU has is float32's.
extern "C" double multiply(int64_t turns) {
  constexpr int kChains = kBytes == 64 ? 24 : 12;  // as many as the registers hold
  Floats sums[kChains] = {}, a = Floats{} + 1e-3f, b = a;
  int per_lane = 2;
  for (int64_t turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) {
#if defined(__AVX512BF16__)
      sums[chain] = _mm512_dpbf16_ps(sums[chain], (__m512bh)a, (__m512bh)b);
      per_lane = 4;
#else
      sums[chain] += a * b;
#endif
#if defined(__x86_64__)
      asm volatile("" : "+v"(sums[chain]), "+v"(a));
#else
      asm volatile("" : "+w"(sums[chain]), "+w"(a));
#endif
    }
  }
  return double(turns) * kChains * kBytes / 4 * per_lane;
}

// The same for bytes. Without a dot instruction, the best is a product into 16-bit sums.
extern "C" double multiply_bytes(int64_t turns) {
  constexpr int kChains = kBytes == 64 ? 24 : 12;
  typedef int16_t Shorts __attribute__((vector_size(kBytes)));
  Shorts sums[kChains] = {}, a = Shorts{} + 1, b = a;
  int per_turn = 2 * kBytes;
  for (int64_t turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) {
#if defined(__AVX512VNNI__)
      sums[chain] = (Shorts)_mm512_dpbusd_epi32((__m512i)sums[chain], (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
      sums[chain] += (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
      sums[chain] += (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
#elif defined(__ARM_FEATURE_DOTPROD)
      sums[chain] = (Shorts)vdotq_s32((int32x4_t)sums[chain], (int8x16_t)a, (int8x16_t)b);
#else
      sums[chain] += a * b;
      per_turn = kBytes;
#endif
#if defined(__x86_64__)
      asm volatile("" : "+v"(sums[chain]), "+v"(a));
#else
      asm volatile("" : "+w"(sums[chain]), "+w"(a));
#endif
    }
  }
  return double(turns) * kChains * per_turn;
}

// The same for 16-bit integers, on x86. Elsewhere the kernel multiplies floats instead.
extern "C" double multiply_shorts(int64_t turns) {
#if defined(__AVX2__)
  constexpr int kChains = kBytes == 64 ? 24 : 12;
  typedef int32_t Ints __attribute__((vector_size(kBytes)));
  Ints sums[kChains] = {}, a = Ints{} + 1, b = a;
  for (int64_t turn = 0; turn < turns; ++turn) {
#pragma GCC unroll 24
    for (int chain = 0; chain < kChains; ++chain) {
#if defined(__AVX512VNNI__)
      sums[chain] = (Ints)_mm512_dpwssd_epi32((__m512i)sums[chain], (__m512i)a, (__m512i)b);
#elif defined(__AVX512F__)
      sums[chain] += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#else
      sums[chain] += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#endif
      asm volatile("" : "+v"(sums[chain]), "+v"(a));
    }
  }
  return double(turns) * kChains * kBytes;
#else
  return multiply(turns);
#endif
}
