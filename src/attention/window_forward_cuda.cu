// Window attention's forward pass on tensor cores, tiled as in Dao, "FlashAttention-2: Faster
// Attention with Better Parallelism and Work Partitioning" (2023), with RoPE fused in.
#include "attention/window_tiles.cuh"

namespace raygrid::attention {
namespace {

// Four sheets double-buffer the keys and values, and the fifth holds the queries. A block that
// takes several heads needs a sixth, into which the next head's queries load.
constexpr int kMostHeads = 16;

// A piece's rotary angles, spread over the block's registers. They cost as much to load as one
// head's rows, so a block reuses them for several heads.
template <class T, int Tiles>
class HeldAngles {
 public:
  RAYGRID_DEVICE HeldAngles(const WindowCall& call, Window tokens) : dim_(call.shape.dim) {
    if (call.rotary.cosines.data == nullptr) return;
    RAYGRID_UNROLL
    for (int i = 0; i < Tiles; ++i) {
      const int token = lesser(tokens.first + row(i), tokens.end - 1);
      turns_[i] = {call.rotary, token, dim_, channel(i) < dim_ / 2 ? channel(i) : 0, false};
    }
  }

  RAYGRID_DEVICE void apply(const Sheet<T, Tiles>& sheet, Window tokens) const {
    RAYGRID_UNROLL
    for (int i = 0; i < Tiles; ++i) {
      T* values = reinterpret_cast<T*>(sheet.from_row(row(i)).data) + channel(i);
      if (channel(i) < dim_ / 2 && tokens.first + row(i) < tokens.end)
        turns_[i].apply(values, values, dim_);
    }
  }

 private:
  RAYGRID_DEVICE static int row(int i) {
    return (i * kHeadThreads + static_cast<int>(threadIdx.x)) / (2 * Tiles);
  }
  RAYGRID_DEVICE static int channel(int i) {
    return (i * kHeadThreads + static_cast<int>(threadIdx.x)) % (2 * Tiles) * 4;
  }

  int dim_;
  Turn<float, 4> turns_[Tiles];
};

// An online softmax over pieces, for the two rows that a lane has a part of. Four lanes share a
// row.
struct RunningSoftmax {
  Packet<float, 2> peak{{-INFINITY, -INFINITY}};
  Packet<float, 2> total{};

  // Exponentiates the scores, and returns the factor that rescales the sums so far.
  RAYGRID_DEVICE Packet<float, 2> take(Sums (&scores)[4], int keys, float to_exponent) {
    Packet<float, 2> higher = peak;
    RAYGRID_UNROLL
    for (int i = 0; i < 32; ++i) {
      float& score = scores[i / 8].values[i % 8];
      score =
          i / 8 * kTile + tile_column(i % 8 / 2) + i % 2 < keys ? score * to_exponent : -INFINITY;
      higher[i / 2 % 2] = fmaxf(higher[i / 2 % 2], score);
    }
    Packet<float, 2> kept;
    RAYGRID_UNROLL
    for (int row = 0; row < 2; ++row) {
      higher[row] = fmaxf(higher[row], __shfl_xor_sync(kAllLanes, higher[row], 1));
      higher[row] = fmaxf(higher[row], __shfl_xor_sync(kAllLanes, higher[row], 2));
      kept[row] = exp2f(peak[row] - higher[row]);
      total[row] *= kept[row];
    }
    peak = higher;
    RAYGRID_UNROLL
    for (int i = 0; i < 32; ++i) {
      float& score = scores[i / 8].values[i % 8];
      score = exp2f(score - peak[i / 2 % 2]);
      total[i / 2 % 2] += score;
    }
    return kept;
  }

