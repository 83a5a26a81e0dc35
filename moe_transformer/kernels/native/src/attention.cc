// Flash attention, in which each query sees one span of the keys.
//
// A block of queries visits only the keys that one of them sees, so a causal mask, a window and
// other documents all save work. The scores of one tile exist at a time.
#include <cmath>

#include "kernel.h"
#include "matmul.h"

namespace moe {
namespace {

constexpr Int kQueries = 48, kKeys = 256;
constexpr float kHidden = -1e30f, kFloor = kHidden / 2;  // As in attention/softmax.py.

struct Range {
  Int start, stop;
};

// Inputs: q [B, L, H, C], k and v [B, S, G, C], and each query's start and stop [B, L].
struct Attention {
  explicit Attention(const Call& call)
      : q(call.inputs[0]),
        k(call.inputs[1]),
        v(call.inputs[2]),
        starts(call.inputs[3].ints()),
        stops(call.inputs[4].ints()),
        matmul{nullptr, q.format == Format::kBFloat16} {}

  Range span(Int b, Int query) const {
    return {std::max<Int>(starts[b * length + query], 0),
            std::min<Int>(stops[b * length + query], slots)};
  }

  // body(first key, keys) for each tile that the block of queries from `first` needs, within
  // `limit`. Tiles never cross a multiple of kKeys.
  template <class Body>
  void for_tiles(Int b, Int first, Range limit, const Body& body) const {
    Range all{slots, 0};
    for (Int query = first; query < std::min(first + kQueries, length); ++query) {
      if (Range own = span(b, query); own.start < own.stop) {
        all = {std::min(all.start, own.start), std::max(all.stop, own.stop)};
      }
    }
    Int stop = std::min(all.stop, limit.stop);
    for (Int key = std::max(all.start, limit.start) / kLanes * kLanes, end; key < stop; key = end) {
      end = std::min(round_up(key + 1, kKeys), stop);
      body(key, end - key);
    }
  }

  // Where a query's number is in an array [B, L, H].
  Int index(Int b, Int query, Int h) const { return (b * length + query) * heads + h; }

