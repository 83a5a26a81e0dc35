// Copies operands into the form that the matmul micro-kernel reads.
//
// That form is made of 32-bit words. A word is one float32 or, for the CPU's bfloat16 dot product,
// two bfloat16 that are neighbours on the inner axis.
#pragma once

#include <type_traits>

#include "prefetch.h"

namespace moe {

enum Word { kFloat32, kRounded, kPair };

template <Word W>
constexpr Int kNumbersInAWord = W == kPair ? 2 : 1;

template <Word W, class Stored>
MOE_INLINE Vec load_operand(const Stored* p, Int count) {
  Vec v = load(p, count);
  return W != kFloat32 && std::is_same_v<Stored, float> ? round_to_bfloat16(v) : v;
}

MOE_INLINE Vec pair_up(Vec first, Vec second) { return Vec(Bits(first) >> 16 | Bits(second)); }

// The next words of a stored row that runs along the inner axis, and has `count` numbers left.
template <Word W, class Stored>
MOE_INLINE Vec words_along(const Stored* p, Int count) {
  if (W == kPair && std::is_same_v<Stored, BFloat16> && count >= 2 * kLanes) {
    return load(reinterpret_cast<const float*>(p));  // They are pairs as they lie.
  }
  Vec v = load_operand<W>(p, count);
  if (W != kPair) return v;
  Vec more = load_operand<W>(p + kLanes, count - kLanes);
  return pair_up(shuffle<Unzip<0>>(v, more), shuffle<Unzip<1>>(v, more));
}

// From a [M, K] to out[m][word].
template <Word W, class Stored>
void pack_rows(const Matrix a, float* out, Int stride) {
  constexpr Int kStep = kNumbersInAWord<W>;
  for (Int m = 0; m < a.rows; ++m) {
    const Stored* row = static_cast<const Stored*>(a.data) + m * a.stride;
    for (Int k = 0; k < a.cols; k += kStep * kLanes) {
      store(out + m * stride + k / kStep, words_along<W>(row + k, a.cols - k));
    }
  }
}

// From b [K, N] to out[word][n], with zeros up to a whole vector on both axes at most.
template <Word W, class Stored>
void pack_columns(const Matrix b, float* out, Int stride) {
  constexpr Int kStep = kNumbersInAWord<W>;
  const Stored* data = static_cast<const Stored*>(b.data);
  if (!b.transposed) {
    for (Int k = 0; k < b.rows; k += kStep) {
      for (Int n = 0; n < b.cols; n += kLanes) {
        const Stored* p = data + k * b.stride + n;
        Vec v = load_operand<W>(p, b.cols - n);
        if (W == kPair) {
          v = pair_up(v, k + 1 < b.rows ? load_operand<W>(p + b.stride, b.cols - n) : Vec{});
        }
        store(out + k / kStep * stride + n, v);
      }
    }
    return;
  }
  for (Int n = 0; n < b.cols; n += kLanes) {
    // The hardware does not follow a walk across rows, so the next ones are fetched in order. Past
    // a panel's edge they are those of the next panel.
    Matrix following = b.col_block(n + kLanes, 0);
    following.cols = kLanes;
    Prefetch ahead(following);
    for (Int k = 0; k < b.rows; k += kStep * kLanes) {
      const Stored* p = data + n * b.stride + k;
      Vec square[kLanes];
      ahead.fetch(kLanes * kStep * kLanes * sizeof(Stored));
      if (n + kLanes <= b.cols && k + kStep * kLanes <= b.rows) {
#pragma GCC unroll 16
        for (Int i = 0; i < kLanes; ++i) square[i] = words_along<W>(p + i * b.stride, 2 * kLanes);
      } else {
        for (Int i = 0; i < kLanes; ++i) {
          square[i] = n + i < b.cols ? words_along<W>(p + i * b.stride, b.rows - k) : Vec{};
        }
      }
      transpose(square);
#pragma GCC unroll 16
      for (Int i = 0; i < kLanes; ++i) store(out + (k / kStep + i) * stride + n, square[i]);
    }
  }
}

}  // namespace moe
