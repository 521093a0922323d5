// BVH traversal with persistent warps, whose finished lanes fetch new rows (Aila and Laine, 2009,
// "Understanding the Efficiency of Ray Traversal on GPUs").
#include "common/cuda.cuh"
#include "mesh/queries.h"

namespace raygrid::mesh {
namespace {

constexpr int kThreads = 128;
// With fewer lanes than this still active, the others take up new rows.
constexpr int kBusyLanes = 22;

using Counter = unsigned long long;  // NOLINT(google-runtime-int): the atomics' own type

// Rows that a warp has taken and not yet begun. Every lane holds the same values.
struct RowSupply {
  int64_t next = 0;
  int left = 0;

  // A row for each lane that wants one, as far as they go; -1 for the others.
  RAYGRID_DEVICE int64_t share_out(bool wants, Counter* taken, int64_t rows, int at_once) {
    const uint32_t wanting = __ballot_sync(kAllLanes, wants);
    if (left == 0 && next < rows) {
      const Counter first = lane_index() == 0 ? atomicAdd(taken, static_cast<Counter>(at_once)) : 0;
      next = static_cast<int64_t>(__shfl_sync(kAllLanes, first, 0));
      left = static_cast<int>(clamp<int64_t>(rows - next, 0, at_once));
    }
    const int rank = __popc(wanting & lanes_before());
    const int64_t own = wants && rank < left ? next + rank : -1;
    const int given = lesser(__popc(wanting), left);
    next += given;
    left -= given;
    return own;
  }
};

// Whether the traversals that have just begun will keep to the same nodes. The warp then does best
// to finish them together, since lanes that read one node share the read.
template <class Search>
RAYGRID_DEVICE bool are_coherent(const Search& search, bool begun) {
  if constexpr (requires { search.ray; }) {
    const uint32_t lanes = __ballot_sync(kAllLanes, begun);
    if (__popc(lanes) < 8) return false;
    const int first = lowest_bit(lanes);
    const Vec3 own = search.ray.landmark();
    const Vec3 other{__shfl_sync(kAllLanes, own.x, first), __shfl_sync(kAllLanes, own.y, first),
                     __shfl_sync(kAllLanes, own.z, first)};
    return __all_sync(kAllLanes, !begun || max_norm(own - other) < 0.125F);
  } else {
    // Rows are sorted by their points, but not by their directions.
    return !std::is_same_v<decltype(search.probe), RayProbe>;
  }
}

// Warps stay resident, and a lane whose traversal has ended does not wait long for the others.
template <class AnyTask>
__global__ void __launch_bounds__(kThreads)
    search_kernel(const __grid_constant__ AnyTask task, const int32_t* order, Counter* taken) {
  const Bvh bvh(task.scene_bvh.tree);
  const int64_t rows = task.call.rows;
  StackEntry stack[kStackSize];
  typename AnyTask::Search search{};
  Traversal traversal;
  RowSupply supply;
  int64_t row = -1;
  bool coherent = true;
  while (true) {
    const bool renews = supply.left == 0;
    const int64_t place = supply.share_out(row < 0, taken, rows, (coherent ? 1 : 4) * kWarpSize);
    if (place >= 0) {
      row = order != nullptr ? order[place] : place;
      search = task.start(row);
      traversal.start();
    }
    const bool more = supply.next < rows;
    if (!more && __all_sync(kAllLanes, row < 0)) return;
    if (renews) coherent = are_coherent(search, place >= 0);
    const int busy = more && !coherent ? kBusyLanes : 1;
    for (int active = busy; active >= busy;) {
      if (traversal.at_node()) traversal.take_node(bvh, stack, search);
      const int at_leaves = __popc(__ballot_sync(kAllLanes, traversal.at_leaf()));
      active = __popc(__ballot_sync(kAllLanes, !traversal.done()));
      // A leaf's test costs the warp as much for one lane as for all.
      if ((coherent ? 4 : 2) * at_leaves >= active && traversal.at_leaf())
        traversal.take_leaf(bvh, stack, search);
    }
    if (row >= 0 && traversal.done()) {
      if (task.finish(row, search)) {
        traversal.start();
      } else {
        row = -1;
      }
    }
  }
}

template <class AnyTask>
__global__ void __launch_bounds__(kThreads)
    instanced_search_kernel(const __grid_constant__ AnyTask task, const int32_t* order) {
  const int64_t place = thread_index();
  if (place < task.call.rows) run_row<true>(task, order != nullptr ? order[place] : place);
}

}  // namespace

void search_cuda(Context& context, const Task& base, const int32_t* order) {
  const int64_t blocks = divide_up(base.call.rows, kThreads);
  with_task(base, [&]<class AnyTask>(const AnyTask& task) {
    if (base.scene_bvh.blases != nullptr) {
      return launch(context, instanced_search_kernel<AnyTask>, {blocks, kThreads}, task, order);
    }
    auto* taken = context.scratch<Counter>(1);
    fill_zero(context, taken, 1);
    const auto kernel = search_kernel<AnyTask>;
    launch(context, kernel, resident_blocks(kernel, blocks, kThreads), task, order, taken);
  });
}

}  // namespace raygrid::mesh
