#include "mesh_bvh.h"

#include "raygrid/optix.h"

namespace raygrid::binding {
namespace {

void* written_memory(Call& call, std::string_view name, int64_t least_bytes) {
  return bvh_memory(call.mutated(name, {ScalarType::Byte}, {kAny}), least_bytes);
}

// No corners stand for a TLAS.
void bytes(Call& call) {
  const int corners = call.int32("corners");
  const int64_t count = call.integer("count");
  call.result(corners == 0 ? tlas_bytes(count) : tree_bytes(count, corners));
}
const Operator<bytes> kBytes("mesh_tree_bytes(int count, int corners) -> int");

void build(Call& call) {
  Elements elements = read_elements(call);
  elements.first_vertex = call.integer("first_vertex");
  build_tree(call, elements, call.choice("how", TreeBuild::kBest),
             written_memory(call, "bvh", tree_bytes(elements.count, elements.corners_each)));
}
const Operator<build> kBuild(
    "mesh_build(Tensor(a!) bvh, Tensor vertices, Tensor elements, int first_vertex, int how) -> "
    "()");

Instances read_instances(Call& call) {
  const View list = call.input("instances", {ScalarType::Long}, {kAny, 3});
  if (!list.present()) return {};
  return {read_bvh(call, "blases"), list.data<Instance>(), list.size(0),
          call.input("transforms", kReals, {kAny, 3, 4})};
}

void build_top_level(Call& call) {
  const Instances instances = read_instances(call);
  build_tlas(call, instances, call.choice("how", TreeBuild::kBest),
             written_memory(call, "bvh", tlas_bytes(instances.count)));
}
const Operator<build_top_level> kBuildTlas(
    "mesh_build_tlas(Tensor(a!) bvh, Tensor blases, Tensor instances, Tensor transforms, int how) "
    "-> ()");

// It must be just like the array that it is compared with.
Snapshot read_snapshot(Call& call, std::string_view name, DType dtype, Shape shape) {
  const bool wide = dtype == DType::kFloat64;
  const View copy = call.mutated(name, {wide ? ScalarType::Double : ScalarType::Float}, shape);
  if (!copy.present()) return {};
  return {copy.data<void>(), copy.tensor().numel() * (wide ? 8 : 4)};
}

void update(Call& call) {
  UpdateCall asked;
  asked.tree = written_memory(call, "bvh", tree_bytes(0, 2));
  asked.elements = read_elements(call);
  asked.last_vertices = read_snapshot(call, "last_vertices", asked.elements.vertices.dtype,
                                      {asked.elements.vertex_count, 3});
  asked.refitted = call.mutated("refitted", {ScalarType::Bool}, {}).data<bool>();
  if (const View spans = call.input("spans", {ScalarType::Long}, {kAny, 5}); spans.present()) {
    asked.blases = written_memory(call, "blases", tree_bytes(0, 2));
    asked.spans = spans.data<BlasSpan>();
    asked.blas_count = spans.size(0);
    asked.instances = read_instances(call);
    const int64_t transforms = call.input("transforms", kReals, {kAny, 3, 4}).size(0);
    asked.last_transforms = read_snapshot(call, "last_transforms", asked.instances.transforms.dtype,
                                          {transforms, 3, 4});
  }
  update_bvh(call, asked);
}
const Operator<update> kUpdate(
    "mesh_update(Tensor(a!) bvh, Tensor vertices, Tensor elements, Tensor(b!)? last_vertices, "
    "Tensor(c!)? refitted, Tensor(d!)? blases, Tensor? spans, "
    "Tensor? instances, Tensor? transforms, Tensor(e!)? last_transforms) -> ()");

void support(Call& call) {
  const OptixSupport found = optix_support(call);
  call.result(found.obstacle);
  call.result(found.has_rt_cores);
}
const Operator<support> kSupport("optix_support(Tensor on_device) -> (str, bool)");

void structure_bytes(Call& call) {
  const int64_t count = call.integer("count");
  call.result(call.flag("scene") ? optix_scene_bytes(call, count) : optix_mesh_bytes(call, count));
}
const Operator<structure_bytes> kStructureBytes(
    "optix_bytes(Tensor on_device, int count, bool scene) -> int");

void build_mesh(Call& call) {
  const int64_t count = call.integer("count");
  void* memory = written_memory(call, "memory", optix_mesh_bytes(call, count));
  const TreeBuild how = call.choice("how", TreeBuild::kRefit);
  call.result(
      static_cast<int64_t>(optix_build_mesh(call, read_bvh(call, "bvh"), count, how, memory)));
}
const Operator<build_mesh> kBuildMesh(
    "optix_build_mesh(Tensor(a!) memory, Tensor bvh, int count, int how) -> int");

void build_scene(Call& call) {
  const View meshes = call.input("meshes", {ScalarType::Long}, {kAny});
  void* memory = written_memory(call, "memory", optix_scene_bytes(call, meshes.size(0)));
  call.result(static_cast<int64_t>(optix_build_scene(
      call, read_scene_bvh(call), meshes.data<uint64_t>(), meshes.size(0), memory)));
}
const Operator<build_scene> kBuildScene(
    "optix_build_scene(Tensor(a!) memory, Tensor bvh, Tensor? blases, Tensor meshes) -> int");

}  // namespace
}  // namespace raygrid::binding
