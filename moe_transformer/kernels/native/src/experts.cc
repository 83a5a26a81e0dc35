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

// Inputs: x [T, D], ids [T, K], gates [T, K], w_in, w_gate if gated, any hidden matrices, w_out,
// and any biases [E, F] of the first layer.
// Options: the three of the activation, whether the first layer is gated, and how many biases.
struct Experts {
  Experts(const Call& call, size_t inputs)
      : threads(call.threads),
        x(call.inputs[0].matrix()),
        gates(call.inputs[2].floats()),
        weights(call.inputs.begin() + 3, call.inputs.begin() + inputs - Int(call.options[4])),
        biases(call.inputs.begin() + 3 + weights.size(), call.inputs.begin() + inputs),
        activation{Kind(int(call.options[0])), float(call.options[1]), float(call.options[2])},
        gated(call.options[3]),
        layers(weights.size() - 1 - gated),
        dispatch(call.inputs[1], weights[0].shape[0], threads),
        matmul{&threads, x.format == Format::kBFloat16} {
    for (Int w = 0; w < first_matrix(layers); ++w) offsets.push_back(offsets.back() + width(w));
  }

  // Hidden layer l has the matrices from first_matrix(l) to before first_matrix(l + 1).
  Int first_matrix(Int layer) const { return layer + (gated && layer > 0); }
  Int width(Int w) const { return weights[w].shape[2]; }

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
  const std::vector<Array> weights, biases;
  const Activation activation;
  const bool gated;
  const Int layers;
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
  const Matrix to = rows.matrix();
  for (Int r = 0; r < from.rows; ++r) {
    for (Int c = 0; c < to.cols; c += kLanes) to.store(row, c, to.load(row, c) + from.load(r, c));
  }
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
          ffn.matmul(ffn.product(products, w), h, ffn.weights[w].matrix(e), kOverwrite,
                     ffn.weights[w + 1].matrix(e));
          if (w < Int(ffn.biases.size())) add_row(ffn.product(products, w), ffn.biases[w], e);
        }
        h = ffn.hidden(products, layer, row, scratch);
      }
      ffn.matmul(results.row_block(row, rows), h, ffn.weights.back().matrix(e));
    });
  });
  ffn.dispatch.combine(results, call.outputs[0].matrix());
  if (saves) saved.row_block(ffn.dispatch.rows(), saved.rows).fill_zeros();
}

// Further inputs: the products, and dy [T, D].
// Outputs: dx, a workspace [T K, D], dgates, and a gradient for each matrix and bias.
MOE_KERNEL(experts_backward) {
  const Experts ffn(call, call.inputs.size() - 2);
  const Matrix saved = call.inputs.end()[-2].matrix(), dy_TxD = call.inputs.back().matrix();
  const Matrix results = call.outputs[1].matrix();
  const Array &dgates = call.outputs[2], *dweights = &call.outputs[3];
  const Int out = ffn.weights.size() - 1;
  const Array* dbiases = dweights + out + 1;
  dgates.matrix().fill_zeros();
  for (size_t b = 0; b < ffn.biases.size(); ++b) dbiases[b].matrix().fill_zeros();
  const std::vector<Int> experts = ffn.dispatch.by_load(0);
  call.threads.for_each(experts.size(), [&](Int turn) {
    Int e = experts[turn];
    auto weight = [&](Int w) { return ffn.weights[w].matrix(e); };
    auto dweight = [&](Int w) { return dweights[w].matrix(e); };
    for (Int w = 0; w <= out && ffn.dispatch.load(e) == 0; ++w) dweight(w).fill_zeros();
    ffn.for_blocks(e, [&](Int row, Int rows) {
      Scratch scratch;
      const Into into = row == ffn.dispatch.start(e) ? kOverwrite : kAdd;
      const Matrix products = saved.row_block(row, rows);
      const Matrix dproducts = scratch.matrix(rows, products.cols);
      const Matrix dy = ffn.gathered(dy_TxD, row, rows, scratch);
      Matrix dh = scratch.matrix(rows, weight(out).rows);
      ffn.matmul(dh, dy, weight(out).t(), kOverwrite, products);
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
        if (is_last) ffn.matmul(dweight(out), dh.t(), dy, into, weight(first));
        Matrix input = layer ? ffn.hidden(products, layer - 1, row, scratch)
                             : ffn.gathered(ffn.x, row, rows, scratch);
        dh = layer ? scratch.matrix(rows, input.cols) : results.row_block(row, rows);
        for (Int w = first; w < stop; ++w) {
          Matrix d = ffn.product(dproducts, w);
          if (w < Int(ffn.biases.size())) add_column_sums(d, dbiases[w], e);
          ffn.matmul(dh, d, weight(w).t(), w == first ? kOverwrite : kAdd, dweight(w));
          ffn.matmul(dweight(w), input.t(), d, into, w + 1 < stop ? weight(w + 1) : Matrix{});
        }
      }
    });
  });
  ffn.dispatch.combine(results, call.outputs[0].matrix());
}

}  // namespace
}  // namespace moe
