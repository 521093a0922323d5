// Each CPU thread traverses the BVH. It interleaves eight incoherent rays to hide memory latency.
#include <atomic>

#include "common/cpu.h"
#include "common/scalar.h"
#include "mesh/queries.h"

namespace raygrid {
namespace mesh {
namespace {

// Rows differ widely in cost, so threads take short runs of them as they go.
constexpr int64_t kRun = 256;

// Several traversals take a step in turn, so that each one's next node arrives while the others
// work.
template <class AnyTask>
void interleave_rays(const AnyTask& task, int64_t next, int64_t end) {
  struct Lane {
    typename AnyTask::Search search;
    Traversal traversal;
    int64_t row = -1;
    StackEntry stack[kStackSize];
  } lanes[8];
  const Bvh bvh(task.scene_bvh.tree);
  for (bool busy = true; busy;) {
    busy = false;
    for (auto& [search, traversal, row, stack] : lanes) {
      if (traversal.done()) {
        if (row < 0 || !task.finish(row, search)) {
          row = next < end ? next++ : -1;
          if (row < 0) continue;
          search = task.start(row);
        }
        traversal.start();
      }
      busy = true;
      if (traversal.at_node()) {
        traversal.take_node(bvh, stack, search);
      } else {
        traversal.take_leaf(bvh, stack, search);
      }
      if (traversal.done()) continue;
      const auto* ahead = static_cast<const char*>(traversal.template ahead<TriangleLeaf>(bvh));
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + 64);
    }
  }
}

// Coherent rays are faster one by one: their nodes are cached, and their branches are predicted.
bool are_incoherent(const Task& task, int64_t first, int64_t end) {
  if (end - first < 2 || task.call.query == Query::kReflections) return true;
  const auto heading = [&](int64_t row) {
    const Vector3<double> second = vector_at(task.call.second, row);
    return task.call.query <= Query::kAnyOnRay ? unit(second) : task.frame().of_point(second);
  };
  const double apart = max_norm(task.first_point(first) - task.first_point(first + 1)) +
                       max_norm(heading(first) - heading(first + 1));
  return apart > 1.0 / 64;
}

template <bool Instanced, class AnyTask>
void run_rows(Context& context, const AnyTask& task, const int32_t* order) {
  constexpr bool kOfRays =
      std::is_base_of_v<HitTask<false>, AnyTask> || std::is_same_v<HitTask<true>, AnyTask>;
  const int64_t rows = task.call.rows;
  std::atomic<int64_t> next = 0;
  parallel_ranges(context, divide_up(rows, kRun), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    for (int64_t first = next.fetch_add(kRun); first < rows; first = next.fetch_add(kRun)) {
      const int64_t end = lesser(first + kRun, rows);
      if constexpr (kOfRays && !Instanced) {
        if (are_incoherent(task, first, end)) {
          with_fma([&] { interleave_rays(task, first, end); });
          continue;
        }
      }
      with_fma([&] {
        for (int64_t i = first; i < end; ++i)
          run_row<Instanced>(task, order != nullptr ? order[i] : i);
      });
    }
  });
}

void run_task(Context& context, const Task& base) {
  const int32_t* order = query_order(context, base);
  RAYGRID_RETURN_ON_CUDA(context, search_cuda(context, base, order));
  with_task(base, [&](const auto& task) {
    if (base.scene_bvh.blases != nullptr) return run_rows<true>(context, task, order);
    run_rows<false>(context, task, order);
  });
}

}  // namespace

void validate(const SearchCall& call) {
  const Query query = call.query;
  const bool many = query == Query::kReflections || query == Query::kNearestEdges;
  require(many ? call.width >= 1 : call.width == 1, "this query cannot have a width of ",
          call.width);
  require(query != Query::kNearestEdges || call.width <= kMaxNearestEdges, "k is at most ",
          kMaxNearestEdges);
  const bool of_points =
      query == Query::kInside || query == Query::kNearestFace || query == Query::kNearestEdges;
  require(of_points || call.second.data != nullptr, "this query needs directions or ends");
  with_real(call.first.dtype, [](auto /*is_real*/) {});
}

}  // namespace mesh

void search(Context& context, const SceneBvh& scene_bvh, const SearchCall& call) {
  mesh::validate(call);
  if (call.rows == 0) return;
  const mesh::Task base{scene_bvh, call};
  mesh::run_task(context, base);
  if (call.query == Query::kInside) mesh::settle_inside(context, base);
}

}  // namespace raygrid
