// BVHs as arguments. They are opaque bytes, and only raygrid's Python layer makes them.
#pragma once

#include "raygrid/mesh.h"
#include "runtime.h"

namespace raygrid::binding {

inline void* bvh_memory(const View& view, int64_t least_bytes) {
  if (!view.present()) return nullptr;
  expect(view.size(0) >= least_bytes && reinterpret_cast<uintptr_t>(view.data<void>()) % 64 == 0,
         "a BVH's memory is too small, or not aligned to 64 bytes");
  return view.data<void>();
}

inline const void* read_bvh(Call& call, std::string_view name) {
  return bvh_memory(call.input(name, {ScalarType::Byte}, {kAny}), tree_bytes(0, 2));
}

inline SceneBvh read_scene_bvh(Call& call) {
  return {read_bvh(call, "bvh"), read_bvh(call, "blases")};
}

inline Elements read_elements(Call& call) {
  const View vertices = call.input("vertices", kReals, {kAny, 3});
  const View corners = call.input("elements", {ScalarType::Int}, {kAny, kAny});
  return {vertices, vertices.size(0), corners.data<int32_t>(), corners.size(0),
          static_cast<int>(corners.size(1))};
}

}  // namespace raygrid::binding
