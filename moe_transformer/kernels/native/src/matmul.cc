// A blocked matmul: a panel of b stays in the cache while register tiles pass down the rows of a.
#include "matmul.h"

#include "pack.h"
#include "stream.h"
#include "tile.h"

namespace moe {
namespace {

constexpr Int kBlockRows = 384, kBlockWords = 256;
constexpr Int kFewRows = 2 * kTileRows, kShallowWords = 8;
constexpr Int kWorkInAPiece = 1 << 18;  // Fewer multiply-adds do not repay waking a thread.

// With few rows, as in decoding, the time goes on reading b. It is then read once, in the order in
// which it is stored, a few rows at a time.
bool streams(const Matrix& c, const Matrix& b) { return c.rows <= kFewRows && !b.transposed; }

template <Word W>
void pack(const Matrix& b, float* out, Int stride) {
  with_stored_type(b.format,
                   [&](auto number) { pack_columns<W, decltype(number)>(b, out, stride); });
}

// Points the tile at a block of a, which is packed unless it can be read as it is.
template <Word W>
void place_left(const Matrix& a, Int words, Scratch& scratch, Tile& tile) {
  // The rows of a transposed block would crowd into a few of the cache's sets.
  bool aliases = a.transposed && a.stride % 128 == 0;
  Matrix placed = a;
  if (W != kFloat32 || a.format != Format::kFloat32 || aliases) {
    placed = a.transposed ? scratch.matrix(words, a.rows).t() : scratch.matrix(a.rows, words);
    auto pack_left =
        with_stored_type(a.format, [](auto number) { return pack_rows<W, decltype(number)>; });
    if (a.transposed) pack<W>(a.t(), placed.row(0), placed.stride);
    if (!a.transposed) pack_left(a, placed.row(0), placed.stride);
  }
  tile.a = placed.row(0);
  tile.a_row = a.transposed ? 1 : placed.stride;
  tile.a_word = a.transposed ? placed.stride : 1;
}

// c (+)= a b, where a fits in the cache. `next_b` and `next_block` are needed after it.
template <Word W>
void multiply_block(const Matrix& c, const Matrix& a, const Matrix& b, Into into,
                    const Matrix& next_b, Prefetch next_block) {
  Scratch scratch;
  Tile tile{};
  tile.c_row = c.stride;
  tile.into = into;
  tile.words = ceil_div(a.cols, kNumbersInAWord<W>);
  place_left<W>(a, tile.words, scratch, tile);
  const float* first_row = tile.a;
  float* packed = scratch.floats(round_up(tile.words, kLanes) * kPanel);
  bool in_place = streams(c, b) && W == kFloat32 && b.format == Format::kFloat32;
  Prefetch next_rows(streams(c, b) ? next_b : Matrix{});
  for (Int n = 0; n < c.cols; n += kPanel) {
    Matrix panel = b.col_block(n, kPanel);
    next_rows.fetch(panel.rows * panel.cols * b.item_size());
    tile.cols = panel.cols;
    if (in_place && panel.cols % kLanes == 0) {
      tile.b = panel.row(0);
      tile.b_word = panel.stride;
    } else {
      tile.b = packed;
      tile.b_word = round_up(panel.cols, kLanes);
      pack<W>(panel, packed, tile.b_word);
    }
    bool is_last = n + kPanel >= c.cols;
    Prefetch next_panel((is_last ? next_b : b).col_block(is_last ? 0 : n + kPanel, kPanel));
    for (Int m = 0; m < c.rows; m += kTileRows) {
      tile.a = first_row + m * tile.a_row;
      tile.c = c.row(m) + n;
      tile.ahead = (next_panel.is_done() ? next_block : next_panel).take(tile.strip_rows());
      run_tile<W == kPair>(tile, std::min(kTileRows, c.rows - m));
    }
  }
}

// The size of the fewest even pieces, each a multiple of `unit`, that are at most about `most`.
Int even_piece(Int size, Int most, Int unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

template <Word W>
void multiply(const Matrix& c, const Matrix& a, const Matrix& b, Into into, const Matrix& next) {
  if (c.rows <= kStreamedRows && !a.transposed) {
    return multiply_streaming<W>(c, a, b, into);
  }
  Int words = streams(c, b) ? kShallowWords : kBlockWords;
  // Each word of a transposed `a` is in a cache line of its own, and the next tile needs it again.
  if (a.transposed) words = std::min(words, kBlockWords / 2);
  Int depth = even_piece(a.cols, words * kNumbersInAWord<W>, 2);
  Int height = even_piece(c.rows, kBlockRows, kTileRows);
  for (Int m = 0; m < c.rows; m += height) {
    for (Int k = 0; k < a.cols; k += depth) {
      Int next_k = k + depth < a.cols ? k + depth : 0, next_m = next_k ? m : m + height;
      bool is_last = next_m >= c.rows;
      Prefetch next_block(is_last ? next : a.block(next_m, next_k, height, depth));
      multiply_block<W>(c.row_block(m, height), a.block(m, k, height, depth), b.row_block(k, depth),
                        k ? kAdd : into, is_last ? Matrix{} : b.row_block(next_k, depth),
                        next_block);
    }
  }
}

}  // namespace

void Matmul::operator()(const Matrix& c, const Matrix& a, const Matrix& b, Into into,
                        const Matrix& next) const {
  if (c.rows == 0 || c.cols == 0) return;
  if (a.cols == 0) return into == kAdd ? void() : c.fill_zeros();
  if (b.is_packed()) return by_packed(c, a, b, into);
  if (next.is_packed()) return (*this)(c, a, b, into);
  auto alone = in_bfloat16 ? multiply<(kHasPairDot ? kPair : kRounded)> : multiply<kFloat32>;
  // Reading a number of b takes about as long as multiplying it by 16 rows.
  Int worthwhile = (c.rows + 16) * c.cols * a.cols / kWorkInAPiece;
  Int hands = threads && worthwhile > 1 ? std::min(threads->available(), worthwhile) : 1;
  if (hands == 1) return alone(c, a, b, into, next);

  // Each piece of the rows packs b again, so short matrices are cut by columns instead.
  Int row_pieces = std::min(ceil_div(c.rows, kBlockRows), 2 * hands);
  Int panels = ceil_div(c.cols, kPanel);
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