  const Array &q, &k, &v;
  const int32_t *const starts, *const stops;
  const Matmul matmul;
  const Int batch = q.shape[0], length = q.shape[1], heads = q.shape[2], slots = k.size(-3);
  const Int kv_heads = k.size(-2), group = heads / kv_heads, blocks = ceil_div(length, kQueries);
  const float scale = 1 / std::sqrt(float(q.shape[3]));
};

// Outputs: the values [B, L, H, C], and the log-sum-exp of each query's logits [B, L, H].
// A sixth input says which layer to take of keys and values [B, layers, S, G, C].
MOE_KERNEL(attention_forward) {
  const Attention a(call);
  auto attend = [&](Int turn) {
    const Int first = turn % a.blocks * kQueries;
    const Int h = turn / a.blocks % a.heads, b = turn / a.blocks / a.heads;
    const Matrix q = a.q.head(b, h).row_block(first, kQueries);
    const Int cache = call.inputs.size() > 5 ? b * a.k.shape[1] + *call.inputs[5].ints() : b;
    const Matrix k = a.k.head(cache, h / a.group), v = a.v.head(cache, h / a.group);
    const Matrix out = call.outputs[0].head(b, h).row_block(first, kQueries);
    Scratch scratch;
    const Matrix tile = scratch.matrix(q.rows, kKeys), sums = scratch.matrix(q.rows, out.cols);
    float tops[kQueries], totals[kQueries] = {};
    std::fill_n(tops, kQueries, kFloor);
    Into into = kOverwrite;
    a.for_tiles(b, first, {0, a.slots}, [&](Int key, Int keys) {
      const Matrix z = tile.col_block(0, keys);
      // Under a causal mask, the last values are those that no block has read yet.
      const Matrix unread = v.row_block(std::max<Int>(key + keys - kQueries, 0), kQueries);
      a.matmul(z, q, k.row_block(key, keys).t(), kOverwrite, unread);
      float old_tops[kQueries];
      for (Int r = 0; r < q.rows; ++r) {
        Range seen = a.span(b, first + r);
        Vec top = splat(old_tops[r] = tops[r]);
        float* row = z.row(r);
        for (Int s = 0; s < keys; s += kLanes) {
          auto visible = lanes_between(seen.start - key - s, seen.stop - key - s);
          Vec logits = visible ? load(row + s) * a.scale : splat(kHidden);
          store(row + s, logits);
          top = max(top, logits);
        }
        tops[r] = max_of(top);
      }
      for (Int r = 0; r < q.rows; ++r) {
        Vec total{};
        float *row = z.row(r), top = tops[r];
        for (Int s = 0; s < keys; s += kLanes) {
          Vec weights = exp(load(row + s) - top);
          store(row + s, weights);
          total += weights;
        }
        if (into == kAdd) {
          Vec fade = exp(splat(old_tops[r] - top));
          totals[r] *= fade[0];
          for (Int c = 0; c < sums.cols; c += kLanes) sums.store(r, c, sums.load(r, c) * fade);
        }
        totals[r] += sum_of(total);
      }
      a.matmul(sums, z, v.row_block(key, keys), std::exchange(into, kAdd), out);
    });
    if (into == kOverwrite) sums.fill_zeros();
    for (Int r = 0; r < q.rows; ++r) {
      float total = totals[r] == 0 ? 1 : totals[r], share = 1 / total;
      for (Int c = 0; c < out.cols; c += kLanes) out.store(r, c, sums.load(r, c) * share);
      call.outputs[1].floats()[a.index(b, first + r, h)] = tops[r] + std::log(total);
    }
  };
  Int work = std::min(a.length, kQueries) * a.slots + a.slots * a.q.shape[3];
  call.threads.for_rows(a.batch * a.heads * a.blocks, work, attend);
}

// Further inputs: both outputs, and their cotangents. Outputs: dq, dk and dv.
MOE_KERNEL(attention_backward) {
  const Attention a(call);
  const Array &values = call.inputs[5], &log_totals = call.inputs[6];
  const Array &d_values = call.inputs[7], &d_log_totals = call.inputs[8];

  // One block of queries against the keys in `limit`. It writes dq and adds to dk and dv, which
  // start at the limit. A gradient that is not wanted has no data.
  auto visit = [&](Int b, Int h, Int first, Range limit, const Matrix& dq, const Matrix& dk,
                   const Matrix& dv) {
    auto own = [&](const Array& array) { return array.head(b, h).row_block(first, kQueries); };
    auto following = [&](const Array& array) {
      return array.head(b, h).row_block(first + kQueries, kQueries);
    };
    const Matrix q = own(a.q), out = own(values), d_out = own(d_values);
    const Matrix k = a.k.head(b, h / a.group), v = a.v.head(b, h / a.group);
    Scratch scratch;
    const Matrix tile = scratch.matrix(q.rows, kKeys), d_tile = scratch.matrix(q.rows, kKeys);
    float d_totals[kQueries];
    Into into = kOverwrite;
    a.for_tiles(b, first, limit, [&](Int key, Int keys) {
      for (Int r = 0; r < q.rows && into == kOverwrite; ++r) {
        Vec dot{};
        for (Int c = 0; c < out.cols; c += kLanes) dot += out.load(r, c) * d_out.load(r, c);
        d_totals[r] = d_log_totals.floats()[a.index(b, first + r, h)] - sum_of(dot);
      }
      const Matrix z = tile.col_block(0, keys), dz = d_tile.col_block(0, keys);
      a.matmul(z, q, k.row_block(key, keys).t());
      a.matmul(dz, d_out, v.row_block(key, keys).t());
      for (Int r = 0; r < q.rows; ++r) {
        Range seen = a.span(b, first + r);
        float log_total = log_totals.floats()[a.index(b, first + r, h)], d_total = d_totals[r];
        float *row = z.row(r), *d_row = dz.row(r), scale = a.scale;
        for (Int s = 0; s < keys; s += kLanes) {
          auto visible = lanes_between(seen.start - key - s, seen.stop - key - s);
          Vec weights = exp(load(row + s) * scale - log_total);
          store(row + s, visible ? weights : Vec{});
          store(d_row + s, visible ? weights * (load(d_row + s) + d_total) * scale : Vec{});
        }
      }
      if (dq.data) a.matmul(dq, dz, k.row_block(key, keys), into, following(a.q));
      if (dk.data)
        a.matmul(dk.row_block(key - limit.start, keys), dz.t(), q, kAdd, following(values));
      if (dv.data)
        a.matmul(dv.row_block(key - limit.start, keys), z.t(), d_out, kAdd, following(d_values));
      into = kAdd;
    });
    if (into == kOverwrite) dq.fill_zeros();
  };
  auto dq_block = [&](Int b, Int h, Int first) {
    return call.outputs[0].head(b, h).row_block(first, kQueries);
  };

  // A thread owns the gradients of one head's keys. With fewer heads than threads it owns only a
  // tile of them, and dq takes a second pass. The sums and their order are the same.
  const Int streams = a.batch * a.kv_heads;
  const bool one_pass = streams >= call.threads.size() || a.slots <= kKeys;
  const Int share = one_pass ? a.slots : kKeys, shares = ceil_div(a.slots, share);
  call.threads.for_each(streams * shares, [&](Int turn) {
    const Int start = turn % shares * share, g = turn / shares % a.kv_heads;
    const Int b = turn / shares / a.kv_heads;
    const Matrix dk = call.outputs[1].head(b, g).row_block(start, share);
    const Matrix dv = call.outputs[2].head(b, g).row_block(start, share);
    dk.fill_zeros();
    dv.fill_zeros();
    for (Int h = g * a.group; h < (g + 1) * a.group; ++h) {
      for (Int first = 0; first < a.length; first += kQueries) {
        visit(b, h, first, {start, start + share}, one_pass ? dq_block(b, h, first) : Matrix{}, dk,
              dv);
      }
    }
  });
  call.threads.for_each(one_pass ? 0 : a.batch * a.heads * a.blocks, [&](Int turn) {
    const Int first = turn % a.blocks * kQueries;
    const Int h = turn / a.blocks % a.heads, b = turn / a.blocks / a.heads;
    visit(b, h, first, {0, a.slots}, dq_block(b, h, first), {}, {});
  });
}

}  // namespace
}  // namespace moe
