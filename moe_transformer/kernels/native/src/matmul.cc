// A blocked matmul: a panel of b stays in the cache while register tiles pass down the rows of a.
#include "matmul.h"

#include <array>

#include "pack.h"

#ifndef KC
#define KC 256
#endif
#ifndef MC
#define MC 384
#endif
#ifndef FEWK
#define FEWK 16
#endif

namespace moe {
namespace {

constexpr Int kTileRows = 6, kTileVectors = kRegisters / 8, kPanel = kTileVectors * kLanes;
constexpr Int kBlockRows = MC, kBlockWords = KC;
// With few rows, as in decoding, the time goes on reading b. Shallow blocks read it in the order
// in which it is stored, straight from where it is.
constexpr Int kFewRows = 2 * kTileRows, kShallowWords = FEWK;
constexpr Int kCacheLine = 64, kMostPrefetched = 1 << 19;
constexpr Int kWorkInAPiece = 1 << 18;  // Fewer multiply-adds do not repay waking a thread.

struct Tile {
  const float* a;
  Int a_row, a_word;  // The strides of a.
  const float* b;
  Int b_word;
  float* c;
  Int c_row, cols, words;
  Into into;
  const char* prefetch;  // Moves on by `prefetch_step` bytes every two words.
  Int prefetch_step;
};

// The micro-kernel: Rows x Vectors of c, held in registers.
template <bool Pairs, int Rows, int Vectors>
void run_tile(Tile& tile) {
  const Tile t = tile;
  Vec sums[Rows][Vectors];
  auto lanes = [&](int v) { return v + 1 < Vectors ? kLanes : t.cols - v * kLanes; };
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = t.into == kAdd ? load(t.c + r * t.c_row + v * kLanes, lanes(v)) : Vec{};
    }
  }
  const float *a = t.a, *b = t.b;
  auto add_word = [&]() __attribute__((always_inline)) {
    Vec right[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      Vec left = splat(a[r * t.a_row]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) {
        sums[r][v] = Pairs ? pair_dot(sums[r][v], left, right[v]) : sums[r][v] + left * right[v];
      }
    }
    a += t.a_word;
    b += t.b_word;
  };
  const char* prefetch = t.prefetch;
  Int left = t.words;
  // The tile below is the next. Its rows of c are fetched one at a time, so as not to stall.
  for (int r = Rows; r < 2 * Rows && left >= 8; ++r, left -= 8) {
#pragma GCC unroll 1
    for (int v = 0; v < 4; ++v) {
      if (v < Vectors) __builtin_prefetch(t.c + r * t.c_row + v * kLanes, 1);
      __builtin_prefetch(prefetch += t.prefetch_step, 0, 2);
      add_word();
      add_word();
    }
  }
  for (; left >= 2; left -= 2) {
    __builtin_prefetch(prefetch += t.prefetch_step, 0, 2);
    add_word();
    add_word();
  }
  if (left) add_word();
  tile.prefetch = prefetch;
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) store(t.c + r * t.c_row + v * kLanes, sums[r][v], lanes(v));
  }
}

template <bool Pairs, int... I>
constexpr auto tiles_of_each_size(std::integer_sequence<int, I...>) {
  return std::array{run_tile<Pairs, I / kTileVectors + 1, I % kTileVectors + 1>...};
}

template <bool Pairs>
constexpr auto kTiles =
    tiles_of_each_size<Pairs>(std::make_integer_sequence<int, kTileRows * kTileVectors>());

template <Word W>
void pack(const Matrix& b, float* out, Int stride) {
  (b.is_bfloat16 ? pack_columns<W, BFloat16> : pack_columns<W, float>)(b, out, stride);
}

// Points the tile at a block of a, which is packed unless it can be read as it is.
template <Word W>
void place_left(const Matrix& a, Int words, Scratch& scratch, Tile& tile) {
  // The rows of a transposed block would crowd into a few of the cache's sets.
  bool aliases = a.transposed && a.stride % 128 == 0;
  Matrix placed = a;
  if (W != kFloat32 || a.is_bfloat16 || aliases) {
    placed = a.transposed ? scratch.matrix(words, a.rows).t() : scratch.matrix(a.rows, words);
    auto pack_left = a.is_bfloat16 ? pack_rows<W, BFloat16> : pack_rows<W, float>;
    if (a.transposed) pack<W>(a.t(), placed.row(0), placed.stride);
    if (!a.transposed) pack_left(a, placed.row(0), placed.stride);
  }
  tile.a = placed.row(0);
  tile.a_row = a.transposed ? 1 : placed.stride;
  tile.a_word = a.transposed ? placed.stride : 1;
}

