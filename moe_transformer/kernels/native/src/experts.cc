// The dropless expert FFN, forward and backward.
//
// A thread takes an expert, and carries a block of its rows through all its layers while they are
// in the cache. Results land in rows of their own, and are added up by token at the end, so no two
// threads write to one place.
#include "activations.h"
#include "dispatch.h"
#include "matmul.h"

namespace moe {
namespace {

constexpr Int kExpertRows = 384;

// A matrix for each expert, or its gradient. With an adapter, it stands for base + a b.
struct Weight {
  const Array *base, *a, *b;
};

// The weights lie among a call's arrays in this order: w_in, w_gate if gated, any hidden matrices
// and w_out, each followed by its adapter if it has one, and then any biases [E, F] of the first
// layer.
// Options: the three of the activation, whether the first layer is gated, and for each matrix
// whether it has an adapter.
struct Weights {
  Weights(const Call& call, const Array* next, const Array* end) {
    for (size_t w = 4; w < call.options.size(); ++w) {
      const bool is_adapted = call.options[w];
      matrices.push_back(is_adapted ? Weight{next, next + 1, next + 2} : Weight{next, {}, {}});
      next += is_adapted ? 3 : 1;
    }
    biases.assign(next, end);
  }

  std::vector<Weight> matrices;
  std::vector<Array> biases;
};

// Inputs: x [T, D], ids [T, K], gates [T, K], and the weights.
struct Experts : Weights {
  Experts(const Call& call, size_t inputs)
      : Weights(call, call.inputs.data() + 3, call.inputs.data() + inputs),
        threads(call.threads),
        x(call.inputs[0].matrix()),
        gates(call.inputs[2].floats()),
        activation{Kind(int(call.options[0])), float(call.options[1]), float(call.options[2])},
        gated(call.options[3]),
        out(matrices.size() - 1),
        layers(out - gated),
        dispatch(call.inputs[1], matrices[0].base->shape[0], threads),
        matmul{&threads, x.format == Format::kBFloat16} {
    for (Int w = 0; w < out; ++w) offsets.push_back(offsets.back() + width(w));
  }

  Matrix base(Int w, Int expert) const { return matrices[w].base->matrix(expert); }

  // in a, of the adapter of matrix w.
  Matrix narrowed(const Matrix& in, Int w, Int expert, Scratch& scratch) const {
    const Matrix a = matrices[w].a->matrix(expert), low = scratch.matrix(in.rows, a.cols);
    matmul(low, in, a);
    return low;
  }

  // c = in w.
  void multiply(const Matrix& c, const Matrix& in, Int w, Int expert) const {
    matmul(c, in, base(w, expert), kOverwrite, w < out ? base(w + 1, expert) : Matrix{});
    if (!matrices[w].a) return;
    Scratch scratch;
    matmul(c, narrowed(in, w, expert, scratch), matrices[w].b->matrix(expert), kAdd);
  }

  // d_in (+)= d w^T. If w has an adapter, it returns the gradient of `narrowed`.
  Matrix pull_back(const Matrix& d_in, const Matrix& d, Int w, Int expert, Into into,
                   const Matrix& next, Scratch& scratch) const {
    matmul(d_in, d, base(w, expert).t(), into, next);
    if (!matrices[w].a) return {};
    const Matrix b = matrices[w].b->matrix(expert), d_low = scratch.matrix(d.rows, b.rows);
    matmul(d_low, d, b.t());
    matmul(d_in, d_low, matrices[w].a->matrix(expert).t(), kAdd);
    return d_low;
  }

  // Hidden layer l has the matrices from first_matrix(l) to before first_matrix(l + 1).
  Int first_matrix(Int layer) const { return layer + (gated && layer > 0); }
  Int width(Int w) const { return base(w, 0).cols; }

  // The products of a block with all matrices but w_out lie side by side.
  Matrix product(const Matrix& products, Int w) const {
    return products.col_block(offsets[w], width(w));
  }

  // body(first row, rows) for each block of an expert. Blocks grow with the threads that share one.
  template <class Body>
  void for_blocks(Int expert, const Body& body) const {
    for (Int row = dispatch.start(expert), left = dispatch.load(expert); left > 0;) {
      Int blocks = ceil_div(left, kExpertRows * std::min<Int>(threads.available(), 8));
      // Each block but the last is even, as bfloat16 is multiplied in pairs.
      Int rows = std::min(round_up(ceil_div(left, blocks), 6), left);
      body(row, rows);
      row += rows;
      left -= rows;
    }
  }

