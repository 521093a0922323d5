// A thread holds the keys and values of one head in one window, and takes its queries in blocks.
// Scores have a row for each key, so that a softmax runs down the columns, in whole vectors.
#include "attention/window_blocks_cpu.h"

#include <algorithm>
#include <atomic>

#include "attention/rotary.h"
#include "attention/team.h"
#include "common/cpu.h"
#include "common/matrix_cpu.h"

namespace raygrid::attention {
namespace {

constexpr int kBlock = 64;
using Floats = Matrix<float>;

// Consecutive tokens of one head.
struct Run {
  int first;
  int count;
  int head;
};

template <class Function>
void with_narrow(DType dtype, const Function& function) {
  if (dtype == DType::kFloat16) return function(Half{});
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  function(float{});
}

template <class In, class Out>
void turn_row(const In* source, Out* target, int dim, const Rotary& rotary, int token,
              bool transposed) {
  if (rotary.cosines.data == nullptr) {
    for (int d = 0; d < dim; ++d) target[d] = static_cast<Out>(static_cast<float>(source[d]));
    return;
  }
  int d = 0;
  for (; d + 4 <= dim / 2; d += 4)
    Turn<float, 4>(rotary, token, dim, d, transposed).apply(source + d, target + d, dim);
  for (; d < dim / 2; ++d)
    Turn<float, 1>(rotary, token, dim, d, transposed).apply(source + d, target + d, dim);
}

void load(const HeadRows& rows, int dim, Run run, const Rotary& rotary, Floats& target) {
  with_narrow(rows.values.dtype, [&]<class T>(T /*scalar*/) {
    with_fma([&] {
      for (int i = 0; i < run.count; ++i) {
        const int token = run.first + i;
        turn_row(row_of<T>(rows, token, run.head), target[i], dim, rotary, token, false);
      }
    });
  });
}

// With angles, this also backpropagates through the rotation.
void store(const Floats& source, HeadShape shape, Run run, const Rotary& rotary, Array result) {
  with_narrow(result.dtype, [&]<class T>(T /*scalar*/) {
    with_fma([&] {
      for (int i = 0; i < run.count; ++i) {
        const int64_t row = int64_t{run.first + i} * shape.heads + run.head;
        turn_row(source[i], static_cast<T*>(result.data) + row * shape.dim, shape.dim, rotary,
                 run.first + i, true);
      }
    });
  });
}

void transpose(const Floats& source, int rows, int columns, Floats& target) {
  for (int c = 0; c < columns; ++c) {
    for (int r = 0; r < rows; ++r) target[c][r] = source[r][c];
  }
}

struct Extent {
  int rows;
  int depth;
  int columns;
};

enum class Left : uint8_t { kAsItIs, kTransposed };

// The inner dimension is not padded, so stale padding from an earlier window affects only padding.
void multiply(const Floats& left, Left form, const Floats& right, Extent extent, Floats& result,
              bool accumulate = false) {
  const bool transposed = form == Left::kTransposed;
  const MatrixProduct<float> product{left[0],
                                     transposed ? 1 : left.columns(),
                                     transposed ? left.columns() : 1,
                                     right,
                                     result,
                                     round_up(extent.rows, kRowMultiple),
                                     extent.depth,
                                     accumulate};
  with_simd([&]<int Bytes>(Constant<Bytes> /*bytes*/) {
    product.run<Bytes>(round_up(extent.columns, kTile));
  });
}

// Scores become probabilities. `log_totals` may be null.
void softmax(Floats& scores, int keys, int queries, float to_exponent, float* log_totals) {
  with_simd([&](auto /*bytes*/) {
    const int columns = round_up(queries, kTile);
    float peaks[kBlock];
    float totals[kBlock] = {};
    std::fill_n(peaks, kBlock, -INFINITY);
    for (int k = 0; k < keys; ++k) {
      float* row = scores[k];
      for (int q = 0; q < columns; ++q) peaks[q] = greater(row[q] *= to_exponent, peaks[q]);
    }
    for (int k = 0; k < keys; ++k) {
      float* row = scores[k];
      for (int q = 0; q < columns; ++q) totals[q] += row[q] = two_to_the(row[q] - peaks[q]);
    }
    for (int q = 0; log_totals != nullptr && q < queries; ++q)
      log_totals[q] = peaks[q] + std::log2(totals[q]);
    for (int q = 0; q < columns; ++q) totals[q] = 1 / totals[q];
    for (int k = 0; k < keys; ++k) {
      float* row = scores[k];
      for (int q = 0; q < columns; ++q) row[q] *= totals[q];
    }
  });
}

// The gradient of the probabilities becomes that of the unscaled scores.
void softmax_backward(const Floats& shares, int keys, int queries, float scale, Floats& slopes) {
  with_simd([&](auto /*bytes*/) {
    const int columns = round_up(queries, kTile);
    float means[kBlock] = {};
    for (int k = 0; k < keys; ++k) {
      for (int q = 0; q < columns; ++q) means[q] += shares[k][q] * slopes[k][q];
    }
    for (int k = 0; k < keys; ++k) {
      for (int q = 0; q < columns; ++q)
        slopes[k][q] = shares[k][q] * (slopes[k][q] - means[q]) * scale;
    }
  });
}

// What both passes hold.
struct Scorer {
  const WindowCall& call;
  int capacity;
  int dim = call.shape.dim;
  Floats keys{capacity, dim};
  Floats values{capacity, dim};
  Floats queries{kBlock, dim};
  Floats columns{dim, kBlock};
  Floats shares{capacity, kBlock};
  Floats result{kBlock, dim};

