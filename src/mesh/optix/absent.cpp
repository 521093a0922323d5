// Stands in for the backend in a build without OptiX's headers.
#include <stdexcept>

#include "raygrid/optix.h"

namespace raygrid {

constexpr const char* kObstacle = "this raygrid was built without OPTIX_INCLUDE_DIR";

OptixSupport optix_support(Context& /*context*/) { return {kObstacle}; }

int64_t optix_mesh_bytes(Context& /*context*/, int64_t /*triangles*/) {
  throw std::runtime_error(kObstacle);
}

uint64_t optix_build_mesh(Context& /*context*/, const void* /*bvh*/, int64_t /*triangles*/,
                          TreeBuild /*how*/, void* /*memory*/) {
  throw std::runtime_error(kObstacle);
}

int64_t optix_scene_bytes(Context& /*context*/, int64_t /*instances*/) {
  throw std::runtime_error(kObstacle);
}

uint64_t optix_build_scene(Context& /*context*/, const SceneBvh& /*scene_bvh*/,
                           const uint64_t* /*meshes*/, int64_t /*instances*/, void* /*memory*/) {
  throw std::runtime_error(kObstacle);
}

void optix_search(Context& /*context*/, const SceneBvh& /*scene_bvh*/, uint64_t /*scene*/,
                  const SearchCall& /*call*/) {
  throw std::runtime_error(kObstacle);
}

}  // namespace raygrid
