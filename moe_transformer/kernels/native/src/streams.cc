// What residual rules do with a token's several vectors.
#include <cmath>

#include "kernel.h"
#include "matmul.h"

namespace moe {
namespace {

// An array [..., N, D], with a row for each token.
Matrix joined_in(const Array& array) {
  const Int width = array.size(-2) * array.size(-1);
  return {array.data, array.format, array.matrix().rows / array.size(-2), width, width};
}

// a[t] . b[t]
MOE_INLINE float dot(const Matrix a, const Matrix b, Int t) {
  Vec sum{};
  Int d = 0;
  if (a.format == Format::kFloat32 && b.format == Format::kFloat32) {
    for (; d + kLanes <= a.cols; d += kLanes) sum += load(a.row(t) + d) * load(b.row(t) + d);
  }
  for (; d < a.cols; d += kLanes) sum += a.load(t, d) * b.load(t, d);
  return sum_of(sum);
}

// For each of the N vectors that arrays [..., n, D] hold for a token, a matrix of all the tokens'.
std::vector<Matrix> streams_in(const Array* first, const Array* end) {
  std::vector<Matrix> streams;
  for (const Array* array = first; array != end; ++array) {
    const Int count = array->size(-2), width = array->size(-1);
    for (Int n = 0; n < count; ++n)
      streams.push_back(joined_in(*array).col_block(n * width, width));
  }
  return streams;
}

// to[t] = the sum over i of weights[i * step] from[i][t].
MOE_INLINE void add_up(const Matrix to, const std::vector<Matrix>& from, Int t,
                       const float* weights, Int step) {
  constexpr Int kVectors = 4;
  for (Int d = 0; d < to.cols; d += kVectors * kLanes) {
    Vec sums[kVectors] = {};
    for (size_t i = 0; i < from.size(); ++i) {
      const Matrix& x = from[i];
      const bool is_plain = x.format == Format::kFloat32 && d + kVectors * kLanes <= x.cols;
#pragma GCC unroll 4
      for (Int v = 0; is_plain && v < kVectors; ++v) {
        sums[v] += weights[i * step] * load(x.row(t) + d + v * kLanes);
      }
      if (is_plain) continue;
#pragma GCC unroll 4
      for (Int v = 0; v < kVectors; ++v) sums[v] += weights[i * step] * x.load(t, d + v * kLanes);
    }
#pragma GCC unroll 4
    for (Int v = 0; v < kVectors; ++v) to.store(t, d + v * kLanes, sums[v]);
  }
}

// weights [..., M, N], and the streams -> y [..., M, D].
MOE_KERNEL(mix_streams_forward) {
  const Array* in = call.inputs.data();
  const auto x = streams_in(in + 1, in + call.inputs.size());
  const auto y = streams_in(call.outputs.data(), call.outputs.data() + 1);
  const Int rows = y.size(), cols = x.size();
  call.threads.for_rows(y[0].rows, (rows + cols) * y[0].cols, [&](Int t) {
    for (Int m = 0; m < rows; ++m) add_up(y[m], x, t, in->floats() + (t * rows + m) * cols, 1);
  });
}

// A further input: dy. Outputs: the gradients of the weights and of the streams.
MOE_KERNEL(mix_streams_backward) {
  const Array *in = call.inputs.data(), *last = &call.inputs.back(), *out = call.outputs.data();
  const auto x = streams_in(in + 1, last), dy = streams_in(last, last + 1);
  const auto dx = streams_in(out + 1, out + call.outputs.size());
  const Int rows = dy.size(), cols = x.size(), width = x[0].cols;
  call.threads.for_rows(x[0].rows, (rows + 2 * cols) * width, [&](Int t) {
    for (Int n = 0; n < cols; ++n) {
      add_up(dx[n], dy, t, in->floats() + t * rows * cols + n, cols);
      for (Int m = 0; m < rows; ++m) out->floats()[(t * rows + m) * cols + n] = dot(dy[m], x[n], t);
    }
  });
}

// Streams [..., N, D], w [N D, M] and b [M]. Options: the norm's epsilon, and a floor of the
// weights.
struct Reading {
  explicit Reading(const Call& call)
      : streams(streams_in(call.inputs.data(), call.inputs.data() + 1)),
        joined(joined_in(call.inputs[0])),
        w(call.inputs[1].matrix()),
        b(call.inputs[2].floats()),
        epsilon(call.options[0]),
        floor(call.options[1]) {}

  float inverse_rms(Int t) const {
    return 1 / std::sqrt(dot(joined, joined, t) / w.rows + epsilon);
  }
  static float sigmoid(float z) { return 1 / (1 + std::exp(-z)); }

