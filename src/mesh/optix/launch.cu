#include <cstddef>

#include "mesh/optix/parameters.h"
#include "mesh/optix/runtime.cuh"
#include "raygrid/optix.h"

namespace raygrid {
namespace mesh {
namespace {

constexpr int64_t kRowsALaunch = int64_t{1} << 30;

// Each launch has its own copy in scratch memory, sent as a kernel's argument. No buffer is shared
// between streams or threads, and the host never waits.
struct LaunchData {
  ShaderRecords records;
  OptixParameters parameters;
};

__global__ void upload_kernel(LaunchData* target, const __grid_constant__ LaunchData data) {
  *target = data;
}

Program program_for(Query query) {
  require(query <= Query::kReflections, "OptiX serves only rays, segments and reflections");
  if (query == Query::kReflections) return Program::kReflections;
  return query <= Query::kAnyOnRay ? Program::kRay : Program::kSegment;
}

void launch_rows(Context& context, const Pipeline& pipeline, const OptixParameters& parameters,
                 int64_t rows) {
  auto* data = context.scratch<LaunchData>(1);
  launch(context, upload_kernel, {1, 1}, data, LaunchData{pipeline.records, parameters});
  const auto start = reinterpret_cast<CUdeviceptr>(data);
  OptixShaderBindingTable table{};
  table.raygenRecord = start + offsetof(ShaderRecords, generate);
  table.missRecordBase = start + offsetof(ShaderRecords, miss);
  table.hitgroupRecordBase = start + offsetof(ShaderRecords, hit);
  table.missRecordStrideInBytes = table.hitgroupRecordStrideInBytes = sizeof(ShaderRecord);
  table.missRecordCount = table.hitgroupRecordCount = 1;
  check_optix(optixLaunch(pipeline.handle, stream_of(context),
                          start + offsetof(LaunchData, parameters), sizeof(OptixParameters), &table,
                          static_cast<unsigned>(rows), 1, 1));
}

}  // namespace
}  // namespace mesh

void optix_search(Context& context, const SceneBvh& scene_bvh, uint64_t scene,
                  const SearchCall& call) {
  mesh::validate(call);
  if (call.rows == 0) return;
  const mesh::Pipeline& pipeline = mesh::optix_pipeline(context, mesh::program_for(call.query));
  const mesh::Task task{scene_bvh, call};
  mesh::OptixParameters parameters{{}, scene, 0};
  memcpy(parameters.task, &task, sizeof(task));
  mesh::take_turn(context, [&] {
    for (; parameters.first_row < call.rows; parameters.first_row += mesh::kRowsALaunch) {
      mesh::launch_rows(context, pipeline, parameters,
                        lesser(call.rows - parameters.first_row, mesh::kRowsALaunch));
    }
  });
}

}  // namespace raygrid