// Spreads the fetching of `next`, if its rows are stored side by side, over so many words.
void plan_prefetch(const Matrix& next, Int words, Tile& tile) {
  Matrix stored = next.transposed ? next.t() : next;
  Int bytes = stored.stride == stored.cols ? stored.rows * stored.cols * next.item_size() : 0;
  tile.prefetch = static_cast<const char*>(bytes ? next.data : tile.a);
  tile.prefetch_step = std::min(2 * std::min(bytes, kMostPrefetched) / words, kCacheLine);
}

// c (+)= a b, where a fits in the cache.
template <Word W>
void multiply_block(const Matrix& c, const Matrix& a, const Matrix& b, Into into,
                    const Matrix& next) {
  Scratch scratch;
  Tile tile{};
  tile.words = ceil_div(a.cols, kNumbersInAWord<W>);
  tile.c_row = c.stride;
  tile.into = into;
  place_left<W>(a, tile.words, scratch, tile);
  const float* first_row = tile.a;
  Int tiles = ceil_div(c.rows, kTileRows);
  plan_prefetch(next, tiles * ceil_div(c.cols, kPanel) * tile.words, tile);
  float* packed = scratch.floats(round_up(tile.words, kLanes) * kPanel);
  bool in_place = W == kFloat32 && !b.is_bfloat16 && !b.transposed && c.rows <= kFewRows;
  for (Int n = 0; n < c.cols; n += kPanel) {
    Matrix panel = b.col_block(n, kPanel);
    Int vectors = ceil_div(panel.cols, kLanes);
    tile.cols = panel.cols;
    if (in_place && panel.cols % kLanes == 0) {
      tile.b = panel.row(0);
      tile.b_word = panel.stride;
    } else {
      tile.b = packed;
      tile.b_word = vectors * kLanes;
      pack<W>(panel, packed, tile.b_word);
    }
    for (Int m = 0; m < c.rows; m += kTileRows) {
      tile.a = first_row + m * tile.a_row;
      tile.c = c.row(m) + n;
      Int rows = std::min(kTileRows, c.rows - m);
      kTiles<W == kPair>[(rows - 1) * kTileVectors + vectors - 1](tile);
    }
  }
}

// The size of the fewest even pieces, each a multiple of `unit`, that are at most about `most`.
Int even_piece(Int size, Int most, Int unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

template <Word W>
void multiply(const Matrix& c, const Matrix& a, const Matrix& b, Into into, const Matrix& next) {
  Int words = c.rows <= kFewRows && !b.transposed ? kShallowWords : kBlockWords;
  Int depth = even_piece(a.cols, words * kNumbersInAWord<W>, 2 * 8);
  Int height = even_piece(c.rows, kBlockRows, kTileRows);
  for (Int m = 0; m < c.rows; m += height) {
    for (Int k = 0; k < a.cols; k += depth) {
      Matrix ahead = next;
      if (k + depth < a.cols) {
        ahead = b.row_block(k + depth, depth);
      } else if (m + height < c.rows) {
        ahead = a.row_block(m + height, height);
      }
      multiply_block<W>(c.row_block(m, height), a.block(m, k, height, depth), b.row_block(k, depth),
                        k ? kAdd : into, ahead);
    }
  }
}

}  // namespace

void Matmul::operator()(const Matrix& c, const Matrix& a, const Matrix& b, Into into,
                        const Matrix& next) const {
  if (c.rows == 0 || c.cols == 0) return;
  if (a.cols == 0) return into == kAdd ? void() : c.fill_zeros();
  auto alone = in_bfloat16 ? multiply<(kHasPairDot ? kPair : kRounded)> : multiply<kFloat32>;
  // Reading a number of b takes about as long as multiplying it by 16 rows.
  Int worthwhile = (c.rows + 16) * c.cols * a.cols / kWorkInAPiece;
  Int hands = threads && worthwhile > 1 ? std::min(threads->available(), worthwhile) : 1;
  if (hands == 1) return alone(c, a, b, into, next);

  // Each piece of the rows packs b again, so short matrices are cut by columns instead.
  Int row_pieces = ceil_div(c.rows, kBlockRows), panels = ceil_div(c.cols, kPanel);
  Int col_pieces = std::min(ceil_div(hands, row_pieces), panels);
  row_pieces = round_up(row_pieces * col_pieces, hands) / col_pieces;
  Int height = round_up(ceil_div(c.rows, row_pieces), kTileRows);
  Int width = ceil_div(panels, col_pieces) * kPanel;
  col_pieces = ceil_div(c.cols, width);
  threads->for_each(ceil_div(c.rows, height) * col_pieces, [&](Int piece) {
    Int m = piece / col_pieces * height, n = piece % col_pieces * width;
    alone(c.block(m, n, height, width), a.row_block(m, height), b.col_block(n, width), into, {});
  });
}

}  // namespace moe
