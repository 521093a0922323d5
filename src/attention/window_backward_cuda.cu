// Window attention's backward pass, which recomputes the probabilities as in Dao,
// "FlashAttention-2: Faster Attention with Better Parallelism and Work Partitioning" (2023). A
// block takes its piece once as queries and once as keys, so no sum needs an atomic. The first
// round ends and the second starts on the block's own piece, so a short window is read only once.
#include "attention/window_tiles.cuh"

namespace raygrid::attention {
namespace {

// The sheets hold queries, keys, values, the output's gradient, and results on their way out.
template <class T, int Tiles>
class Backward {
 public:
  RAYGRID_DEVICE Backward(const WindowCall& call, const WindowGradients& gradients,
                          const float* means, uint16_t* memory, int head)
      : call_(call),
        gradients_(gradients),
        head_(head),
        queries_{memory},
        log_totals_(static_cast<const float*>(gradients.log_totals.data) +
                    head * call.shape.tokens),
        means_(means + head * call.shape.tokens) {}

  RAYGRID_DEVICE void as_queries(const Piece& piece) const {
    const Window own = piece.later(0);
    Sums sums[Tiles] = {};
    load_queries(own);
    for (int step = 1; step <= piece.count(); ++step) {
      const Window other = piece.later(step);
      if (step > 1) __syncthreads();
      keys().start_loading(call_.keys, other, head_, call_.shape.dim);
      values().start_loading(call_.values, other, head_, call_.shape.dim);
      if (piece.count() == 1) {
        queries_.template arrive<2>(call_, own);
      } else {
        if (step == 1) queries_.template arrive<1>(call_, own);
        keys().template arrive<1>(call_, other);
      }
      for (int row = 0; is_working(own) && other.first + row < other.end; row += kTile) {
        keys().add_weighted(tile_of<false>(piece, other, row).slopes[0], row, sums);
      }
    }
    if (is_working(own))
      staging().write(call_, sums, scale(), own, head_, true, gradients_.of_queries);
  }

  RAYGRID_DEVICE void as_keys(const Piece& piece) const {
    const Window own = piece.later(0);
    Sums of_keys[Tiles] = {};
    Sums of_values[Tiles] = {};
    for (int step = 0; step < piece.count(); ++step) {
      const Window other = piece.later(step);
      if (step > 0) {
        __syncthreads();
        load_queries(other);
        queries_.template arrive<1>(call_, other);
      }
      for (int row = 0; is_working(own) && other.first + row < other.end; row += kTile) {
        const Pairs pairs = tile_of<true>(piece, other, row);
        incoming().add_weighted(pairs.shares[0], row, of_values);
        queries_.add_weighted(pairs.slopes[0], row, of_keys);
      }
    }
    if (!is_working(own)) return;
    staging().write(call_, of_keys, scale(), own, head_, true, gradients_.of_keys);
    staging().write(call_, of_values, {{1, 1}}, own, head_, false, gradients_.of_values);
  }

 private:
  using Rows = Sheet<T, Tiles>;

  // Computes the probabilities and the scores' gradients for a warp's 16 tokens against 16 others.
  struct Pairs {
    Sums shares[1];
    Sums slopes[1];
  };

  [[nodiscard]] RAYGRID_DEVICE Rows keys() const { return queries_.next(1); }
  [[nodiscard]] RAYGRID_DEVICE Rows values() const { return queries_.next(2); }
  [[nodiscard]] RAYGRID_DEVICE Rows incoming() const { return queries_.next(3); }
  [[nodiscard]] RAYGRID_DEVICE Rows staging() const { return queries_.next(4); }
  [[nodiscard]] RAYGRID_DEVICE Packet<float, 2> scale() const {
    return {{static_cast<float>(call_.scale), static_cast<float>(call_.scale)}};
  }
  RAYGRID_DEVICE static bool is_working(Window own) { return own.first + warp_row() < own.end; }

  RAYGRID_DEVICE void load_queries(Window tokens) const {
    queries_.start_loading(call_.queries, tokens, head_, call_.shape.dim);
    incoming().start_loading(gradients_.of_output, tokens, head_, call_.shape.dim);
  }

  template <bool AsKeys>
  [[nodiscard]] RAYGRID_DEVICE Pairs tile_of(const Piece& piece, Window other, int row) const {
    Pairs pairs{};
    (AsKeys ? keys() : queries_).multiply(AsKeys ? queries_ : keys(), row, pairs.shares);
    (AsKeys ? values() : incoming()).multiply(AsKeys ? incoming() : values(), row, pairs.slopes);
    const Window own = piece.later(0);
    RAYGRID_UNROLL
    for (int i = 0; i < 8; ++i) {
      const int own_token = lesser(own.first + warp_row() + tile_row(i / 2), own.end - 1);
      const int other_token = other.first + row + tile_column(i / 2) + i % 2;
      const int query = AsKeys ? lesser(other_token, other.end - 1) : own_token;
      const float share =
          exp2f(pairs.shares[0].values[i] * piece.to_exponent - __ldg(log_totals_ + query));
      const float slope = share * (pairs.slopes[0].values[i] - __ldg(means_ + query));
      pairs.shares[0].values[i] = other_token < other.end ? share : 0;
      pairs.slopes[0].values[i] = other_token < other.end ? slope : 0;
    }
    return pairs;
  }

  const WindowCall& call_;
  const WindowGradients& gradients_;
  int head_;
  Rows queries_;
  const float* log_totals_;
  const float* means_;
};

template <class T, int Tiles>
__global__ void __launch_bounds__(kHeadThreads, Tiles <= 5 ? 3 : 2)
    backward_kernel(const __grid_constant__ WindowCall call, Schedule schedule,
                    const __grid_constant__ WindowGradients gradients, const float* means) {
  extern __shared__ uint4 shared[];
  const Backward<T, Tiles> pass(call, gradients, means, reinterpret_cast<uint16_t*>(shared),
                                schedule.first_head());
  schedule.for_each_piece(call, [&](const Piece& piece) {
    pass.as_queries(piece);
    pass.as_keys(piece);
  });
}

}  // namespace

bool try_tiled_windows_backward(Context& context, const WindowCall& call,
                                const WindowGradients& gradients, const void* means) {
  const auto choose = []<class T, int Tiles>(T /*scalar*/, Constant<Tiles> /*tiles*/) {
    return backward_kernel<T, Tiles>;
  };
  return try_launch(context, call, 1, kSheets, choose, gradients, static_cast<const float*>(means));
}

}  // namespace raygrid::attention
