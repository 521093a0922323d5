#include <gtest/gtest.h>

#include <algorithm>

#include "mesh/queries.h"
#include "soup.h"

namespace raygrid::mesh {
namespace {

using Point = Vector3<double>;

struct Hit {
  int64_t face = kNothing;
  float t = INFINITY;
};

Hit first_hit(const SceneBvh& scene_bvh, Vec3 origin, Vec3 direction,
              Query query = Query::kFirstOnRay) {
  Hit hit;
  SearchCall call;
  call.query = query;
  call.first = {&origin};
  call.second = {&direction};
  call.high.all = INFINITY;
  call.ids = &hit.face;
  call.t = &hit.t;
  const HitTask<false> task{{{scene_bvh, call}}};
  auto search = task.start(0);
  traverse_any_scene(scene_bvh, search);
  task.finish(0, search);
  return hit;
}

// Tests every triangle in float64, by Cramer's rule.
Hit brute_force(const Soup& soup, Vec3 origin, Vec3 direction) {
  Hit hit;
  for (size_t i = 0; i < soup.size(); ++i) {
    const Point a = vector_cast<double>(soup[i].a);
    const Point first = vector_cast<double>(soup[i].b) - a;
    const Point second = vector_cast<double>(soup[i].c) - a;
    const Point back = vector_cast<double>(direction) * -1.0;
    const Point offset = vector_cast<double>(origin) - a;
    const double volume = dot(back, cross(first, second));
    const double t = dot(offset, cross(first, second)) / volume;
    const double u = dot(back, cross(offset, second)) / volume;
    const double v = dot(back, cross(first, offset)) / volume;
    if (u >= 0 && v >= 0 && u + v <= 1 && t > 0 && t < hit.t)
      hit = {static_cast<int64_t>(i), static_cast<float>(t)};
  }
  return hit;
}

void expect_brute_force_hits(const SceneBvh& scene_bvh, const Soup& soup) {
  Dice dice(1);
  int hits = 0;
  for (int i = 0; i < 500; ++i) {
    const Vec3 origin = dice.vector() * 1.5F;
    const Vec3 direction = dice.vector() - origin * 0.5F;
    const Hit expected = brute_force(soup, origin, direction);
    const Hit found = first_hit(scene_bvh, origin, direction);
    ASSERT_EQ(found.face, expected.face);
    EXPECT_EQ(first_hit(scene_bvh, origin, direction, Query::kAnyOnRay).face >= 0, found.face >= 0);
    if (found.face < 0) continue;
    EXPECT_NEAR(found.t, expected.t, 1e-4);
    ++hits;
  }
  EXPECT_GT(hits, 100);
  EXPECT_LT(hits, 500);
}

TEST(Traversal, FindsTheFirstHit) {
  for (const TreeBuild how : {TreeBuild::kFast, TreeBuild::kBest}) {
    const Built built(Dice(2).soup(2000, 0.08F), how);
    expect_brute_force_hits({built.memory.get()}, built.triangles);
  }
}

TEST(Traversal, FindsTheFirstHitAmongInstances) {
  Dice dice(3);
  const Built blas(dice.soup(100, 0.3F), TreeBuild::kBest);
  std::vector<Affine<float>> transforms(20);
  std::vector<Instance> list;
  Soup placed;
  for (Affine<float>& map : transforms) {
    for (int i = 0; i < 12; ++i) map.rows[i / 4][i % 4] = dice.number() * (i % 4 == 3 ? 1 : 0.3F);
    list.push_back({0, std::ssize(placed), std::ssize(list)});
    for (const auto& triangle : blas.triangles) placed.push_back(mapped(map, triangle));
  }
  const Buffer tlas = blas.context->allocate(tlas_bytes(20));
  build_tlas(*blas.context, {blas.memory.get(), list.data(), 20, {transforms.data()}},
             TreeBuild::kBest, tlas.get());
  expect_brute_force_hits({tlas.get(), blas.memory.get()}, placed);
}

TEST(Traversal, NoRayLeaksThroughAnEdgeOrAVertex) {
  Dice dice(4);
  constexpr int kSides = 200;
  std::vector<Vec3> ring;
  for (int i = 0; i < kSides; ++i) {
    const float angle = 6.2831853F * static_cast<float>(i) / kSides;
    ring.push_back(Vec3{std::cos(angle), std::sin(angle), 0} + dice.vector() * 0.003F);
  }
  Soup spindle;
  for (int i = 0; i < kSides; ++i) {
    for (const float z : {-1.1F, 0.9F})
      spindle.push_back({ring[i], ring[(i + 1) % kSides], {0.01F, 0.02F, z}});
  }
  const Built built(spindle, TreeBuild::kBest);
  for (const auto& [a, b, c] : spindle) {
    for (const Vec3 aim : {a, c, (a + b) * 0.5F, a + (c - a) * 0.3F}) {
      const Vec3 origin = dice.vector() * 0.05F;
      ASSERT_GE(first_hit({built.memory.get()}, origin, aim - origin).face, 0);
    }
  }
}

TEST(Traversal, FindsTheNearestFacesInOrder) {
  Dice dice(5);
  const Built built(dice.soup(1500, 0.05F), TreeBuild::kBest);
  const Bvh bvh = built.bvh();
  for (int i = 0; i < 100; ++i) {
    NearSearch<PointProbe<TriangleLeaf>, 8> search{{dice.vector()}, nullptr, {}, {}};
    search.want(8, FLT_MAX);
    traverse(bvh, search);
    std::vector<std::pair<float, int>> all;
    for (int index = 0; index < built.count(); ++index) {
      const auto& leaf = bvh.leaf<TriangleLeaf>(index);
      const Vec3 offset = search.probe.offset_to(leaf.shape());
      all.emplace_back(dot(offset, offset), leaf.id());
    }
    std::ranges::sort(all);
    for (int k = 0; k < 8; ++k) ASSERT_EQ(search.ids[k], all[k].second);
  }
}

// Counts its visits to each leaf. It puts leaves last, so that they pile up on the stack.
struct Census {
  std::vector<int> visits;