  float gate(Int row) const { return gates[dispatch.assignment(row)]; }

  // visit(column, units) along row r of a layer.
  template <class Visit>
  MOE_INLINE void for_units(const Matrix& products, Int layer, Int r, const Visit& visit) const {
    Int first = first_matrix(layer), last = first_matrix(layer + 1) - 1, cols = width(first);
    const float *in = products.row(r) + offsets[first], *gate = products.row(r) + offsets[last];
    const Activation kind = activation;
    for (Int f = 0; f < cols; f += kLanes) {
      visit(f, hidden_units(kind, last > first, load(in + f, cols - f), load(gate + f, cols - f)));
    }
  }

  // A layer's hidden units. Those of the last layer are multiplied by their tokens' gates.
  Matrix hidden(const Matrix& products, Int layer, Int row, Scratch& scratch) const {
    Matrix h = scratch.matrix(products.rows, width(first_matrix(layer)));
    threads.for_rows(h.rows, 2 * h.cols, [&](Int r) {
      float scale = layer + 1 == layers ? gate(row + r) : 1, *out = h.row(r);
      for_units(products, layer, r, [&](Int f, Units u) { store(out + f, u.value * scale); });
    });
    return h;
  }

  Matrix gathered(const Matrix& tokens, Int row, Int rows, Scratch& scratch) const {
    Matrix block = scratch.matrix(rows, tokens.cols);
    dispatch.gather(tokens, row, block);
    return block;
  }

