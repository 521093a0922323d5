#include <gtest/gtest.h>

#include <algorithm>

#include "soup.h"

namespace raygrid::mesh {
namespace {

Box box_in(const Node& node, int slot) {
  const auto at = [&](int plane) { return node.planes[plane][slot]; };
  return {{at(0), at(2), at(4)}, {at(1), at(3), at(5)}};
}

bool same(Vec3 a, Vec3 b) { return a.x == b.x && a.y == b.y && a.z == b.z; }
bool same(const Box& a, const Box& b) { return same(a.low, b.low) && same(a.high, b.high); }

// Visits the whole BVH, and checks everything that a traversal relies on.
class Audit {
 public:
  explicit Audit(const Built& built) : built_(built), bvh_(built.bvh()), visits_(built.count()) {
    EXPECT_TRUE(same(below(0, 1), bvh_.header().bounds));
    EXPECT_EQ(std::ranges::count(visits_, 1), built.count());
    EXPECT_EQ(nodes_, bvh_.header().node_count);
    EXPECT_LE(nodes_, node_capacity(built.count()));
  }

  float sah_cost = 0;
  int depth = 0;

 private:
  // NOLINTNEXTLINE(misc-no-recursion)
  Box below(int index, int level) {
    const Node& node = bvh_.node(index);
    ++nodes_;
    depth = std::max(depth, level);
    EXPECT_EQ(node.arrivals, 0);
    Box whole = Box::empty();
    for (int slot = 0; slot < 4; ++slot) {
      const int child = node.children[slot];
      const Box box = box_in(node, slot);
      if (child >= 0) {
        EXPECT_EQ(bvh_.node(child).parent, 4 * index + slot);
        EXPECT_TRUE(same(box, below(child, level + 1)));
      } else if (is_leaf(child)) {
        check_leaf(bvh_.leaf<TriangleLeaf>(~child), box);
      } else {
        EXPECT_TRUE(box.is_empty());
      }
      whole = whole.with(box);
    }
    sah_cost += whole.half_area();
    return whole;
  }

  void check_leaf(const TriangleLeaf& leaf, const Box& box) {
    ++visits_.at(leaf.id());
    const auto& [a, b, c] = built_.triangles[leaf.id()];
    if (!all_finite(a + b + c)) {
      EXPECT_TRUE(box.is_empty());
      return;
    }
    const Triangle<float> kept = leaf.shape();
    Box tight = Box::empty();
    for (const auto& [given, corner] : {std::pair{a, kept.a}, {b, kept.b}, {c, kept.c}}) {
      const auto exact = bvh_.header().frame.of_point(vector_cast<double>(given));
      EXPECT_EQ(max_norm(exact - vector_cast<double>(corner)), 0);
      EXPECT_LE(max_norm(corner), 3);
      tight = tight.with({corner, corner});
    }
    EXPECT_TRUE(same(box.with(tight), box));
    EXPECT_LT(max_norm(box.low - tight.low) + max_norm(box.high - tight.high), 1e-5F);
  }

  const Built& built_;
  Bvh bvh_;
  std::vector<int> visits_;
  int nodes_ = 0;
};

Audit audit(const Built& built) { return Audit(built); }

using BvhBuild = testing::TestWithParam<TreeBuild>;
INSTANTIATE_TEST_SUITE_P(, BvhBuild, testing::Values(TreeBuild::kFast, TreeBuild::kBest));

TEST_P(BvhBuild, HoldsEachTriangleOnceInTightBoxes) {
  Dice dice(1);
  for (int count = 0; count < 70; ++count) audit(Built(dice.soup(count, 0.2F), GetParam()));
  audit(Built(dice.soup(20'000, 0.02F), GetParam()));
}

TEST_P(BvhBuild, KeepsFarVerticesExact) {
  Soup soup = Dice(2).soup(300, 0.1F);
  const Vec3 far{5000, -70'000, 3};
  for (auto& [a, b, c] : soup) a = a + far, b = b + far, c = c + far;
  audit(Built(soup, GetParam()));
}

TEST_P(BvhBuild, BalancesIdenticalTriangles) {
  EXPECT_LE(audit(Built(Soup(4096, Dice(3).soup(1, 1)[0]), GetParam())).depth, 12);
}

TEST_P(BvhBuild, LeavesBadTrianglesOutOfEveryBox) {
  Soup soup = Dice(4).soup(500, 0.1F);
  for (int i = 0; i < 500; i += 7) soup[i].b.y = i % 2 == 0 ? NAN : INFINITY;
  audit(Built(soup, GetParam()));
}

TEST_P(BvhBuild, DoesNotDependOnTheThreads) {
  const Soup soup = Dice(5).soup(20'000, 0.02F);
  const Built one(soup, GetParam(), 1);
  const Built many(soup, GetParam(), 4);
  ASSERT_EQ(one.bvh().header().node_count, many.bvh().header().node_count);
  for (int i = 0; i < one.bvh().header().node_count; ++i) {
    for (int slot = 0; slot < 4; ++slot)
      ASSERT_EQ(one.bvh().node(i).children[slot], many.bvh().node(i).children[slot]);
  }
}

TEST_P(BvhBuild, RefitsToAnyVertices) {
  Dice dice(6);
  for (const int count : {1, 2, 5, 6000}) {
    Built built(dice.soup(count, 0.05F), GetParam());
    for (const float size : {0.01F, 40.0F}) {
      built.triangles = dice.soup(count, size);
      built.build(TreeBuild::kRefit);
      audit(built);
    }
  }
}

TEST(BvhQuality, HplocBeatsLbvhAndBothBeatAnArbitraryOrder) {
  const Soup soup = Dice(7).soup(5000, 0.05F);
  Built arbitrary(Dice(8).soup(5000, 0.05F), TreeBuild::kBest);
  arbitrary.triangles = soup;
  arbitrary.build(TreeBuild::kRefit);
  const float lbvh = audit(Built(soup, TreeBuild::kFast)).sah_cost;
  EXPECT_LT(audit(Built(soup, TreeBuild::kBest)).sah_cost, lbvh);
  EXPECT_LT(10 * lbvh, audit(arbitrary).sah_cost);
}

TEST(BvhUpdate, RefitsExactlyWhenANumberHasChanged) {
  Built built(Dice(9).soup(20'001, 0.02F), TreeBuild::kBest);
  Soup snapshot = built.triangles;
  const auto refits = [&] {
    bool refitted = false;
    UpdateCall call;
    call.tree = built.memory.get();
    call.elements = built.elements();
    call.last_vertices = {snapshot.data(), built.count() * int64_t{sizeof(snapshot[0])}};
    call.refitted = &refitted;
    update_bvh(*built.context, call);
    return refitted;
  };
  EXPECT_FALSE(refits());
  for (float* number : {&built.triangles[0].a.x, &built.triangles.back().c.z}) {
    *number = std::nextafter(*number, 9.0F);
    EXPECT_TRUE(refits());
    audit(built);
    EXPECT_FALSE(refits());
  }
}

TEST(BvhBytes, RefusesWhatNoBvhCanHold) {
  EXPECT_THROW(tree_bytes(kMaxElements, 3), std::invalid_argument);
  EXPECT_THROW(tree_bytes(-1, 3), std::invalid_argument);
  EXPECT_THROW(tree_bytes(1, 4), std::invalid_argument);
}

}  // namespace
}  // namespace raygrid::mesh