  template <class Take>
  void for_each_block(Run window, float* log_totals, const Take& take) {
    load(call.keys, dim, window, call.rotary, keys);
    load(call.values, dim, window, {}, values);
    for (int done = 0; done < window.count; done += kBlock) {
      const Run block{window.first + done, lesser(window.count - done, kBlock), window.head};
      load(call.queries, dim, block, call.rotary, queries);
      transpose(queries, block.count, dim, columns);
      multiply(keys, Left::kAsItIs, columns, {window.count, dim, block.count}, shares);
      softmax(shares, window.count, block.count, static_cast<float>(call.scale * kLog2OfE),
              log_totals == nullptr ? nullptr : log_totals + done);
      take(block);
    }
  }
};

struct Forward : Scorer {
  void operator()(Run window, Array output, float* log_totals) {
    float* own_totals = log_totals + window.head * call.shape.tokens + window.first;
    for_each_block(window, own_totals, [&](Run block) {
      multiply(shares, Left::kTransposed, values, {block.count, window.count, dim}, result);
      store(result, call.shape, block, {}, output);
    });
  }
};

struct Backward : Scorer {
  Floats incoming{kBlock, dim};
  Floats slopes{capacity, kBlock};
  Floats of_keys{capacity, dim};
  Floats of_values{capacity, dim};

  void operator()(Run window, const WindowGradients& gradients) {
    for_each_block(window, nullptr, [&](Run block) {
      load(gradients.of_output, dim, block, {}, incoming);
      transpose(incoming, block.count, dim, columns);
      multiply(values, Left::kAsItIs, columns, {window.count, dim, block.count}, slopes);
      softmax_backward(shares, window.count, block.count, static_cast<float>(call.scale), slopes);
      multiply(slopes, Left::kTransposed, keys, {block.count, window.count, dim}, result);
      store(result, call.shape, block, call.rotary, gradients.of_queries);
      const Extent for_keys{window.count, block.count, dim};
      const bool later = block.first > window.first;
      multiply(slopes, Left::kAsItIs, queries, for_keys, of_keys, later);
      multiply(shares, Left::kAsItIs, incoming, for_keys, of_values, later);
    });
    store(of_keys, call.shape, window, call.rotary, gradients.of_keys);
    store(of_values, call.shape, window, {}, gradients.of_values);
  }
};

// Windows differ in length, so threads take their work from a shared counter.
template <class Pass, class... Arguments>
void run(Context& context, const WindowCall& call, const Arguments&... arguments) {
  int longest = 0;
  for (int64_t i = 0; i < call.windows; ++i)
    longest = greater(longest, call.starts[i + 1] - call.starts[i]);
  const int64_t items = call.windows * call.shape.heads;
  std::atomic<int64_t> next = 0;
  const int64_t threads = lesser<int64_t>(context.threads(), items);
  parallel_ranges(context, threads, 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    Pass pass{{call, round_up(longest, kRowMultiple)}};
    for (int64_t item = next++; item < items; item = next++) {
      const int32_t* ends = call.starts + item / call.shape.heads;
      pass({ends[0], ends[1] - ends[0], static_cast<int>(item % call.shape.heads)}, arguments...);
    }
  });
}

void require_narrow(const WindowCall& call, std::initializer_list<DType> others = {}) {
  data_as<float>(call.rotary.cosines);
  data_as<float>(call.rotary.sines);
  const auto inputs = {call.queries.values.dtype, call.keys.values.dtype, call.values.values.dtype};
  for (const auto& dtypes : {inputs, others})
    require(std::ranges::count(dtypes, DType::kFloat64) == 0, "the arrays' dtypes do not match");
}

}  // namespace

void run_window_blocks(Context& context, const WindowCall& call, Array output, Array log_totals) {
  require_narrow(call);
  run<Forward>(context, call, output, data_as<float>(log_totals));
}

void run_window_blocks_backward(Context& context, const WindowCall& call,
                                const WindowGradients& gradients) {
  require_narrow(call, {gradients.of_output.values.dtype, gradients.of_queries.dtype,
                        gradients.of_keys.dtype, gradients.of_values.dtype});
  run<Backward>(context, call, gradients);
}

}  // namespace raygrid::attention
