// The gated delta rule as its recurrence, which on a CPU is faster than its chunks.
//
// Inputs: q, k [B, L, H, K], v [B, L, H, V], controls [B, L, H, N] and the state [B, K, H, V].
// The controls are beta, the logarithm of one decay or of one for each key channel, and whether
// the token starts a document.
#include <cmath>

#include "kernel.h"

namespace moe {
namespace {

constexpr Int kSpan = 16;  // Tokens whose states the backward pass holds at a time.

// A state has a row for each key channel. Its rows, and the vectors that meet them, are padded
// with zeros to whole registers.
struct Head {
  Head(const Call& call, Int task)
      : b(task / call.inputs[0].size(-2)),
        h(task % call.inputs[0].size(-2)),
        q(of(call.inputs[0])),
        k(of(call.inputs[1])),
        v(of(call.inputs[2])),
        controls(of(call.inputs[3])),
        width(round_up(v.cols, kLanes)),
        size(k.cols * width),
        decays(scratch.floats(k.cols + kLanes)),
        decayed_key(scratch.floats(k.cols + kLanes)) {}

  Matrix of(const Array& array) const { return array.head(b, h); }
  float beta(Int t) const { return controls.row(t)[0]; }
  bool decays_by_channel() const { return controls.cols > 3; }

  // Sets `decays` and `decayed_key` to those of token t.
  MOE_INLINE void decay(Int t) const {
    const float *logs = controls.row(t) + 1, kept = !controls.row(t)[controls.cols - 1];
    const Vec same = decays_by_channel() ? Vec{} : splat(std::exp(*logs));
    for (Int i = 0; i < k.cols; i += kLanes) {
      const Vec a = kept * (decays_by_channel() ? exp(load(logs + i, k.cols - i)) : same);
      store(decays + i, a);
      store(decayed_key + i, a * k.load(t, i));
    }
  }

  void read(const Matrix& from, float* state) const {
    for (Int i = 0; i < k.cols; ++i) {
      for (Int c = 0; c < width; c += kLanes) store(state + i * width + c, from.load(i, c));
    }
  }

  void write(const float* state, const Matrix& to) const {
    for (Int i = 0; i < k.cols; ++i) std::copy_n(state + i * width, to.cols, to.row(i));
  }

  // The state's rows from column c, weighted by x. Four sums hide each other's latency.
  MOE_INLINE Vec weighted(const float* x, const float* state, Int c) const {
    Vec sums[4] = {};
    Int i = 0;
    for (; i + 4 <= k.cols; i += 4) {
      for (Int j = 0; j < 4; ++j) sums[j] += x[i + j] * load(state + (i + j) * width + c);
    }
    for (; i < k.cols; ++i) sums[0] += x[i] * load(state + i * width + c);
    return sums[0] + sums[1] + sums[2] + sums[3];
  }

  // Token t takes `before` to `after`, which may be the same. `error` is what it corrects.
  void step(Int t, const float* before, float* after, float* error) const {
    decay(t);
    const float *a = decays, *key = k.row(t);
    const Int keys = k.cols, stride = width;
    for (Int c = 0; c < stride; c += kLanes) {
      const Vec e = v.load(t, c) - weighted(decayed_key, before, c), written = beta(t) * e;
      store(error + c, e);
      for (Int i = 0, at = c; i < keys; ++i, at += stride) {
        store(after + at, a[i] * load(before + at) + key[i] * written);
      }
    }
  }

