// Triangle soups, and BVHs over them.
#pragma once

#include <numeric>
#include <random>
#include <vector>

#include "mesh/bvh.h"
#include "raygrid/standalone.h"

namespace raygrid::mesh {

using Soup = std::vector<Triangle<float>>;

class Dice {
 public:
  explicit Dice(unsigned seed) : engine_(seed) {}

  // In [-1, 1].
  float number() { return std::uniform_real_distribution<float>(-1, 1)(engine_); }
  Vec3 vector() { return {number(), number(), number()}; }

  Soup soup(int count, float size) {
    Soup triangles(count);
    for (auto& triangle : triangles) {
      const Vec3 centre = vector();
      triangle = {centre + vector() * size, centre + vector() * size, centre + vector() * size};
    }
    return triangles;
  }

 private:
  std::mt19937 engine_;
};

struct Built {
  Built(Soup soup, TreeBuild how, int threads = 3)
      : triangles(std::move(soup)),
        corners(3 * triangles.size()),
        context(make_cpu_context(threads)),
        memory(context->allocate(tree_bytes(count(), 3))) {
    std::iota(corners.begin(), corners.end(), 0);
    build(how);
  }

  [[nodiscard]] int count() const { return static_cast<int>(triangles.size()); }
  [[nodiscard]] Elements elements() const {
    return {{triangles.data()}, 3 * int64_t{count()}, corners.data(), count()};
  }
  [[nodiscard]] Bvh bvh() const { return Bvh(memory.get()); }
  void build(TreeBuild how) const { build_tree(*context, elements(), how, memory.get()); }

  Soup triangles;
  std::vector<int32_t> corners;
  std::unique_ptr<StandaloneContext> context;
  Buffer memory;
};

}  // namespace raygrid::mesh
