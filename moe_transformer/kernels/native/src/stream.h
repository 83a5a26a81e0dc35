// The product of a row or two with a matrix, which is read once, in order, and never copied.
#pragma once

#include "matmul.h"
#include "pack.h"

namespace moe {

constexpr Int kStreamedRows = 2;

template <Word W>
MOE_INLINE Vec add_word(Vec sums, Vec a, Vec b) {
  return W == kPair ? pair_dot(sums, a, b) : multiply_add(sums, a, b);
}

// The next word of some columns, whose inner axis runs down the stored rows.
template <Word W, class Stored>
MOE_INLINE Vec words_down(const Stored* p, Int stride, Int count, bool has_next_row) {
  const Vec first = load_operand<W>(p, count);
  if (W != kPair) return first;
  return pair_up(first, has_next_row ? load_operand<W>(p + stride, count) : Vec{});
}

// Adds `Depth` words of the inner axis, from `word` on. `a` is in words, and b is not transposed.
template <Word W, class Stored, int Rows, int Depth>
MOE_INLINE void add_words(const Matrix c, const Matrix a, const Matrix b, Int word) {
  constexpr Int kStep = kNumbersInAWord<W>, kBytesAhead = 8192;
  constexpr Int kNumbersInALine = kCacheLine / sizeof(Stored);
  const Stored* const rows = static_cast<const Stored*>(b.data) + word * kStep * b.stride;
  const Int ahead = round_up(ceil_div(kBytesAhead, b.cols * sizeof(Stored)), Depth * kStep);
  const bool is_whole = (word + Depth) * kStep <= b.rows;
  Vec left[Rows][Depth];
#pragma GCC unroll 16
  for (int i = 0; i < Rows * Depth; ++i)
    left[i / Depth][i % Depth] = splat(a.row(i / Depth)[word + i % Depth]);
  auto add = [&](Int n, Int count) __attribute__((always_inline)) {
    Vec right[Depth];
#pragma GCC unroll 8
    for (int d = 0; d < Depth; ++d) {
      right[d] =
          words_down<W>(rows + d * kStep * b.stride + n, b.stride, count, Depth > 1 || is_whole);
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Vec sum = load(c.row(r) + n, count);
#pragma GCC unroll 8
      for (int d = 0; d < Depth; ++d) {
        sum = add_word<W>(sum, left[r][d], right[d]);
      }
      store(c.row(r) + n, sum, count);
    }
  };
  Int n = 0;
  for (; n + kNumbersInALine <= b.cols; n += kNumbersInALine) {
#pragma GCC unroll 8
    for (int k = 0; k < Depth * kStep; ++k) prefetch(rows + (ahead + k) * b.stride + n);
#pragma GCC unroll 8
    for (int i = 0; i < kNumbersInALine; i += kLanes) add(n + i, kLanes);
  }
  for (; n < b.cols; n += kLanes) add(n, b.cols - n);
}

template <Word W, class Stored, int Rows>
void stream(const Matrix& c, const Matrix& a, const Matrix& b) {
  constexpr Int kStep = kNumbersInAWord<W>, kDepth = 4 / kStep;
  Int word = 0;
  for (; (word + kDepth) * kStep <= b.rows; word += kDepth)
    add_words<W, Stored, Rows, kDepth>(c, a, b, word);
  for (; word < a.cols; ++word) add_words<W, Stored, Rows, 1>(c, a, b, word);
}

// For a transposed b, such as a table whose rows give logits. It turns a square of words at a time.
template <Word W, class Stored, int Rows>
void stream_transposed(const Matrix& c, const Matrix& a, const Matrix& b) {
  // bfloat16 is turned in pairs, which takes half the shuffles.
  constexpr Word kTurned = std::is_same_v<Stored, BFloat16> ? kPair : W;
  constexpr Int kStep = kNumbersInAWord<kTurned>;
  for (Int n = 0; n < b.cols; n += kLanes) {
    const Stored* const rows = static_cast<const Stored*>(b.data) + n * b.stride;
    Vec sums[Rows];
    for (int r = 0; r < Rows; ++r) sums[r] = c.load(r, n);
    auto add = [&](Int k, Int columns, Int numbers) __attribute__((always_inline)) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (Int i = 0; i < kLanes; ++i) {
        prefetch(rows + kLanes * b.stride + k * kLanes + i * kStep * kLanes);
        square[i] = i < columns ? words_along<kTurned>(rows + i * b.stride + k, numbers) : Vec{};
      }
      transpose(square);
#pragma GCC unroll 16
      for (Int i = 0; i < kLanes; ++i) {
        for (int r = 0; r < Rows && i * kStep < numbers; ++r) {
          const float* left = a.row(r) + (k + i * kStep) / kNumbersInAWord<W>;
          if (kTurned == W) {
            sums[r] = add_word<W>(sums[r], splat(*left), square[i]);
          } else {
            sums[r] = multiply_add(sums[r], splat(left[0]), Vec(Bits(square[i]) << 16));
            sums[r] = multiply_add(sums[r], splat(left[1]), Vec(Bits(square[i]) & 0xffff0000));
          }
        }
      }
    };
    Int k = 0;
    for (; n + kLanes <= b.cols && k + kStep * kLanes <= b.rows; k += kStep * kLanes)
      add(k, kLanes, kStep * kLanes);
    for (; k < b.rows; k += kStep * kLanes) add(k, b.cols - n, b.rows - k);
    for (int r = 0; r < Rows; ++r) c.store(r, n, sums[r]);
  }
}

// c (+)= a b, with the same chain of multiply-adds as a tile's.
template <Word W>
void multiply_streaming(const Matrix& c, const Matrix& a, const Matrix& b, Into into) {
  Scratch scratch;
  const Matrix words = scratch.matrix(a.rows, ceil_div(a.cols, kNumbersInAWord<W>));
  with_stored_type(a.format, [&](auto number) {
    pack_rows<W, decltype(number)>(a, words.row(0), words.stride);
  });
  if (into == kOverwrite) c.fill_zeros();
  with_stored_type(b.format, [&](auto number) {
    using Stored = decltype(number);
    if (b.transposed) {
      (c.rows == 1 ? stream_transposed<W, Stored, 1>
                   : stream_transposed<W, Stored, kStreamedRows>)(c, words, b);
    } else {
      (c.rows == 1 ? stream<W, Stored, 1> : stream<W, Stored, kStreamedRows>)(c, words, b);
    }
  });
}

}  // namespace moe
