// OptiX proposes each hit; the tasks read the rows, judge the hits and write the results.
#include <optix.h>

#include "mesh/optix/parameters.h"

extern "C" {
__constant__ raygrid::mesh::OptixParameters parameters;
}

namespace raygrid::mesh {
namespace {

template <class AnyTask>
RAYGRID_DEVICE const AnyTask& current_task() {
  static_assert(sizeof(AnyTask) == sizeof(Task));
  return *reinterpret_cast<const AnyTask*>(parameters.task);
}

RAYGRID_DEVICE int64_t current_row() { return parameters.first_row + optixGetLaunchIndex().x; }

struct Found {
  const TriangleLeaf* leaf;
  int64_t face;
};

RAYGRID_DEVICE Found look_up(const SceneBvh& scene_bvh, int instance, int index) {
  const Bvh top(scene_bvh.tree);
  if (scene_bvh.blases == nullptr) {
    const auto* leaf = &top.leaf<TriangleLeaf>(index);
    return {leaf, leaf->id()};
  }
  const Placement& placement = top.placement(instance);
  const auto* leaf = &blas_at(scene_bvh.blases, placement.blas).leaf<TriangleLeaf>(index);
  return {leaf, placement.first_id + leaf->id()};
}

// Returns false, and leaves the search as it was, where our own traversal must decide. A miss is
// trusted.
template <bool IsSegment>
RAYGRID_DEVICE bool trace(const SceneBvh& scene_bvh, RowSearch<IsSegment>& search) {
  if (Bvh(scene_bvh.tree).header().newer_than_optix) return false;
  const Vec3 origin = search.ray.origin();
  const Vec3 direction = search.ray.direction();
  // Such rays run exactly through edges, which OptiX gives to one side only.
  if (direction.x == 0 || direction.y == 0 || direction.z == 0) return false;
  const unsigned flags = (search.any ? OPTIX_RAY_FLAG_TERMINATE_ON_FIRST_HIT : 0U) |
                         (IsSegment || search.skip_count > 0 ? 0U : OPTIX_RAY_FLAG_DISABLE_ANYHIT);
  auto t = static_cast<unsigned>(search.leg);
  unsigned leaf = ~0U;
  unsigned instance = 0;
  // The bounds are excluded. Below the least normal number, a bound might count as zero.
  const float low = greater(nextafterf(search.low, INFINITY), FLT_MIN);
  const float high = nextafterf(search.high, 0.0F);
  if (!(low <= high)) return true;
  optixTrace(parameters.scene, make_float3(origin.x, origin.y, origin.z),
             make_float3(direction.x, direction.y, direction.z), low, high, 0.0F,
             OptixVisibilityMask{1}, flags, 0, 1, 0, t, leaf, instance);
  if (leaf == ~0U) return true;
  // It cannot tell apart faces that are this near.
  if (__uint_as_float(t) < kRounding) return false;
  const Bvh top(scene_bvh.tree);
  if (scene_bvh.blases == nullptr) {
    search.visit(top, static_cast<int>(leaf));
  } else {
    const Placement& placement = top.placement(static_cast<int>(instance));
    HitSearch<IsSegment> inner = search.inside(placement);
    inner.visit(blas_at(scene_bvh.blases, placement.blas), static_cast<int>(leaf));
    search.adopt(inner, static_cast<int>(instance));
  }
  return search.face >= 0;
}

template <class AnyTask>
RAYGRID_DEVICE void generate() {
  const AnyTask& task = current_task<AnyTask>();
  auto search = task.start(current_row());
  do {
    if (search.limit() < 0 || trace(task.scene_bvh, search)) continue;
    traverse_any_scene(task.scene_bvh, search);
  } while (task.finish(current_row(), search));
}

// Reads the row again, which costs less than carrying its search in the payload.
template <bool IsSegment>
RAYGRID_DEVICE void judge() {
  const auto& task = current_task<RayTask<IsSegment>>();
  HitSearch<IsSegment> search = task.start(current_row());
  if (const unsigned leg = optixGetPayload_0(); leg > 0 && task.call.query == Query::kReflections) {
    search.skip = task.call.ids + current_row() * task.call.width + leg - 1;
    search.skip_count = 1;
  }
  const auto instance = static_cast<int>(optixGetInstanceIndex());
  if (IsSegment && task.scene_bvh.blases != nullptr) {
    search = search.inside(Bvh(task.scene_bvh.tree).placement(instance));
  }
  const Found found = look_up(task.scene_bvh, instance, static_cast<int>(optixGetPrimitiveIndex()));
  if (search.passes(found.face, search.ray.known_crossing(*found.leaf, optixGetRayTmax()))) {
    optixIgnoreIntersection();
  }
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): OptiX sets the prefixes.
extern "C" __global__ void __raygen__ray() { generate<HitTask<false>>(); }
extern "C" __global__ void __raygen__segment() { generate<HitTask<true>>(); }
extern "C" __global__ void __raygen__reflections() { generate<ReflectionTask>(); }
extern "C" __global__ void __anyhit__ray() { judge<false>(); }
extern "C" __global__ void __anyhit__segment() { judge<true>(); }
extern "C" __global__ void __miss__nothing() {}

extern "C" __global__ void __closesthit__record() {
  optixSetPayload_0(__float_as_uint(optixGetRayTmax()));
  optixSetPayload_1(optixGetPrimitiveIndex());
  optixSetPayload_2(optixGetInstanceIndex());
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace raygrid::mesh
