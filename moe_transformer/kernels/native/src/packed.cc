// Products with a packed matrix, which is read where it is stored.
#include "packed.h"

#include "matmul.h"
#include "prefetch.h"

namespace moe {
namespace {

constexpr Int kVectorsInATile = kTileColumns / kLanes;
constexpr Int kPackedRows = kRegisters == 32 && kLanes == 16 ? 6 : 4;
constexpr Int kTilesAtOnce = kVectorsInATile == 1 ? 2 : 1;
constexpr Int kBytesAhead = 4096;

// The rows of a in 8 bits: four codes in each word, and for each group its scale and its codes'
// sum.
struct RoundedRows {
  Matrix words, scales, sums;

  RoundedRows from(Int row) const {
    return {words.row_block(row, words.rows), scales.row_block(row, scales.rows),
            sums.row_block(row, sums.rows)};
  }
};

void round_row(const Matrix& a, Int r, const RoundedRows& out) {
  using Codes = int8_t __attribute__((vector_size(kLanes)));
  constexpr float kRounder = 0x1.8p23f;  // Adding it rounds to the nearest integer, ties to even.
  for (Int g = 0; g < a.cols / kGroup; ++g) {
    Vec x[kGroup / kLanes], largest{}, not_finite{}, sum{};
    for (Int v = 0; v < kGroup / kLanes; ++v) {
      x[v] = a.load(r, g * kGroup + v * kLanes);
      largest = max(largest, max(x[v], -x[v]));
      not_finite += x[v] * 0;
    }
    const float size = max_of(largest), inverse = size > 0 ? 127 / size : 0;
    for (Int v = 0; v < kGroup / kLanes; ++v) {
      const Vec shifted = x[v] * inverse + kRounder;
      const Codes codes = __builtin_convertvector(Ints(shifted), Codes);
      std::memcpy(out.words.row(r) + (g * kGroup + v * kLanes) / 4, &codes, sizeof codes);
      sum += shifted - kRounder;
    }
    out.scales.row(r)[g] = size / 127;
    out.sums.row(r)[g] = sum_of(sum + not_finite);
  }
}

struct PackedTile {
  const uint8_t* blocks;
  Int groups;
  RoundedRows a;
  Matrix c;
  Into into;
  bool streams;  // Whether the blocks come from memory, and not from the cache.
};

// Each result is one chain over the groups, so its bits depend on no other row or column.
template <class Stored, int Rows, int Tiles>
void run_packed_tile(const PackedTile& t) {
  constexpr int kVectors = Tiles * kVectorsInATile;
  const Int groups = t.groups, word_stride = t.a.words.stride, stride = t.a.scales.stride;
  const float *const scales = t.a.scales.row(0), *const code_sums = t.a.sums.row(0);
  const auto* words = reinterpret_cast<const uint8_t*>(t.a.words.row(0));
  Vec sums[Rows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] = t.into == kAdd ? load(t.c.row(r) + v * kLanes) : Vec{};
  }
  for (Int g = 0; g < groups; ++g, words += kGroup) {
    auto block = [&](int v) {
      return t.blocks + (v / kVectorsInATile * groups + g) * Stored::kBytes;
    };
    auto column = [](int v) { return v % kVectorsInATile * kLanes; };
    if (t.streams) {
      const uint8_t* ahead = t.blocks +
                             Tiles * (g * Stored::kBytes + (Tiles > 1) * groups * Stored::kBytes) +
                             kBytesAhead;
#pragma GCC unroll 32
      for (Int i = 0; i < Tiles * Stored::kBytes; i += kCacheLine) prefetch(ahead + i);
    }
    Ints dots[Rows][kVectors] = {};
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      Bits codes[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) codes[v] = Stored::codes(block(v), column(v), quad);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const int32_t x = read_as<int32_t>(words + 4 * (r * word_stride + quad));
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v)
          dots[r][v] = dot_of_four<Stored::kFillsByte>(dots[r][v], codes[v], x);
      }
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Vec scale = Stored::scale(block(v), column(v));
      const Vec minus_zero =
          kTakenFromCodes<Stored::kFillsByte> - Stored::zero(block(v), column(v));
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const Vec dot =
            multiply_add(to_floats(dots[r][v]), minus_zero, splat(code_sums[r * stride + g]));
        sums[r][v] = multiply_add(sums[r][v], dot, scale * scales[r * stride + g]);
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) store(t.c.row(r) + v * kLanes, sums[r][v]);
  }
}