  [[nodiscard]] static float limit() { return 1; }
  [[nodiscard]] static Quad distances(const Bvh& bvh, int node) {
    Node found{};
    for (int slot = 0; slot < 4; ++slot) {
      const int child = bvh.node(node).children[slot];
      const float distance = child == kNoChild ? INFINITY : (child >= 0 ? 0.0F : 1.0F);
      found.set_box(slot, {{distance, 0, 0}, {}});
    }
    return found.planes[0];
  }
  void visit(const Bvh& /*bvh*/, int leaf) { ++visits.at(leaf); }
};

TEST(Traversal, VisitsEachLeafOnceWithoutAStack) {
  const Built built(Dice(6).soup(1000, 0.1F), TreeBuild::kBest);
  Census census{std::vector<int>(1000)};
  traverse_stackless(built.bvh(), 0, census);
  EXPECT_EQ(std::ranges::count(census.visits, 1), 1000);
}

TEST(Traversal, VisitsEachLeafOnceWhenTheStackIsFull) {
  // A chain of nodes, each with three leaves.
  constexpr int kNodes = 2 * kStackSize;
  struct {
    BvhHeader header;
    Node nodes[kNodes];
  } chain{};
  for (int i = 0; i < kNodes; ++i) {
    Node& node = chain.nodes[i];
    for (int slot = 0; slot < 3; ++slot) node.children[slot] = ~(3 * i + slot);
    node.children[3] = i + 1 < kNodes ? i + 1 : kNoChild;
    node.parent = 4 * (i - 1) + 3;
  }
  Census census{std::vector<int>(3 * kNodes)};
  traverse(Bvh(&chain), census);
  EXPECT_EQ(std::ranges::count(census.visits, 1), 3 * kNodes);
}

struct CountedSearch {
  HitSearch<false> hit;
  int leaves;

  [[nodiscard]] float limit() const { return hit.limit(); }
  [[nodiscard]] Quad distances(const Bvh& bvh, int node) const { return hit.distances(bvh, node); }
  void visit(const Bvh& bvh, int index) {
    ++leaves;
    hit.visit(bvh, index);
  }
};

TEST(Traversal, GoesFrontToBackAndStopsAtTheHit) {
  Soup layers;
  for (int i = 0; i < 1000; ++i) {
    const float z = static_cast<float>(i) / 1000;
    layers.push_back({{-1, -1, z}, {1, -1, z}, {0, 1, z}});
  }
  const Built built(layers, TreeBuild::kBest);
  for (const float side : {-1.0F, 1.0F}) {
    CountedSearch search{};
    search.hit.aim({0, 0, 3 * side}, {0.001F, 0.002F, -side}, 0, INFINITY);
    traverse(built.bvh(), search);
    EXPECT_EQ(search.hit.face, side < 0 ? 0 : 999);
    EXPECT_EQ(search.leaves, 1);
  }
}

}  // namespace
}  // namespace raygrid::mesh
