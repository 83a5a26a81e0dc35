// Vectors of float32, as wide as the CPU has, in the vector extensions of GCC and Clang.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#if defined(__AVX512F__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define MOE_INLINE inline __attribute__((always_inline))

namespace moe {

using Int = int64_t;

#if defined(__AVX512F__)
constexpr Int kLanes = 16, kRegisters = 32;
#elif defined(__AVX__)
constexpr Int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr Int kLanes = 4, kRegisters = 32;
#else
constexpr Int kLanes = 4, kRegisters = 16;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using BFloat16 = uint16_t;

constexpr Int ceil_div(Int a, Int b) { return (a + b - 1) / b; }
constexpr Int round_up(Int a, Int b) { return ceil_div(a, b) * b; }

// Loads and stores touch only the first `count` lanes. The others load as zero.
MOE_INLINE Vec load(const float* p, Int count = kLanes) {
  Vec v{};
  if (count >= kLanes) {
    std::memcpy(&v, p, sizeof v);
  } else if (count > 0) {
#if defined(__AVX512F__)
    v = _mm512_maskz_loadu_ps((1 << count) - 1, p);
#else
    float lanes[kLanes] = {};
    std::copy_n(p, count, lanes);
    std::memcpy(&v, lanes, sizeof v);
#endif
  }
  return v;
}

MOE_INLINE Vec load(const BFloat16* p, Int count = kLanes) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  Halves v{};
  if (count >= kLanes) {
    std::memcpy(&v, p, sizeof v);
  } else if (count > 0) {
    BFloat16 lanes[kLanes] = {};
    std::copy_n(p, count, lanes);
    std::memcpy(&v, lanes, sizeof v);
  }
  return Vec(__builtin_convertvector(v, Bits) << 16);
}

MOE_INLINE void store(float* p, Vec v, Int count = kLanes) {
  if (count >= kLanes) {
    std::memcpy(p, &v, sizeof v);
  } else if (count > 0) {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(p, (1 << count) - 1, v);
#else
    float lanes[kLanes];
    std::memcpy(lanes, &v, sizeof v);
    std::copy_n(lanes, count, p);
#endif
  }
}

// Lane i of the result is lane Pick::at(i) of a and b laid end to end.
template <class Pick, int... I>
MOE_INLINE Vec shuffle(Vec a, Vec b, std::integer_sequence<int, I...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Bits{Pick::at(I)...});
#endif
}

template <class Pick>
MOE_INLINE Vec shuffle(Vec a, Vec b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>());
}

struct FirstLane {
  static constexpr uint32_t at(int) { return 0; }
};

// No arithmetic touches x, whose bits may be a pair of bfloat16.
MOE_INLINE Vec splat(float x) { return shuffle<FirstLane>(Vec{x}, Vec{x}); }

// Interleaves the first halves of two vectors, or their second halves.
template <int Half>
struct Zip {
  static constexpr uint32_t at(int i) { return Half * kLanes / 2 + i / 2 + i % 2 * kLanes; }
};

// Takes the even lanes of two vectors, or the odd ones.
template <int Odd>
struct Unzip {
  static constexpr uint32_t at(int i) { return 2 * i + Odd; }
};

MOE_INLINE void transpose(Vec (&rows)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Vec zipped[kLanes];
#pragma GCC unroll 8
    for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = shuffle<Zip<0>>(rows[i], rows[i + kLanes / 2]);
      zipped[2 * i + 1] = shuffle<Zip<1>>(rows[i], rows[i + kLanes / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
}

// Every lane of the result combines all those of v.
template <class Combine>
MOE_INLINE Vec reduce(Vec v, Combine combine) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    v = combine(shuffle<Unzip<0>>(v, v), shuffle<Unzip<1>>(v, v));
  }
  return v;
}

MOE_INLINE Vec max(Vec a, Vec b) { return a < b ? b : a; }
MOE_INLINE float max_of(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return max(a, b); })[0];
}
MOE_INLINE float sum_of(Vec v) {
  return reduce(v, [](Vec a, Vec b) { return a + b; })[0];
}

MOE_INLINE Ints lane_indices() {
  static constexpr int32_t kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints indices;
  std::memcpy(&indices, kIndices, sizeof indices);
  return indices;
}

// True in the lanes from `start` to before `stop`.
MOE_INLINE Ints lanes_between(Int start, Int stop) {
  return Bits(lane_indices()) - uint32_t(start) < uint32_t(std::max<Int>(stop - start, 0));
}

// e^x = 2^n e^r, with |r| <= ln(2) / 2 and a Taylor series for e^r. Results too small for a normal
// float32 are 0, those above e^88 stay there, and NaN stays NaN.
MOE_INLINE Vec exp(Vec x) {
  constexpr float kRounder = 0x1.8p23f + 127;  // Adding it leaves n + 127 in the lowest bits.
  constexpr float kLn2 = 0.693359375f, kLn2Rest = -2.12194440e-4f;
  x = max(x, splat(-88));
  x = x > 88.f ? splat(88) : x;
  Vec biased = x * 1.44269504f + kRounder, n = biased - kRounder;
  Vec r = x - n * kLn2 - n * kLn2Rest, series = r * (1.f / 720) + 1.f / 120;
  series = (((series * r + 1.f / 24) * r + 1.f / 6) * r + 0.5f) * r + 1.f;
  return (series * r + 1.f) * Vec(Bits(biased) << 23);
}

// To the nearest bfloat16, with ties to even.
MOE_INLINE Vec round_to_bfloat16(Vec v) {
  Bits bits = Bits(v);
  bits += 0x7fff + (bits >> 16 & 1);
  return v == v ? Vec(bits & 0xffff0000) : splat(__builtin_nanf(""));
}

// sums + a * b, rounded alike in every loop. Tuning for AMD, GCC would fuse only some of them.
MOE_INLINE Vec multiply_add(Vec sums, Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, sums);
#elif defined(__FMA__)
  return __builtin_ia32_vfmaddps256(a, b, sums);  // <immintrin.h> is slow to compile.
#elif defined(__aarch64__)
  return vfmaq_f32(sums, a, b);
#else
  return sums + a * b;
#endif
}

// sums + a0 * b0 + a1 * b1, where each lane of a and b holds a pair of bfloat16.
#if defined(__AVX512BF16__)
constexpr bool kHasPairDot = true;
MOE_INLINE Vec pair_dot(Vec sums, Vec a, Vec b) {
  return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b));
}
#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool kHasPairDot = true;
MOE_INLINE Vec pair_dot(Vec sums, Vec a, Vec b) {
  return vbfdotq_f32(sums, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}
#else
#if defined(MOE_EMULATE_PAIR_DOT)  // Lets any CPU test the layout that those instructions need.
constexpr bool kHasPairDot = true;
#else
constexpr bool kHasPairDot = false;
#endif
MOE_INLINE Vec pair_dot(Vec sums, Vec a, Vec b) {
  sums += Vec(Bits(a) << 16) * Vec(Bits(b) << 16);
  return sums + Vec(Bits(a) & 0xffff0000) * Vec(Bits(b) & 0xffff0000);
}
#endif

}  // namespace moe
