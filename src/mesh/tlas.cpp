#include "mesh/tlas.h"

#include "common/for_each.h"

namespace raygrid {

int64_t tlas_bytes(int64_t instances) {
  return tree_bytes(instances, 2) + instances * int64_t{sizeof(mesh::Placement)};
}

void build_tlas(Context& context, const Instances& instances, TreeBuild how, void* tlas) {
  const auto steps = mesh::TlasSteps::of(context, instances, tlas);
  for_each(context, instances.count, steps.before);
  build_tree(context, steps.diagonals(), how, tlas);
  for_each(context, instances.count, steps.after);
}

}  // namespace raygrid
