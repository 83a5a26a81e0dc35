// The matmul micro-kernel: a tile of the result, held in registers.
#pragma once

#include <array>

#include "matmul.h"
#include "prefetch.h"

namespace moe {

constexpr Int kTileRows = 6, kTileVectors = kRegisters / 8, kPanel = kTileVectors * kLanes;

// Operands are in the words of pack.h.
struct Tile {
  const float* a;
  Int a_row, a_word;  // The strides of a.
  const float* b;
  Int b_word;
  float* c;
  Int c_row, cols, words;
  Into into;
  Strip ahead;  // What to fetch meanwhile, of at most `strip_rows`.

  // Each word fetches a line of the tile below, and after those every other word a line of `ahead`.
  // More than 8 rows in one go would crowd out the loads of b.
  Int strip_rows() const { return std::clamp<Int>((words - kTileRows * kTileVectors) / 8, 0, 8); }
};

template <bool Pairs, int Rows, int Vectors>
void run_tile(const Tile& t) {
  Vec sums[Rows][Vectors];
  auto lanes = [cols = t.cols](int v) { return v + 1 < Vectors ? kLanes : cols - v * kLanes; };
  float* const c = t.c;
  const Int c_row = t.c_row, a_row = t.a_row, a_word = t.a_word, b_word = t.b_word;
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = t.into == kAdd ? load(c + r * c_row + v * kLanes, lanes(v)) : Vec{};
    }
  }
  const float *a = t.a, *b = t.b;
  auto add_word = [&]() __attribute__((always_inline)) {
    Vec right[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Vec left = splat(a[r * a_row]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] =
            Pairs ? pair_dot(sums[r][v], left, right[v]) : multiply_add(sums[r][v], left, right[v]);
      }
    }
    a += a_word;
    b += b_word;
    asm("" : "+r"(a), "+r"(b));  // Or GCC keeps a pointer for each unrolled word, and spills them.
  };
  Int left = t.words;
  for (int r = Rows; r < 2 * Rows && left >= Vectors; ++r, left -= Vectors) {
#pragma GCC unroll 1
    for (int v = 0; v < Vectors; ++v) {
      __builtin_prefetch(c + r * c_row + v * kLanes, 1);
      add_word();
    }
  }
  const char* row = t.ahead.start;
  for (Int rows = t.ahead.rows; rows > 0; --rows, row += t.ahead.stride, left -= 8) {
#pragma GCC unroll 1
    for (const char* line = row; line != row + kStripBytes; line += kCacheLine) {
      prefetch(line);
      add_word();
      add_word();
    }
  }
#pragma GCC unroll 2
  for (; left > 0; --left) add_word();
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) store(c + r * c_row + v * kLanes, sums[r][v], lanes(v));
  }
}

template <bool Pairs, int... I>
constexpr auto tiles_of_each_size(std::integer_sequence<int, I...>) {
  return std::array{run_tile<Pairs, I / kTileVectors + 1, I % kTileVectors + 1>...};
}

template <bool Pairs>
void run_tile(const Tile& tile, Int rows) {
  static constexpr auto kTiles =
      tiles_of_each_size<Pairs>(std::make_integer_sequence<int, kTileRows * kTileVectors>());
  kTiles[(rows - 1) * kTileVectors + ceil_div(tile.cols, kLanes) - 1](tile);
}

}  // namespace moe
