// Specular paths by the image method (Allen and Berkley, 1979), pruned by beam tracing (Heckbert
// and Hanrahan, 1984). The rays from a source that are mirrored in a sequence of faces form a beam,
// and only the faces that it reaches can extend the sequence. All of this is in float64, in the
// TLAS's frame.
#include "common/for_each.h"
#include "mesh/locate.h"
#include "mesh/nearest_queries.h"

namespace raygrid {
namespace mesh {
namespace {

using Point = Vector3<double>;

// A face must reach this far into a beam. Those that only touch it would multiply at every corner.
constexpr double kBeamInset = 0x1p-36;
// Faces that were meant to lie in one plane may be this far apart, once rounded to float32.
constexpr double kSamePlane = kRounding / 4;

struct Plane {
  Point normal;
  double offset;

  RAYGRID_HD static Plane through(Point point, Point unit_normal) {
    return {unit_normal, dot(point, unit_normal)};
  }
  [[nodiscard]] RAYGRID_HD double height_of(Point point) const {
    return dot(point, normal) - offset;
  }
  [[nodiscard]] RAYGRID_HD Point image_of(Point point) const {
    return point - normal * (2 * height_of(point));
  }
  [[nodiscard]] RAYGRID_HD Plane facing(Point point) const {
    return height_of(point) >= 0 ? *this : Plane{normal * -1.0, -offset};
  }
};

struct Mirror {
  Triangle<double> triangle;
  Plane plane;
};

struct PathScene {
  SceneBvh scene_bvh;
  Geometry geometry;
  PathCandidates candidates;

  [[nodiscard]] RAYGRID_HD const int64_t* row(int64_t index) const {
    return candidates.rows + index * (1 + candidates.order);
  }
  [[nodiscard]] RAYGRID_HD Point point(const double* world) const {
    return Bvh(scene_bvh.tree).header().frame.of_point(load_vector(world));
  }
  [[nodiscard]] RAYGRID_HD Triangle<double> triangle(int64_t face) const {
    double corners[9];
    read_corners<3>(geometry, face, corners);
    return {point(corners), point(corners + 3), point(corners + 6)};
  }
  [[nodiscard]] RAYGRID_HD Mirror mirror(int64_t face) const {
    const Triangle<double> own = triangle(face);
    return {own, Plane::through(own.a, unit(own.normal()))};
  }
};

// What lies above all its planes: three for each mirror so far, and the last mirror's own.
class Beam {
 public:
  // False if no ray is left: the face has no area, or the source's image lies in its plane.
  RAYGRID_HD bool follow(const PathScene& scene, const int64_t* row) {
    Point apex = scene.point(scene.candidates.sources + 3 * row[0]);
    count_ = 1;
    for (int step = 0; step < scene.candidates.order; ++step) {
      const auto [triangle, plane] = scene.mirror(row[1 + step]);
      if (!(std::fabs(plane.height_of(apex)) > kSamePlane)) return false;
      planes_[0] = plane.facing(apex);
      planes_[0].offset += kSamePlane;
      apex = plane.image_of(apex);
      for (int i = 1; i < count_; ++i) {
        const Point on_it = plane.image_of(planes_[i].normal * planes_[i].offset);
        planes_[i] = Plane::through(on_it, mirrored(planes_[i].normal, plane.normal));
      }
      add_side(apex, triangle.a, triangle.b, triangle.c);
      add_side(apex, triangle.b, triangle.c, triangle.a);
      add_side(apex, triangle.c, triangle.a, triangle.b);
    }
    return true;
  }

  // Zero for a box that it may reach, and infinity for one that it cannot.
  [[nodiscard]] RAYGRID_HD Quad distances(const FourBoxes& boxes) const {
    const Quad3 centre = (boxes.low + boxes.high) * Quad(0.5F);
    const Quad3 half = (boxes.high - boxes.low) * Quad(0.5F);
    Quad found(0);
    for (int i = 0; i < count_ && lanes_up_to(found, 0) != 0; ++i) {
      const Vec3 normal = vector_cast<float>(planes_[i].normal);
      const Quad top =
          dot(centre, in_each_lane(normal)) + dot(half, in_each_lane(each_magnitude(normal)));
      found = up_to(found, top - static_cast<float>(planes_[i].offset - 4 * kRounding));
    }
    return found;
  }

  // Clips the triangle by each plane in turn, and sees whether any of it is left.
  [[nodiscard]] RAYGRID_HD bool reaches(const Triangle<double>& triangle) const {
    constexpr int kRoom = kMaxPlanes + 4;
    Point polygons[2][kRoom];
    polygons[0][0] = triangle.a;
    polygons[0][1] = triangle.b;
    polygons[0][2] = triangle.c;
    int size = 3;
    for (int i = 0; i < count_ && size > 0; ++i) {
      const Point* before = polygons[i % 2];
      Point* after = polygons[1 - i % 2];
      int kept = 0;
      Point last = before[size - 1];
      double last_height = planes_[i].height_of(last);
      for (int corner = 0; corner < size && kept + 2 <= kRoom; ++corner) {
        const double height = planes_[i].height_of(before[corner]);
        if ((height > 0) != (last_height > 0)) {
          after[kept++] = last + (before[corner] - last) * (last_height / (last_height - height));
        }
        last = before[corner];
        last_height = height;
        if (height > 0) after[kept++] = last;
      }
      size = kept;
    }
    return size > 0;
  }

