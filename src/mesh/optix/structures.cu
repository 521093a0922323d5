// OptiX's acceleration structures, over the leaves and placements of raygrid's own BVHs.
#include "common/for_each.h"
#include "mesh/bvh.h"
#include "mesh/optix/runtime.cuh"
#include "raygrid/optix.h"

namespace raygrid {
namespace mesh {
namespace {

constexpr unsigned kGeometryFlags = OPTIX_GEOMETRY_FLAG_NONE;

struct WriteCorners {
  const void* bvh;
  Triangle<float>* triangles;

  RAYGRID_HD void operator()(int64_t leaf) const {
    const Triangle<float> triangle = Bvh(bvh).leaf<TriangleLeaf>(static_cast<int>(leaf)).shape();
    // A triangle without area is never hit and, unlike one with NaN, may come back in an update.
    triangles[leaf] = all_finite(triangle.a) ? triangle : Triangle<float>{};
    if (leaf == 0) Bvh(bvh).header().newer_than_optix = false;
  }
};

struct MarkTlasCurrent {
  const void* tlas;

  RAYGRID_HD void operator()(int64_t /*only*/) const {
    Bvh(tlas).header().newer_than_optix = false;
  }
};

struct WriteInstances {
  SceneBvh scene_bvh;
  const uint64_t* meshes;
  OptixInstance* instances;

  RAYGRID_HD void operator()(int64_t i) const {
    Affine<float> map = transform_at<float>({}, -1);
    bool present = meshes[i] != 0;
    if (scene_bvh.blases != nullptr) {
      const Placement& placement = Bvh(scene_bvh.tree).placement(static_cast<int>(i));
      present = present && all_finite(placement.to_blas.of_point({1, 1, 1}));
      if (present) map = placement.to_scene;
      if (meshes[i] != 0 && blas_at(scene_bvh.blases, placement.blas).header().newer_than_optix) {
        Bvh(scene_bvh.tree).header().newer_than_optix = true;
      }
    }
    OptixInstance instance{};
    for (int j = 0; j < 12; ++j) instance.transform[j] = map.rows[j / 4][j % 4];
    instance.visibilityMask = present ? 1 : 0;
    instance.traversableHandle = meshes[i];
    instances[i] = instance;
  }
};

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

// NOLINTBEGIN(bugprone-invalid-enum-default-initialization): OptiX wants the rest zeroed.
// Building and updating must be given the same flags, so one set serves both kinds of build.
OptixAccelBuildOptions build_options(OptixBuildOperation operation) {
  OptixAccelBuildOptions options{};
  options.buildFlags = OPTIX_BUILD_FLAG_ALLOW_UPDATE | OPTIX_BUILD_FLAG_PREFER_FAST_TRACE;
  options.operation = operation;
  return options;
}

OptixBuildInput triangle_input(const CUdeviceptr* corners, int64_t triangles) {
  OptixBuildInput input{};
  input.type = OPTIX_BUILD_INPUT_TYPE_TRIANGLES;
  input.triangleArray.vertexBuffers = corners;
  input.triangleArray.numVertices = static_cast<unsigned>(3 * triangles);
  input.triangleArray.vertexFormat = OPTIX_VERTEX_FORMAT_FLOAT3;
  input.triangleArray.vertexStrideInBytes = sizeof(Vec3);
  input.triangleArray.flags = &kGeometryFlags;
  input.triangleArray.numSbtRecords = 1;
  return input;
}

OptixBuildInput instance_input(const OptixInstance* instances, int64_t count) {
  OptixBuildInput input{};
  input.type = OPTIX_BUILD_INPUT_TYPE_INSTANCES;
  input.instanceArray.instances = address(instances);
  input.instanceArray.numInstances = static_cast<unsigned>(count);
  return input;
}
// NOLINTEND(bugprone-invalid-enum-default-initialization)

OptixAccelBufferSizes sizes_of(const Context& context, const OptixBuildInput& input) {
  const OptixAccelBuildOptions options = build_options(OPTIX_BUILD_OPERATION_BUILD);
  OptixAccelBufferSizes sizes{};
  check_optix(optixAccelComputeMemoryUsage(optix_context(context), &options, &input, 1, &sizes));
  return sizes;
}

int64_t output_bytes(const Context& context, const OptixBuildInput& input) {
  return static_cast<int64_t>(sizes_of(context, input).outputSizeInBytes);
}

uint64_t build(Context& context, const OptixBuildInput& input, bool update, void* memory) {
  const OptixAccelBufferSizes sizes = sizes_of(context, input);
  const size_t room = update ? sizes.tempUpdateSizeInBytes : sizes.tempSizeInBytes;
  constexpr size_t kAlignment = OPTIX_ACCEL_BUFFER_BYTE_ALIGNMENT;
  const CUdeviceptr scratch =
      round_up(address(context.scratch_bytes(room + kAlignment)), kAlignment);
  const auto options =
      build_options(update ? OPTIX_BUILD_OPERATION_UPDATE : OPTIX_BUILD_OPERATION_BUILD);
  OptixTraversableHandle handle = 0;
  take_turn(context, [&] {
    check_optix(optixAccelBuild(optix_context(context), stream_of(context), &options, &input, 1,
                                scratch, room, address(memory), sizes.outputSizeInBytes, &handle,
                                nullptr, 0));
  });
  return handle;
}

}  // namespace
}  // namespace mesh

// Sizes do not depend on the arrays, but OptiX does not say that their addresses may be null.
int64_t optix_mesh_bytes(Context& context, int64_t triangles) {
  const CUdeviceptr unread = mesh::address(context.scratch<mesh::Triangle<float>>(1));
  return triangles == 0 ? 0 : mesh::output_bytes(context, mesh::triangle_input(&unread, triangles));
}

uint64_t optix_build_mesh(Context& context, const void* bvh, int64_t triangles, TreeBuild how,
                          void* memory) {
  if (triangles == 0) return 0;
  auto* corners = context.scratch<mesh::Triangle<float>>(triangles);
  for_each(context, triangles, mesh::WriteCorners{bvh, corners});
  const CUdeviceptr buffer = mesh::address(corners);
  return mesh::build(context, mesh::triangle_input(&buffer, triangles), how == TreeBuild::kRefit,
                     memory);
}

int64_t optix_scene_bytes(Context& context, int64_t instances) {
  return mesh::output_bytes(context,
                            mesh::instance_input(context.scratch<OptixInstance>(1), instances));
}

uint64_t optix_build_scene(Context& context, const SceneBvh& scene_bvh, const uint64_t* meshes,
                           int64_t instances, void* memory) {
  auto* list = context.scratch<OptixInstance>(instances);
  if (scene_bvh.blases != nullptr) for_each(context, 1, mesh::MarkTlasCurrent{scene_bvh.tree});
  for_each(context, instances, mesh::WriteInstances{scene_bvh, meshes, list});
  return mesh::build(context, mesh::instance_input(list, instances), false, memory);
}

}  // namespace raygrid
