// The full vote on whether a point is inside, for meshes with doubled faces, mixed winding,
// internal walls, overlaps or holes. docs/mesh.md states the rule, and inside.h has the quick test.
#include "mesh/inside.h"

#include "common/for_each.h"
#include "mesh/ray_queries.h"

namespace raygrid::mesh {
namespace {

constexpr int kLines = 32;
constexpr int kRaysOut = 1024;

struct FaceOnRay {
  float t;
  float slack;  // How far rounding may have moved it.
  int sign;
};

// The nearest faces beyond `after`, in order.
struct NearestFaces {
  static constexpr int kRoom = 32;

  FaceOnRay* faces;
  float after;
  int count;

  [[nodiscard]] RAYGRID_HD float limit() const {
    return count == kRoom ? faces[kRoom - 1].t : FLT_MAX;
  }

  RAYGRID_HD void add(const Ray& ray, const Crossing& crossing, float t_scale,
                      const BvhHeader& header) {
    const float t = crossing.t * t_scale;
    if (t <= after || t >= limit()) return;
    int place = count < kRoom ? count++ : kRoom - 1;
    for (; place > 0 && faces[place - 1].t > t; --place) faces[place] = faces[place - 1];
    faces[place] = {t, ray.t_rounding(crossing, header.offset_rounding) * t_scale,
                    crossing.from_behind ? 1 : -1};
  }
};

// What a ray crosses, from the point outward. Faces that coincide are one surface.
class Surfaces {
 public:
  RAYGRID_HD void add(const FaceOnRay& face) {
    if (count_ == 0 || face.t - last_.t > greater(face.slack, last_.slack)) {
      ++count_;
      inner_winding_ += sign(outer_winding_);
      outer_faces_ = outer_winding_ = 0;
    }
    last_ = face;
    ++faces_;
    ++outer_faces_;
    face_winding_ += face.sign;
    outer_winding_ += face.sign;
  }

  [[nodiscard]] RAYGRID_HD int count() const { return count_; }

  [[nodiscard]] RAYGRID_HD int winding() const { return inner_winding_ + sign(outer_winding_); }

  // Whether the ray may have left each solid that it entered. Faces that coincide may be copies, or
  // belong to solids that touch; but nothing touches the outermost surface from outside.
  [[nodiscard]] RAYGRID_HD bool may_balance() const {
    return count_ % 2 == 0 || (faces_ % 2 == 0 && outer_faces_ % 2 == 1) ||
           (face_winding_ == 0 && outer_winding_ != 0);
  }

  // The same, if an outermost surface of one face shows that the mesh has no copies.
  [[nodiscard]] RAYGRID_HD bool balances() const {
    return outer_faces_ == 1 ? faces_ % 2 == 0 : may_balance();
  }

 private:
  RAYGRID_HD static int sign(int value) { return clamp(value, -1, 1); }

  FaceOnRay last_{};
  int count_ = 0;
  int faces_ = 0;
  int face_winding_ = 0;
  int inner_winding_ = 0;  // Of the surfaces before the last, each counted once.
  int outer_faces_ = 0;
  int outer_winding_ = 0;
};

RAYGRID_HD Surfaces surfaces_on(const SceneBvh& scene_bvh, const Ray& ray) {
  FaceOnRay faces[NearestFaces::kRoom];
  Surfaces surfaces;
  for (float after = 0;;) {
    AllCrossings<NearestFaces> search{ray, 1, {faces, after, 0}};
    traverse_any_scene(scene_bvh, search);
    const int count = search.accumulator.count;
    // A full list may lack some faces at its last t, so the next round takes all of those.
    int taken = count;
    while (count == NearestFaces::kRoom && taken > 0 && faces[taken - 1].t == faces[count - 1].t)
      --taken;
    if (taken == 0) taken = count;
    for (int i = 0; i < taken; ++i) surfaces.add(faces[i]);
    if (count < NearestFaces::kRoom) return surfaces;
    after = faces[taken - 1].t;
  }
}

// The lines' votes, by one way of telling a balanced ray. If a line's rays disagree, one has met a
// hole or an internal wall, and the line abstains.
struct Ballot {
  int unbalanced_rays = 0;
  int enclosed_lines = 0;
  int lead = 0;  // Of the votes for inside.

