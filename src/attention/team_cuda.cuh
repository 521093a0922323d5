#pragma once

#include "attention/team.h"
#include "common/summation.cuh"

namespace raygrid::attention {

constexpr int kTeamsABlock = 4;

// Four groups of eight lanes. A group reads a row, V channels a lane, so each read is coalesced.
template <class Real, int V>
class WarpTeam : public WarpLanes<kWarpSize> {
 public:
  static constexpr int kAbreast = kTeamsABlock;

  RAYGRID_DEVICE void sync_abreast() const { __syncthreads(); }

  template <class Bits>
  [[nodiscard]] RAYGRID_DEVICE Bits most(Bits bits) const {
#if __CUDA_ARCH__ >= 800
    if constexpr (sizeof(Bits) == 4) return __reduce_max_sync(kAllLanes, bits);
#endif
    return group_max(*this, bits);
  }

  template <class T>
  RAYGRID_DEVICE void dots(const Siblings<T>& siblings, const RowList<T>& list,
                           Four<Real>* out) const {
    sync();
    for (int first = 0; first < list.dim; first += 8 * V) {
      const int channel = first + V * member();
      Values held[4];
      // Each lane permutes the siblings, so that the sums it keeps are always its first ones.
      hold(siblings, channel, list.dim, member() % 4, held);
      for (int start = 0; start < list.count; start += 4 * kInFlight) {
        // Neighbouring reads are of neighbouring rows, so that the warp writes 32 results in a row.
        const auto row_for = [&](int i) { return start + 8 * (i / 2) + 2 * group() + i % 2; };
        Values rows[kInFlight];
        RAYGRID_UNROLL
        for (int i = 0; i < kInFlight; ++i) rows[i] = read(list, row_for(i), channel);
        RAYGRID_UNROLL
        for (int i = 0; i < kInFlight; i += 2) {
          Real parts[8] = {};
          RAYGRID_UNROLL
          for (int j = 0; j < 8; ++j) {
            RAYGRID_UNROLL
            for (int v = 0; v < V; ++v) parts[j] += held[j / 2][v] * rows[i + j % 2][v];
          }
          RAYGRID_UNROLL
          for (int j = 0; j < 4; ++j) parts[j] += __shfl_xor_sync(kAllLanes, parts[4 + j], 2);
          RAYGRID_UNROLL
          for (int j = 0; j < 2; ++j) parts[j] += __shfl_xor_sync(kAllLanes, parts[2 + j], 1);
          halve<1>(parts, 4);
          const int c = row_for(i) + member() / 4;
          if (c >= list.count) continue;
          Real& total = out[c][member() % 4];
          total = list.rows[c] < 0 ? 0 : (first == 0 ? parts[0] : total + parts[0]);
        }
      }
    }
    sync();
  }

  template <class T, class Put>
  RAYGRID_DEVICE void sums(const Four<Real>* weights, const RowList<T>& list,
                           const Put& put) const {
    sync();
    for (int first = 0; first < list.dim; first += 8 * V) {
      const int channel = first + V * member();
      Real parts[4 * V] = {};
      for (int start = group(); start < list.count; start += 4 * kInFlight) {
        Values rows[kInFlight];
        RAYGRID_UNROLL
        for (int i = 0; i < kInFlight; ++i) rows[i] = read(list, start + 4 * i, channel);
        RAYGRID_UNROLL
        for (int i = 0; i < kInFlight; ++i) {
          const int c = start + 4 * i;
          const Four<Real> weight = c < list.count && list.rows[c] >= 0 ? weights[c] : Four<Real>{};
          RAYGRID_UNROLL
          for (int j = 0; j < 4 * V; ++j) parts[j] += weight[j / V] * rows[i][j % V];
        }
      }
      halve<2 * V>(parts, 16);
      halve<V>(parts, 8);
      RAYGRID_UNROLL
      for (int v = 0; v < V; ++v) {
        if (channel < list.dim) put(group(), channel + v, parts[v]);
      }
    }
    sync();
  }

  template <class T, class Sink>
  RAYGRID_DEVICE void scatter(const Four<Real>* weights, const Siblings<T>& siblings,
                              const RowList<T>& list, int64_t first, const Sink& sink) const {
    sync();
    for (int channel = V * member(); channel < list.dim; channel += 8 * V) {
      Values held[4];
      hold(siblings, channel, list.dim, 0, held);
      for (int c = group(); c < list.count; c += 4) {
        if (list.rows[c] < 0) continue;
        const Four<Real> weight = weights[c];
        Values share{};
        RAYGRID_UNROLL
        for (int j = 0; j < 4 * V; ++j) share[j % V] += weight[j / V] * held[j / V][j % V];
        sink(first + list.rows[c] * list.stride + channel, share);
      }
    }
    sync();
  }

 private:
  using Values = Packet<Real, V>;
  static constexpr int kInFlight = 8;

  RAYGRID_DEVICE static int group() { return lane_index() / 8; }
  RAYGRID_DEVICE static int member() { return lane_index() % 8; }