  const Int b, h;
  const Matrix q, k, v, controls;
  const Int width, size;
  Scratch scratch;
  float *const decays, *const decayed_key;
};

Int count_heads(const Call& call) { return call.inputs[0].shape[0] * call.inputs[0].size(-2); }

// Outputs: y [B, L, H, V], and the last state.
MOE_KERNEL(delta_rule_forward) {
  call.threads.for_each(count_heads(call), [&](Int task) {
    const Head head(call, task);
    const Matrix y = head.of(call.outputs[0]);
    Scratch scratch;
    float *state = scratch.floats(head.size), *error = scratch.floats(head.width);
    head.read(head.of(call.inputs[4]), state);
    for (Int t = 0; t < y.rows; ++t) {
      head.step(t, state, state, error);
      for (Int c = 0; c < y.cols; c += kLanes)
        y.store(t, c, head.weighted(head.q.row(t), state, c));
    }
    head.write(state, head.of(call.outputs[1]));
  });
}

// Further inputs: the gradients of those two. Outputs: the gradient of each input.
MOE_KERNEL(delta_rule_backward) {
  call.threads.for_each(count_heads(call), [&](Int task) {
    const Head head(call, task);
    const Matrix dy = head.of(call.inputs[5]), dq = head.of(call.outputs[0]);
    const Matrix dk = head.of(call.outputs[1]), dv = head.of(call.outputs[2]);
    const Matrix dcontrols = head.of(call.outputs[3]);
    const Int length = dy.rows, size = head.size, width = head.width, keys = dq.cols;
    // Spans are made again from their first states, of which there are at most about 256.
    const Int stretch = round_up(ceil_div(length, 256), kSpan);
    Scratch scratch;
    float* marks = scratch.floats((ceil_div(length, stretch) + 1) * size);
    float* firsts = scratch.floats((stretch / kSpan + 1) * size);
    float *states = scratch.floats((kSpan + 1) * size), *errors = scratch.floats(kSpan * width);
    float *dstate = scratch.floats(size), *rows = scratch.floats(3 * width);
    float *doutput = rows, *written = rows + width, *dread = rows + 2 * width;

    // Keeps the state before every `each` tokens from `start`, after the first, which is given.
    auto mark = [&](float* kept, Int start, Int stop, Int each) {
      for (; start + each < stop; start += each, kept += size) {
        head.step(start, kept, kept + size, errors);
        for (Int t = 1; t < each; ++t) head.step(start + t, kept + size, kept + size, errors);
      }
    };

    auto back = [&](Int t, const float* before, const float* error) {
      head.decay(t);
      float* own = dcontrols.row(t);
      const float beta = head.beta(t), *q = head.q.row(t), *k = head.k.row(t);
      float overlap = 0;
      for (Int i = 0; i < keys; ++i) overlap += q[i] * k[i];
      Vec dbeta{}, ddecay{};
      for (Int c = 0; c < width; c += kLanes) {
        const Vec dwritten = head.weighted(k, dstate, c) + overlap * dy.load(t, c);
        dbeta += dwritten * load(error + c);
        dv.store(t, c, beta * dwritten);
        store(doutput + c, dy.load(t, c));
        store(written + c, beta * load(error + c));
        store(dread + c, -beta * dwritten);
      }
      for (Int i = 0; i < keys; ++i) {
        const float query = q[i], key = k[i], a = head.decays[i];
        Vec dquery{}, dkey{};
        for (Int c = 0, at = i * width; c < width; c += kLanes, at += kLanes) {
          const Vec decayed = a * load(before + at), u = load(written + c), d = load(doutput + c);
          const Vec dafter = load(dstate + at) + query * d, dr = load(dread + c);
          const Vec ddecayed = dafter + key * dr;
          dquery += (decayed + key * u) * d;
          dkey += dafter * u + decayed * dr;
          ddecay += ddecayed * decayed;
          store(dstate + at, a * ddecayed);
        }
        dq.row(t)[i] = sum_of(dquery);
        dk.row(t)[i] = sum_of(dkey);
        if (head.decays_by_channel() || i + 1 == keys)
          own[head.decays_by_channel() ? 1 + i : 1] = sum_of(std::exchange(ddecay, Vec{}));
      }
      own[0] = sum_of(dbeta), own[dcontrols.cols - 1] = 0;
    };

    head.read(head.of(call.inputs[4]), marks);
    head.read(head.of(call.inputs[6]), dstate);
    mark(marks, 0, length, stretch);
    for (Int outer = (length - 1) / stretch; outer >= 0; --outer) {
      const Int start = outer * stretch, stop = std::min(start + stretch, length);
      std::copy_n(marks + outer * size, size, firsts);
      mark(firsts, start, stop, kSpan);
      for (Int span = (stop - start - 1) / kSpan; span >= 0; --span) {
        const Int first = start + span * kSpan, count = std::min(kSpan, stop - first);
        std::copy_n(firsts + span * size, size, states);
        for (Int t = 0; t < count; ++t) {
          head.step(first + t, states + t * size, states + (t + 1) * size, errors + t * width);
        }
        for (Int t = count - 1; t >= 0; --t) back(first + t, states + t * size, errors + t * width);
      }
    }
    head.write(dstate, head.of(call.outputs[4]));
  });
}

}  // namespace
}  // namespace moe