// A few rows read one tile at a time, which is one run of memory. More share two tiles' codes.
template <class Stored>
void multiply_tiles(const Matrix& c, const RoundedRows& a, const Matrix& b, Into into, Int first,
                    Int stop) {
  const Int groups = b.rows / kGroup;
  for (Int tile = first; tile < stop;) {
    const Int tiles = c.rows >= kPackedRows && tile + kTilesAtOnce <= stop ? kTilesAtOnce : 1;
    const uint8_t* blocks = static_cast<const uint8_t*>(b.data) + tile * groups * Stored::kBytes;
    for (Int row = 0; row < c.rows;) {
      const Int left = c.rows - row,
                rows = left >= kPackedRows ? kPackedRows : std::min<Int>(left, 2);
      PackedTile t{blocks,      groups,
                   a.from(row), c.block(row, tile * kTileColumns, rows, tiles * kTileColumns),
                   into,        row == 0};
      if (rows == kPackedRows && tiles == kTilesAtOnce) {
        run_packed_tile<Stored, kPackedRows, kTilesAtOnce>(t);
        row += rows;
        continue;
      }
      for (Int i = 0; i < tiles; ++i) {
        (rows > 1 ? run_packed_tile<Stored, 2, 1> : run_packed_tile<Stored, 1, 1>)(t);
        t.blocks += groups * Stored::kBytes;
        t.c = t.c.col_block(kTileColumns, kTileColumns);
      }
      row += std::min<Int>(rows, 2);
    }
    tile += tiles;
  }
}

// Writes the floats of the block of b that starts at this row and column.
template <class Stored>
void unpack(const Matrix& b, Int row, Int col, const Matrix& out) {
  for (Int n = 0; n < out.cols; n += kLanes) {
    const Int tile = (col + n) / kTileColumns, column = (col + n) % kTileColumns;
    const uint8_t* block =
        static_cast<const uint8_t*>(b.data) + (tile * b.rows + row) / kGroup * Stored::kBytes;
    for (Int k = 0; k < out.rows; k += kGroup, block += Stored::kBytes) {
      const Vec scale = Stored::scale(block, column), zero = Stored::zero(block, column);
      for (Int quad = 0; quad < kQuads; ++quad) {
        const Bits codes = Stored::codes(block, column, quad);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          store(out.row(k + 4 * quad + i) + n,
                (to_floats(Ints(codes >> 8 * i & 255)) - zero) * scale);
        }
      }
    }
  }
}

// c (+)= a b^T, as a gradient needs. It unpacks a small block at a time, and multiplies floats.
void by_transposed(const Matmul& matmul, const Matrix& c, const Matrix& a, const Matrix& b,
                   Into into) {
  constexpr Int kBlockInputs = 8 * kGroup, kBlockOutputs = 16 * kTileColumns;
  auto block_of_inputs = [&](Int piece) {
    Scratch scratch;
    const Matrix floats = scratch.matrix(kBlockInputs, kBlockOutputs);
    const Int k = piece * kBlockInputs;
    for (Int n = 0; n < b.cols; n += kBlockOutputs) {
      const Matrix block = floats.block(0, 0, b.rows - k, b.cols - n);
      with_packed_type(b.format, [&](auto stored) { unpack<decltype(stored)>(b, k, n, block); });
      Matmul{nullptr, matmul.in_bfloat16}(c.col_block(k, block.rows), a.col_block(n, block.cols),
                                          block.t(), n ? kAdd : into);
    }
  };
  matmul.threads->for_each(ceil_div(b.rows, kBlockInputs), block_of_inputs);
}

}  // namespace

void Matmul::by_packed(const Matrix& c, const Matrix& a, const Matrix& b, Into into) const {
  if (b.transposed) return by_transposed(*this, c, a, b.t(), into);
  Scratch scratch;
  const Int groups = a.cols / kGroup, tiles = b.cols / kTileColumns;
  const RoundedRows rounded{scratch.matrix(a.rows, a.cols / 4), scratch.matrix(a.rows, groups),
                            scratch.matrix(a.rows, groups)};
  threads->for_rows(a.rows, 2 * a.cols, [&](Int r) { round_row(a, r, rounded); });
  // Reading a block takes about as long as multiplying it by 8 rows.
  const Int work = (c.rows + 8) * groups * 2 * kTilesAtOnce;
  threads->for_ranges(ceil_div(tiles, kTilesAtOnce), work, [&](Int start, Int stop) {
    with_packed_type(b.format, [&](auto stored) {
      multiply_tiles<decltype(stored)>(c, rounded, b, into, start * kTilesAtOnce,
                                       std::min(stop * kTilesAtOnce, tiles));
    });
  });
}

}  // namespace moe