  template <class T>
  RAYGRID_DEVICE static Values read_if(bool present, const T* source) {
    Packet<T, V> stored{};
    if (present) stored = load_packet<V>(source);
    Values values;
    RAYGRID_UNROLL
    for (int v = 0; v < V; ++v) values[v] = static_cast<Real>(stored[v]);
    return values;
  }

  template <class T>
  RAYGRID_DEVICE static Values read(const RowList<T>& list, int c, int channel) {
    const int row = c < list.count ? list.rows[c] : -1;
    return read_if(row >= 0 && channel < list.dim,
                   list.table + channel + static_cast<uint32_t>(row) * list.stride);
  }

  template <class T>
  RAYGRID_DEVICE static void hold(const Siblings<T>& siblings, int channel, int dim, int first,
                                  Values* held) {
    RAYGRID_UNROLL
    for (int s = 0; s < 4; ++s) {
      held[s] = read_if(siblings.places.has(s ^ first) && channel < dim,
                        siblings.array + siblings.places[s ^ first] + channel);
    }
  }

  // Two lanes that differ in `bit` sum their 2 N parts: one keeps the first half, one the second.
  template <int N>
  RAYGRID_DEVICE static void halve(Real* parts, int bit) {
    const bool second = (lane_index() & bit) != 0;
    RAYGRID_UNROLL
    for (int i = 0; i < N; ++i) {
      const Real kept = second ? parts[N + i] : parts[i];
      parts[i] = kept + __shfl_xor_sync(kAllLanes, second ? parts[i] : parts[N + i], bit);
    }
  }
};

// A team takes one item. Its workspace is in shared memory, or in `spilled` if it is too large.
// Only the V = 1 kernel can spill: the others are faster for knowing the address space.
template <int V, class Body>
__global__ void __launch_bounds__(kTeamsABlock* kWarpSize, sizeof(typename Body::Real) == 4 ? 6 : 4)
    teams_kernel(const __grid_constant__ Body body, const Work work, int64_t first, char* spilled) {
  extern __shared__ uint4 shared[];
  // The shuffle tells the compiler that the value is uniform across the warp.
  const int warp = __shfl_sync(kAllLanes, warp_index(), 0);
  const int64_t team = int64_t{blockIdx.x} * kTeamsABlock + warp;
  char* workspace =
      V == 1 && spilled != nullptr
          ? spilled + team * work.workspace_bytes
          : reinterpret_cast<char*>(shared) + warp * static_cast<int>(work.workspace_bytes);
  const uint64_t a_batch = work.heads * work.positions;
  const uint64_t batch = (first + team) / a_batch;
  if (batch >= static_cast<uint64_t>(work.batches)) return;
  const uint64_t own = first + team - batch * a_batch;
  const uint64_t inner = work.heads_together ? work.heads : work.positions;
  const auto slow = static_cast<int64_t>(own / inner);
  const auto fast = static_cast<int64_t>(own - slow * inner);
  body(WarpTeam<typename Body::Real, V>{},
       Item{static_cast<int64_t>(batch), static_cast<int>(work.heads_together ? fast : slow),
            work.heads_together ? slow : fast},
       workspace);
}

// Gives an ExactSink, which takes one value at a time, a whole packet.
template <class Real>
struct OneByOne {
  ExactSink<Real> sink;

  template <int N>
  RAYGRID_DEVICE void operator()(int64_t index, const Packet<Real, N>& values) const {
    for (int i = 0; i < N; ++i) sink(index + i, {{values[i]}});
  }
};

struct WarpTeams {
  template <class Body>
  static void run(Context& context, const Work& work, const Body& body) {
    auto kernel = teams_kernel<1, Body>;
    if constexpr (std::is_same_v<typename Body::Real, float>) {
      if (work.dim % 4 == 0) kernel = teams_kernel<4, Body>;
    }
    const int64_t blocks = divide_up(work.batches * work.heads * work.positions, kTeamsABlock);
    const size_t bytes = kTeamsABlock * work.workspace_bytes;
    const bool fits = bytes <= static_cast<size_t>(shared_memory_limit());
    constexpr size_t kMostScratch = size_t{1} << 29;
    const size_t most_blocks = fits ? INT32_MAX : kMostScratch / bytes + 1;
    const int64_t at_once = lesser(blocks, static_cast<int64_t>(most_blocks));
    auto* spilled = static_cast<char*>(fits ? nullptr : context.scratch_bytes(at_once * bytes));
    if (!fits) kernel = teams_kernel<1, Body>;
    if (fits) allow_shared_memory(kernel, bytes);
    for (int64_t first = 0; first < blocks; first += at_once) {
      launch(context, kernel,
             {lesser(at_once, blocks - first), kTeamsABlock * kWarpSize, fits ? bytes : 0}, body,
             work, first * kTeamsABlock, spilled);
    }
  }

  template <class Real, class Produce>
  static void summing(Context& context, Real* sums, int64_t size, int64_t terms, bool deterministic,
                      const Produce& produce) {
    fill_zero(context, sums, size);
    if (!deterministic) return produce(AtomicSink<Real>{sums});
    sum_exactly(context, sums, size, terms,
                [&](const ExactSink<Real>& sink) { produce(OneByOne<Real>{sink}); });
  }
};

}  // namespace raygrid::attention