  const Threads& threads;
  const Matrix x;
  const float* const gates;
  const Activation activation;
  const bool gated;
  const Int out, layers;  // The number of w_out among the matrices, and how many are hidden.
  const Dispatch dispatch;
  const Matmul matmul;
  std::vector<Int> offsets{0};
};

void add_row(const Matrix& to, const Array& rows, Int row) {
  const Matrix from = rows.matrix();
  for (Int r = 0; r < to.rows; ++r) {
    for (Int c = 0; c < to.cols; c += kLanes) to.store(r, c, to.load(r, c) + from.load(row, c));
  }
}

void add_column_sums(const Matrix& from, const Array& rows, Int row) {
  if (rows.shape.empty()) return;
  const Matrix to = rows.matrix();
  for (Int r = 0; r < from.rows; ++r) {
    for (Int c = 0; c < to.cols; c += kLanes) to.store(row, c, to.load(row, c) + from.load(r, c));
  }
}

// An expert's part of a gradient, or an empty matrix if that is not wanted.
Matrix part_of(const Array* gradient, Int expert) {
  return gradient && !gradient->shape.empty() ? gradient->matrix(expert) : Matrix{};
}

// Outputs: y [T, D], a workspace [T K, D] and, for a backward pass, the products [T K, ...].
MOE_KERNEL(experts_forward) {
  const Experts ffn(call, call.inputs.size());
  const Matrix results = call.outputs[1].matrix();
  const bool saves = call.outputs.size() > 2;
  const Matrix saved = saves ? call.outputs[2].matrix() : Matrix{};
  const std::vector<Int> experts = ffn.dispatch.by_load(1);
  call.threads.for_each(experts.size(), [&](Int turn) {
    Int e = experts[turn];
    ffn.for_blocks(e, [&](Int row, Int rows) {
      Scratch scratch;
      Matrix products =
          saves ? saved.row_block(row, rows) : scratch.matrix(rows, ffn.offsets.back());
      Matrix h = ffn.gathered(ffn.x, row, rows, scratch);
      for (Int layer = 0; layer < ffn.layers; ++layer) {
        for (Int w = ffn.first_matrix(layer); w < ffn.first_matrix(layer + 1); ++w) {
          ffn.multiply(ffn.product(products, w), h, w, e);
          if (w < Int(ffn.biases.size())) add_row(ffn.product(products, w), ffn.biases[w], e);
        }
        h = ffn.hidden(products, layer, row, scratch);
      }
      ffn.multiply(results.row_block(row, rows), h, ffn.out, e);
    });
  });
  ffn.dispatch.combine(results, call.outputs[0].matrix());
  if (saves) saved.row_block(ffn.dispatch.rows(), saved.rows).fill_zeros();
}

// Further inputs: the products, and dy [T, D].
// Outputs: dx, a workspace [T K, D], dgates, and for each of the weights' arrays its gradient, or a
// number if that is not wanted.
MOE_KERNEL(experts_backward) {
  const Experts ffn(call, call.inputs.size() - 2);
  const Matrix saved = call.inputs.end()[-2].matrix(), dy_TxD = call.inputs.back().matrix();
  const Matrix results = call.outputs[1].matrix();
  const Array& dgates = call.outputs[2];
  const Weights grads(call, call.outputs.data() + 3, call.outputs.data() + call.outputs.size());
  const Int out = ffn.out;
  dgates.matrix().fill_zeros();
  for (const Array& gradient : call.outputs) {
    if (gradient.shape.empty()) *gradient.floats() = 0;
  }
  for (const Array& dbias : grads.biases) {
    if (!dbias.shape.empty()) dbias.matrix().fill_zeros();
  }
  const std::vector<Int> experts = ffn.dispatch.by_load(0);
  call.threads.for_each(experts.size(), [&](Int turn) {
    Int e = experts[turn];
    for (Int w = 0; w <= out && ffn.dispatch.load(e) == 0; ++w) {
      const Weight& dw = grads.matrices[w];
      for (const Array* gradient : {dw.base, dw.a, dw.b}) part_of(gradient, e).fill_zeros();
    }
    ffn.for_blocks(e, [&](Int row, Int rows) {
      Scratch scratch;
      const Into into = row == ffn.dispatch.start(e) ? kOverwrite : kAdd;
      auto add_gradients = [&](Int w, const Matrix& in, const Matrix& d, const Matrix& d_low,
                               const Matrix& next) {
        const Weight& dw = grads.matrices[w];
        ffn.matmul(part_of(dw.base, e), in.t(), d, into, next);
        ffn.matmul(part_of(dw.a, e), in.t(), d_low, into);
        if (dw.b) ffn.matmul(part_of(dw.b, e), ffn.narrowed(in, w, e, scratch).t(), d, into);
      };
      const Matrix products = saved.row_block(row, rows);
      const Matrix dproducts = scratch.matrix(rows, products.cols);
      const Matrix dy = ffn.gathered(dy_TxD, row, rows, scratch);
      Matrix dh = scratch.matrix(rows, ffn.base(out, e).rows);
      Matrix d_low = ffn.pull_back(dh, dy, out, e, kOverwrite, products, scratch);
      for (Int layer = ffn.layers - 1; layer >= 0; --layer) {
        const Int first = ffn.first_matrix(layer), stop = ffn.first_matrix(layer + 1);
        const bool is_last = stop == out;
        // Turns dh into the products' gradients, and leaves the gated hidden units in its place.
        call.threads.for_rows(rows, 4 * dh.cols, [&](Int r) {
          const Matrix d_in = ffn.product(dproducts, first),
                       d_gate = ffn.product(dproducts, stop - 1);
          const Matrix own = dh;
          float scale = is_last ? ffn.gate(row + r) : 1;
          Vec dgate{};  // dy . y equals dh . h, so the experts' outputs need not be saved.
          ffn.for_units(products, layer, r, [&](Int f, Units units) {
            Vec d = own.load(r, f);
            dgate += d * units.value;
            own.store(r, f, units.value * scale);
            d_in.store(r, f, d * scale * units.by_in);
            if (stop - first > 1) d_gate.store(r, f, d * scale * units.by_gate);
          });
          if (is_last) dgates.floats()[ffn.dispatch.assignment(row + r)] = sum_of(dgate);
        });
        if (is_last) add_gradients(out, dh, dy, d_low, ffn.base(first, e));
        Matrix input = layer ? ffn.hidden(products, layer - 1, row, scratch)
                             : ffn.gathered(ffn.x, row, rows, scratch);
        dh = layer ? scratch.matrix(rows, input.cols) : results.row_block(row, rows);
        for (Int w = first; w < stop; ++w) {
          Matrix d = ffn.product(dproducts, w);
          if (w < Int(ffn.biases.size())) add_column_sums(d, grads.biases[w], e);
          d_low = ffn.pull_back(dh, d, w, e, w == first ? kOverwrite : kAdd,
                                part_of(grads.matrices[w].base, e), scratch);
          add_gradients(w, input, d, d_low, w + 1 < stop ? ffn.base(w + 1, e) : Matrix{});
        }
      }
    });
  });
  ffn.dispatch.combine(results, call.outputs[0].matrix());
}

}  // namespace
}  // namespace moe