  RAYGRID_DEVICE void finish() {
    RAYGRID_UNROLL
    for (int row = 0; row < 2; ++row) {
      total[row] += __shfl_xor_sync(kAllLanes, total[row], 1);
      total[row] += __shfl_xor_sync(kAllLanes, total[row], 2);
    }
  }
};

template <class T, int Tiles>
__global__ void __launch_bounds__(kHeadThreads, 2)
    forward_kernel(const __grid_constant__ WindowCall call, Schedule schedule, Array output,
                   float* log_totals) {
  extern __shared__ uint4 shared[];
  const Sheet<T, Tiles> sheets{reinterpret_cast<uint16_t*>(shared)};
  const int end_head = lesser(schedule.first_head() + schedule.heads_a_block, call.shape.heads);

  schedule.for_each_piece(call, [&](const Piece& piece) {
    const Window own = piece.later(0);
    const bool working = own.first + warp_row() < own.end;
    const auto queries_of = [&](int head) {
      return sheets.next(4 + (head - schedule.first_head()) % 2);
    };
    const auto start_loading = [&](int head, int step, Sheet<T, Tiles> keys) {
      if (step == 0) queries_of(head).start_loading(call.queries, own, head, call.shape.dim);
      keys.start_loading(call.keys, piece.later(step), head, call.shape.dim);
      keys.next().start_loading(call.values, piece.later(step), head, call.shape.dim);
    };
    int side = 0;  // Of the keys that arrive next: 0 or 2.
    start_loading(schedule.first_head(), 0, sheets.next(side));
    const HeldAngles<T, Tiles> angles(call, own);

    for (int head = schedule.first_head(); head < end_head; ++head) {
      const auto queries = queries_of(head);
      RunningSoftmax softmax;
      Sums sums[Tiles] = {};
      for (int step = 0; step < piece.count(); ++step) {
        const Window other = piece.later(step);
        const auto keys = sheets.next(side);
        finish_copies();
        __syncthreads();
        side = 2 - side;
        const bool last = step + 1 == piece.count();
        if (!last || head + 1 < end_head)
          start_loading(last ? head + 1 : head, last ? 0 : step + 1, sheets.next(side));
        if (call.rotary.cosines.data != nullptr) {
          if (step == 0) {
            angles.apply(queries, own);
            angles.apply(keys, own);
          } else {
            keys.template turn<1>(call, other, 0, false, static_cast<int>(threadIdx.x),
                                  kHeadThreads);
          }
          __syncthreads();
        }
        if (!working) continue;
        Sums scores[4] = {};
        queries.multiply(keys, 0, scores);
        const Packet<float, 2> kept =
            softmax.take(scores, other.end - other.first, piece.to_exponent);
        RAYGRID_UNROLL
        for (int i = 0; i < 8 * Tiles; ++i) sums[i / 8].values[i % 8] *= kept[i / 2 % 2];
        RAYGRID_UNROLL
        for (int i = 0; i < 4; ++i) keys.next().add_weighted(scores[i], i * kTile, sums);
      }
      if (!working) continue;
      softmax.finish();
      queries.write(call, sums, {{1 / softmax.total[0], 1 / softmax.total[1]}}, own, head, false,
                    output);
      RAYGRID_UNROLL
      for (int row = 0; row < 2; ++row) {
        const int token = own.first + warp_row() + tile_row(row);
        if (lane_index() % 4 != 0 || token >= own.end) continue;
        log_totals[head * call.shape.tokens + token] =
            softmax.peak[row] + log2f(softmax.total[row]);
      }
    }
  });
}

}  // namespace

bool try_tiled_windows(Context& context, const WindowCall& call, Array output, Array log_totals) {
  const auto choose = []<class T, int Tiles>(T /*scalar*/, Constant<Tiles> /*tiles*/) {
    return forward_kernel<T, Tiles>;
  };
  auto* totals = static_cast<float*>(log_totals.data);
  return try_launch(context, call, kMostHeads, kSheets + 1, choose, output, totals) ||
         try_launch(context, call, 1, kSheets, choose, output, totals);
}

}  // namespace raygrid::attention
