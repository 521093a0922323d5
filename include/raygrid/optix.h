// The OptiX backend for the rays, segments and reflections of mesh.h. Its structures are built from
// that header's BVHs, and lie in the caller's memory, aligned to 128 bytes. A device's builds and
// searches run one after another, whatever their streams, and cannot be captured.
// After a refit of the BVHs, searches traverse those until the structures are built again.
#pragma once

#include <string>

#include "raygrid/mesh.h"

namespace raygrid {

struct OptixSupport {
  // Why OptiX cannot be used on the context's device, or empty. Other failures throw.
  std::string obstacle;
  bool has_rt_cores = false;
};

OptixSupport optix_support(Context& context);

// Each build returns a handle, which is valid while its memory is.
int64_t optix_mesh_bytes(Context& context, int64_t triangles);
uint64_t optix_build_mesh(Context& context, const void* bvh, int64_t triangles, TreeBuild how,
                          void* memory);

// `meshes` holds, on the device, a mesh's handle for each instance; or one, if there are no BLASes.
int64_t optix_scene_bytes(Context& context, int64_t instances);
uint64_t optix_build_scene(Context& context, const SceneBvh& scene_bvh, const uint64_t* meshes,
                           int64_t instances, void* memory);

void optix_search(Context& context, const SceneBvh& scene_bvh, uint64_t scene,
                  const SearchCall& call);

}  // namespace raygrid
