// Reads the blocks of moe_transformer/core/packed.py, and multiplies their codes as integers.
//
// A weight is scale * (code - zero). A lane is one output, and holds four consecutive inputs'
// codes.
#pragma once

#include "formats.h"

#if defined(__AVX2__)
#include <immintrin.h>
#endif

namespace moe {

constexpr Int kQuads = kGroup / 4, kQuadBytes = 4 * kTileColumns;

template <class T>
MOE_INLINE T read_as(const uint8_t* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

MOE_INLINE Bits widened_bytes(const uint8_t* p) {
#if defined(__AVX512F__)
  return Bits(_mm512_maskz_cvtepu8_epi32(0xffff, read_as<__m128i>(p)));
#elif defined(__AVX2__)
  return Bits(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read_as<int64_t>(p))));
#else
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read_as<Narrow>(p), Bits);
#endif
}

MOE_INLINE Vec to_floats(Ints v) { return __builtin_convertvector(v, Vec); }

MOE_INLINE Vec scales_at(const uint8_t* p, Int column) {
  return load(reinterpret_cast<const BFloat16*>(p) + column);
}

MOE_INLINE Bits nibbles(const uint8_t* block, Int column, Int quad) {
  Bits pairs = read_as<Bits>(block + quad % 4 * kQuadBytes + 4 * column);
  return (quad < 4 ? pairs : pairs >> 4) & 0x0f0f0f0f;
}

struct Int8 {
  static constexpr Int kBytes = block_bytes(Format::kInt8);
  static constexpr bool kFillsByte = true;
  static MOE_INLINE Bits codes(const uint8_t* block, Int column, Int quad) {
    return read_as<Bits>(block + quad * kQuadBytes + 4 * column);
  }
  static MOE_INLINE Vec scale(const uint8_t* block, Int column) {
    return scales_at(block + 512, column);
  }
  static MOE_INLINE Vec zero(const uint8_t*, Int) { return splat(128); }
};

struct Int4 {
  static constexpr Int kBytes = block_bytes(Format::kInt4);
  static constexpr bool kFillsByte = false;
  static MOE_INLINE Bits codes(const uint8_t* block, Int column, Int quad) {
    return nibbles(block, column, quad);
  }
  static MOE_INLINE Vec scale(const uint8_t* block, Int column) {
    return scales_at(block + 256, column);
  }
  static MOE_INLINE Vec zero(const uint8_t* block, Int column) {
    return to_floats(Ints(widened_bytes(block + 288 + column))) * (1.f / 16);
  }
};

// Twice a 4-bit float is a whole number from -12 to 12.
struct MxFp4 {
  static constexpr Int kBytes = block_bytes(Format::kMxFp4);
  static constexpr bool kFillsByte = false;
  static MOE_INLINE Bits codes(const uint8_t* block, Int column, Int quad) {
    using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
    Bytes code = Bytes(nibbles(block, column, quad)), size = code & 7;
    size += ((size - 4) & (size > 4)) + (2 & (size > 6));
    return Bits(code > 7 ? 12 - size : 12 + size);
  }
  static MOE_INLINE Vec scale(const uint8_t* block, Int column) {
    return Vec((widened_bytes(block + 256 + column) - 1) << 23);
  }
  static MOE_INLINE Vec zero(const uint8_t*, Int) { return splat(12); }
};

template <typename F>
void with_packed_type(Format format, F f) {
  if (format == Format::kInt8) return f(Int8{});
  if (format == Format::kInt4) return f(Int4{});
  f(MxFp4{});
}

// Arm multiplies signed bytes, so there a code that fills its byte counts as 128 less.
#if defined(__ARM_FEATURE_DOTPROD)
template <bool FillsByte>
constexpr float kTakenFromCodes = FillsByte ? 128 : 0;
#else
template <bool FillsByte>
constexpr float kTakenFromCodes = 0;
#endif

// Adds to each lane the products of its four unsigned codes with the four signed bytes of x.
template <bool FillsByte>
MOE_INLINE Ints dot_of_four(Ints sums, Bits codes, int32_t x) {
  const Ints xs = Ints{} + x;
#if defined(__AVX512VNNI__)
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(xs)));
#elif defined(__AVXVNNI__) && !defined(__AVX512F__)
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(xs)));
#elif defined(__AVX512BW__) || (defined(__AVX2__) && !defined(__AVX512F__))
  // The sums of pairs are 16 bits, which whole bytes would overflow. Those go by halves.
  auto times = [xs](Bits small, int16_t factor) __attribute__((always_inline)) {
#if defined(__AVX512BW__)
    return Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(__m512i(small), __m512i(xs)),
                                  _mm512_set1_epi16(factor)));
#else
    return Ints(_mm256_madd_epi16(_mm256_maddubs_epi16(__m256i(small), __m256i(xs)),
                                  _mm256_set1_epi16(factor)));
#endif
  };
  if (!FillsByte) return sums + times(codes, 1);
  return sums + times(codes & 0x0f0f0f0f, 1) + times(codes >> 4 & 0x0f0f0f0f, 16);
#elif defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sums, int8x16_t(FillsByte ? codes ^ 0x80808080 : codes), int8x16_t(xs));
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sums += Ints(codes >> shift & 255) * (Ints(Bits(xs) << (24 - shift)) >> 24);
  }
  return sums;
#endif
}

}  // namespace moe
