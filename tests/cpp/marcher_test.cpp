#include "march/marcher.h"

#include <gtest/gtest.h>

#include <random>
#include <vector>

namespace raygrid {
namespace {

struct Setting {
  int resolution[3];
  int levels;
  Stepping stepping;
};

// A random occupancy grid, in which most bricks are empty.
class Marching : public testing::TestWithParam<Setting> {
 protected:
  Marching() {
    for (uint64_t& brick : bricks) brick = engine() % 4 == 0 ? engine() & engine() : 0;
  }

  float number() { return std::uniform_real_distribution<float>(-1, 1)(engine); }

  // Every fourth ray runs along an axis.
  void aim(int ray) {
    origin = centre + Vec3{number(), number(), number()} * half_size * (1.5F * reach);
    direction = normalized(centre + Vec3{number(), number(), number()} * half_size - origin);
    if (ray % 4 == 0) direction = {0, direction.y < 0 ? -1.0F : 1.0F, 0};
  }

  [[nodiscard]] Vector3<double> in_grid(double t) const {
    return (vector_cast<double>(origin - centre) + vector_cast<double>(direction) * t) /
           vector_cast<double>(half_size);
  }

  // By the layout that raygrid/march.h states.
  [[nodiscard]] bool occupied(Vector3<double> point) const {
    int level = 0;
    for (; level + 1 < layout.levels && max_norm(point) >= 1; ++level) point = point * 0.5;
    int brick = level;
    int bit = 0;
    for (int axis = 0; axis < 3; ++axis) {
      const int cells = layout.resolution[axis];
      const int cell = clamp(static_cast<int>((point[axis] + 1) / 2 * cells), 0, cells - 1);
      brick = brick * divide_up(cells, 4) + cell / 4;
      bit = 4 * bit + cell % 4;
    }
    return (bricks.at(brick) >> bit & 1) != 0;
  }

  const Setting setting = GetParam();
  const OccupancyLayout layout{
      {0.5F, -1, 2},
      {1, 1.5F, 0.75F},
      {setting.resolution[0], setting.resolution[1], setting.resolution[2]},
      setting.levels};
  const Vec3 centre = load_vector(layout.centre);
  const Vec3 half_size = load_vector(layout.half_size);
  const float reach = power_of_two(setting.levels - 1);
  std::vector<uint64_t> bricks = std::vector<uint64_t>(OccupancyGeometry(layout).brick_count());
  const Marcher marcher{layout, bricks.data(), setting.stepping};
  std::mt19937_64 engine{static_cast<uint64_t>(setting.levels)};
  Vec3 origin{};
  Vec3 direction{};
};

INSTANTIATE_TEST_SUITE_P(, Marching,
                         testing::Values(Setting{{32, 32, 32}, 1, {0.01F, 0}},
                                         Setting{{16, 32, 16}, 3, {0.01F, 0.004F}},
                                         Setting{{13, 22, 7}, 1, {0.013F, 0.02F}},
                                         Setting{{12, 20, 9}, 4, {0.02F, 0}}));

TEST_P(Marching, StepsTileTheRayInsideTheGridAndGrowWithTheCone) {
  const auto [step, cone] = setting.stepping;
  for (int ray = 0; ray < 100; ++ray) {
    aim(ray);
    const auto path = marcher.begin(origin, direction, {0.1F, INFINITY}, 0);
    if (path.steps == 0) continue;
    float t = marcher.segment(path, 0).start;
    if (t != 0.1F) {
      EXPECT_NEAR(max_norm(in_grid(t)), reach, 1e-4);
    }
    for (int i = 0; i < path.steps; ++i) {
      const auto [start, end] = marcher.segment(path, i);
      ASSERT_EQ(start, t);
      ASSERT_GT(end, start);
      const float length = greater(step, cone * start);
      if (i + 1 < path.steps) {
        ASSERT_NEAR(end - start, length, 0.02F * length);
      }
      t = end;
    }
    EXPECT_NEAR(max_norm(in_grid(t)), reach, 1e-3);
  }
}

TEST_P(Marching, AStepIsASampleIfItsMidpointIsOccupied) {
  int samples = 0;
  for (int ray = 0; ray < 100; ++ray) {
    aim(ray);
    const auto path = marcher.begin(origin, direction, {0, INFINITY}, std::fabs(number()));
    for (int i = 0; i < path.steps; ++i) {
      const Vector3<double> point = in_grid(marcher.segment(path, i).middle());
      // On a cell's wall, rounding decides.
      if (occupied(point + 1e-5) != occupied(point + -1e-5)) continue;
      ASSERT_EQ(marcher.is_sample(path, i), occupied(point));
      samples += occupied(point) ? 1 : 0;
    }
    EXPECT_FALSE(marcher.is_sample(path, path.steps));
  }
  EXPECT_GT(samples, 200);
}

TEST_P(Marching, SkippingEmptySpaceLosesNoSample) {
  int steps = 0;
  int probes = 0;
  for (int ray = 0; ray < 1000; ++ray) {
    aim(ray);
    auto path = marcher.begin(origin, direction, {0, INFINITY}, std::fabs(number()));
    std::vector<int> expected;
    std::vector<int> found;
    for (int i = 0; i < path.steps; ++i) {
      if (marcher.is_sample(path, i)) expected.push_back(i);
    }
    for (int i = 0; (i = marcher.next_sample(path, i, path.steps)) < path.steps; ++i)
      found.push_back(i);
    ASSERT_EQ(found, expected);
    for (int i = 0; i < path.steps; i = greater(marcher.probe(path, i), i + 1)) ++probes;
    steps += path.steps;

    const int first = narrow_to_samples(SingleLane{}, marcher, path);
    EXPECT_EQ(first, expected.empty() ? path.steps : expected.front());
    EXPECT_GT(path.steps, expected.empty() ? -1 : expected.back());
  }
  EXPECT_LT(probes, steps);
}

TEST_P(Marching, JitterShiftsTheStepsAndTheFarLimitEndsThem) {
  const auto path = marcher.begin(centre, {1, 0, 0}, {0.05F, 0.5F}, 0.25F);
  EXPECT_FLOAT_EQ(marcher.segment(path, 0).start, 0.05F + 0.25F * setting.stepping.step);
  EXPECT_EQ(marcher.segment(path, path.steps - 1).end, 0.5F);
}

TEST_P(Marching, RaysThatMissOrAreNotFiniteHaveNoSteps) {
  const auto steps = [&](Vec3 from, Vec3 along) {
    return marcher.begin(from, along, {0, INFINITY}, 0).steps;
  };
  EXPECT_GT(steps(centre, {1, 0, 0}), 0);
  EXPECT_EQ(steps(centre + 100.0F, {1, 0, 0}), 0);
  EXPECT_EQ(steps(centre, {0, 0, 0}), 0);
  EXPECT_EQ(steps(centre, {NAN, 1, 0}), 0);
  EXPECT_EQ(steps({INFINITY, 0, 0}, {-1, 0, 0}), 0);
}

TEST_P(Marching, RefusesBadStepping) {
  for (const Stepping bad : {Stepping{0, 0}, {NAN, 0}, {INFINITY, 0}, {0.1F, -1}, {0.1F, 2}})
    EXPECT_THROW(Marcher(layout, bricks.data(), bad), std::invalid_argument);
}

}  // namespace
}  // namespace raygrid