  // A `clear` line leaves little room for internal walls, and so counts for much more.
  template <class Lanes>
  RAYGRID_HD void add(Lanes lanes, bool ahead, bool behind, bool clear) {
    const int vote = (ahead ? 0 : 1) - (behind ? 1 : 0);
    unbalanced_rays += lanes.count(!ahead) + lanes.count(!behind);
    enclosed_lines += lanes.count(vote > 0);
    lead += group_sum(lanes, clear ? 16 * vote : vote);
  }
};

// Each group of lanes takes kRowsEach rows. Its lanes share the lines of each undecided one.
struct Vote {
  static constexpr int kRowsEach = 32;

  Task task;

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t group) const {
    const SearchCall& call = task.call;
    for (int64_t first = group * kRowsEach; first < (group + 1) * kRowsEach;
         first += Lanes::kSize) {
      const int64_t own = first + lanes.rank();
      uint32_t rest = lanes.ballot(own < call.rows && call.ids[own] == kUndecided);
      for (; rest != 0; rest &= rest - 1) {
        const int64_t row = first + lowest_bit(rest);
        const bool inside = is_inside(lanes, vector_cast<float>(task.first_point(row)));
        if (row == own) call.ids[row] = inside ? 1 : 0;
      }
    }
  }

 private:
  template <class Lanes>
  [[nodiscard]] RAYGRID_HD bool is_inside(Lanes lanes, Vec3 point) const {
    int escapes = 0;
    int singles = 0;
    int wound_out = 0;
    int wound_in = 0;
    Ballot lenient;
    Ballot strict;
    for (int line = lanes.rank(); line < kLines; line += Lanes::kSize) {
      Surfaces rays[2];
      for (int side = 0; side < 2; ++side) {
        rays[side] = surfaces_on(task.scene_bvh, Ray(point, ray_direction(2 * line + side)));
        escapes += lanes.count(rays[side].count() == 0);
        singles += lanes.count(rays[side].count() == 1);
        wound_out += lanes.count(rays[side].winding() > 0);
        wound_in += lanes.count(rays[side].winding() < 0);
      }
      const bool clear = rays[0].count() * rays[1].count() <= 1;
      lenient.add(lanes, rays[0].may_balance(), rays[1].may_balance(), clear);
      strict.add(lanes, rays[0].balances(), rays[1].balances(), clear);
    }
    // Around a hole, some rays would cross a single surface. Without holes, an escape is proof.
    if (escapes > 0) return singles > 0 && lenient.lead > 0;
    // Solids overlap here.
    if (greater(wound_out, wound_in) >= 2 * kLines - 4) return true;
    if (lenient.unbalanced_rays == 0) return false;
    // In a cavity, only the rays through holes would be unbalanced.
    if (singles > 0) return strict.unbalanced_rays >= kLines / 2 || strict.lead > 0;
    return strict.enclosed_lines > 0 &&
           (strict.unbalanced_rays == 2 * kLines || !finds_way_out(lanes, point));
  }

  // Tells a deep recess between walled cells from one of the cells.
  template <class Lanes>
  [[nodiscard]] RAYGRID_HD bool finds_way_out(Lanes lanes, Vec3 point) const {
    for (int ray = 2 * kLines + lanes.rank(); ray < kRaysOut; ray += Lanes::kSize) {
      HitSearch<false> search{};
      search.any = true;
      search.aim(point, ray_direction(ray), 0, INFINITY);
      traverse_any_scene(task.scene_bvh, search);
      if (lanes.count(search.face < 0) > 0) return true;
    }
    return false;
  }
};

}  // namespace

void settle_inside(Context& context, const Task& task) {
  const int64_t groups = divide_up(task.call.rows, Vote::kRowsEach);
  const Vote vote{task};
  if (context.is_cuda()) return for_each_group<32>(context, groups, vote);
  parallel_ranges(context, groups, 8, [&](int64_t begin, int64_t end) {
    with_fma([&] {
      for (int64_t group = begin; group < end; ++group) vote(SingleLane{}, group);
    });
  });
}

}  // namespace raygrid::mesh