  const std::vector<Matrix> streams;
  const Matrix joined, w;
  const float *b, epsilon, floor;
};

// -> logits [..., M] and x [..., D]. A block of tokens stays in the cache for all its passes.
MOE_KERNEL(read_streams_forward) {
  constexpr Int kTokens = 64;
  const Reading in(call);
  const Matrix logits = call.outputs[0].matrix(), x = call.outputs[1].matrix();
  call.threads.for_each(ceil_div(x.rows, kTokens), [&](Int piece) {
    const Int start = piece * kTokens;
    Matmul{nullptr, false}(logits.row_block(start, kTokens), in.joined.row_block(start, kTokens),
                           in.w);
    std::vector<float> reads(in.streams.size());
    for (Int t = start; t < std::min(start + kTokens, x.rows); ++t) {
      const float scale = in.inverse_rms(t);
      float* z = logits.row(t);
      for (Int m = 0; m < logits.cols; ++m) z[m] = z[m] * scale + in.b[m];
      for (size_t n = 0; n < reads.size(); ++n) reads[n] = in.sigmoid(z[n]) + in.floor;
      add_up(x, in.streams, t, reads.data(), 1);
    }
  });
}

// Further inputs: the logits, and the gradients of the streams so far, of the logits and of x.
// Outputs: the gradients of the streams, of w [pieces, M, N D], and of the logits in all.
MOE_KERNEL(read_streams_backward) {
  const Reading in(call);
  const Matrix logits = call.inputs[3].matrix(), so_far = joined_in(call.inputs[4]);
  const Matrix given = call.inputs[5].matrix(), dx = call.inputs[6].matrix();
  const Matrix dstreams = joined_in(call.outputs[0]), dlogits = call.outputs[2].matrix();
  const Int pieces = call.outputs[1].shape[0], tokens = dx.rows, width = dx.cols;
  call.threads.for_each(pieces, [&](Int piece) {
    const Int start = tokens * piece / pieces, count = tokens * (piece + 1) / pieces - start;
    Scratch scratch;
    const Matrix dproducts = scratch.matrix(count, logits.cols);
    for (Int t = start; t < start + count; ++t) {
      const float scale = in.inverse_rms(t), *z = logits.row(t);
      float *dz = dlogits.row(t), along = 0;
      std::copy_n(given.row(t), given.cols, dz);
      for (size_t n = 0; n < in.streams.size(); ++n) {
        dz[n] += dot(dx, in.streams[n], t) * in.sigmoid(z[n]) * in.sigmoid(-z[n]);
      }
      for (Int m = 0; m < logits.cols; ++m) {
        dproducts.row(t - start)[m] = dz[m] * scale;
        along += dz[m] * (z[m] - in.b[m]);
      }
      const float through_norm = -along * scale * scale / in.w.rows;
      for (size_t n = 0; n < in.streams.size(); ++n) {
        const Matrix to = dstreams.col_block(n * width, width), own = in.streams[n];
        const Matrix before = so_far.col_block(n * width, width);
        const float read = in.sigmoid(z[n]) + in.floor;
        for (Int d = 0; d < width; d += kLanes) {
          to.store(t, d, before.load(t, d) + read * dx.load(t, d) + through_norm * own.load(t, d));
        }
      }
    }
    const Matmul matmul{nullptr, false};
    matmul(dstreams.row_block(start, count), dproducts, in.w.t(), kAdd);
    matmul(call.outputs[1].matrix(piece), dproducts.t(), in.joined.row_block(start, count));
  });
}

// m [N, N, T] -> m, with its columns normalised, and then its rows and columns in turn. Given that
// result's gradient as a second input, it gives the gradient of m instead. A lane is a token.
// Options: how often the columns are normalised, and what is added to each sum.
MOE_KERNEL(sinkhorn) {
  const Matrix given = call.inputs[0].matrix(), out = call.outputs[0].matrix();
  const Int n = call.inputs[0].shape[0], turns = 2 * Int(call.options[0]) - 1;
  const float epsilon = call.options[1];
  call.threads.for_ranges(
      ceil_div(given.cols, kLanes), turns * n * n * kLanes, [&](Int start, Int stop) {
        std::vector<Vec> m(n * n), dm(n * n), sums(turns * n);
        auto at = [n](Int turn, Int line, Int i) { return turn % 2 ? line * n + i : i * n + line; };
        for (Int t = start * kLanes; t < stop * kLanes; t += kLanes) {
          for (Int i = 0; i < n * n; ++i) m[i] = given.load(i, t);
          for (Int turn = 0; turn < turns; ++turn) {
            for (Int line = 0; line < n; ++line) {
              Vec sum = splat(epsilon);
              for (Int i = 0; i < n; ++i) sum += m[at(turn, line, i)];
              const Vec inverse = 1 / (sums[turn * n + line] = sum);
              for (Int i = 0; i < n; ++i) m[at(turn, line, i)] *= inverse;
            }
          }
          const bool goes_back = call.inputs.size() > 1;
          for (Int i = 0; goes_back && i < n * n; ++i) dm[i] = call.inputs[1].matrix().load(i, t);
          for (Int turn = turns - 1; goes_back && turn >= 0; --turn) {
            for (Int line = 0; line < n; ++line) {
              const Vec sum = sums[turn * n + line], inverse = 1 / sum;
              Vec dot{};
              for (Int i = 0; i < n; ++i) dot += dm[at(turn, line, i)] * m[at(turn, line, i)];
              for (Int i = 0; i < n; ++i) {
                dm[at(turn, line, i)] = (dm[at(turn, line, i)] - dot) * inverse;
                m[at(turn, line, i)] *= sum;
              }
            }
          }
          for (Int i = 0; i < n * n; ++i) out.store(i, t, goes_back ? dm[i] : m[i]);
        }
      });
}

}  // namespace
}  // namespace moe