 private:
  static constexpr int kMaxPlanes = 1 + 3 * kMaxPathOrder;

  RAYGRID_HD void add_side(Point apex, Point a, Point b, Point opposite) {
    planes_[count_] = Plane::through(a, unit(cross(b - a, apex - a))).facing(opposite);
    planes_[count_++].offset += kBeamInset;
  }

  Plane planes_[kMaxPlanes];
  int count_;
};

// Counts the faces in a beam, and lists those that there is room for.
struct BeamSearch {
  using Leaf = TriangleLeaf;

  const PathScene& scene;
  const Beam& beam;
  const int64_t* row;
  int64_t* longer;
  int64_t capacity;
  int64_t next;

  [[nodiscard]] RAYGRID_HD float limit() const { return 1; }
  [[nodiscard]] RAYGRID_HD Quad distances(const FourBoxes& boxes) const {
    return beam.distances(boxes);
  }
  [[nodiscard]] RAYGRID_HD Quad distances(const Bvh& bvh, int node) const {
    return distances(bvh.node(node).boxes());
  }

  RAYGRID_HD void consider(const Triangle<float>& /*rounded*/, int64_t face) {
    if (!beam.reaches(scene.triangle(face))) return;
    const int columns = 1 + scene.candidates.order;
    if (next < capacity) {
      int64_t* written = longer + next * (columns + 1);
      for (int i = 0; i < columns; ++i) written[i] = row[i];
      written[columns] = face;
    }
    ++next;
  }

  RAYGRID_HD void visit(const Bvh& bvh, int leaf) { consider({}, bvh.leaf<Leaf>(leaf).id()); }

  RAYGRID_HD void enter(const Placement& placement, int /*instance*/, const Bvh& blas) {
    BlasVisitor<BeamSearch> visitor{*this, placement.to_scene, placement.first_id};
    traverse_stackless(blas, 0, visitor);
  }
};

struct NextFaces {
  PathScene scene;
  int64_t* counts;
  const int64_t* starts;
  int64_t* longer;
  int64_t capacity;

  RAYGRID_HD void operator()(int64_t index) const {
    const int64_t* row = scene.row(index);
    Beam beam;
    BeamSearch search{scene, beam, row, longer, capacity, starts != nullptr ? starts[index] : 0};
    if (row[0] >= 0 && beam.follow(scene, row)) traverse_any_scene(scene.scene_bvh, search);
    if (counts != nullptr) counts[index] = search.next;
  }
};

struct CheckPath {
  PathScene scene;
  bool* valid;

  RAYGRID_HD void operator()(int64_t index) const {
    const int64_t* row = scene.row(index);
    valid[index] = row[0] >= 0 && exists(row);
  }

 private:
  // Goes back from the target, toward each image of the source in turn.
  RAYGRID_HD bool exists(const int64_t* row) const {
    const int order = scene.candidates.order;
    Point image = scene.point(scene.candidates.sources + 3 * row[0]);
    for (int step = 0; step < order; ++step)
      image = scene.mirror(row[1 + step]).plane.image_of(image);
    Point point = scene.point(scene.candidates.targets + 3 * row[0]);
    for (int step = order - 1; step >= 0; --step) {
      const auto [triangle, either_way] = scene.mirror(row[1 + step]);
      const Plane plane = either_way.facing(either_way.image_of(image));
      const double depth = -plane.height_of(image);
      const double height = plane.height_of(point);
      // Two mirrors may meet the path at one point of their common edge, but its ends are off them.
      const bool apart =
          depth > kSamePlane && height > (step == order - 1 ? kSamePlane : -kBeamInset);
      if (!apart) return false;
      point = point + (image - point) * (height / (height + depth));
      if (!(max_norm(triangle.nearest_to(point).offset) <= kSamePlane)) return false;
      image = plane.image_of(image);
    }
    return true;
  }
};

PathScene checked(const SceneBvh& scene_bvh, const Geometry& geometry,
                  const PathCandidates& candidates) {
  require(candidates.order >= 1 && candidates.order <= kMaxPathOrder, "order must be from 1 to ",
          kMaxPathOrder);
  require(geometry.elements.corners_each == 3, "paths are mirrored in triangles");
  return {scene_bvh, geometry, candidates};
}

}  // namespace
}  // namespace mesh

void count_next_faces(Context& context, const SceneBvh& scene_bvh, const Geometry& geometry,
                      const PathCandidates& candidates, int64_t* counts) {
  for_each(
      context, candidates.count,
      mesh::NextFaces{mesh::checked(scene_bvh, geometry, candidates), counts, nullptr, nullptr, 0});
}

void list_next_faces(Context& context, const SceneBvh& scene_bvh, const Geometry& geometry,
                     const PathCandidates& candidates, const int64_t* starts, int64_t* longer,
                     int64_t capacity) {
  for_each(context, candidates.count,
           mesh::NextFaces{mesh::checked(scene_bvh, geometry, candidates), nullptr, starts, longer,
                           capacity});
}

void check_paths(Context& context, const SceneBvh& scene_bvh, const Geometry& geometry,
                 const PathCandidates& candidates, bool* valid) {
  for_each(context, candidates.count,
           mesh::CheckPath{mesh::checked(scene_bvh, geometry, candidates), valid});
}

}  // namespace raygrid
