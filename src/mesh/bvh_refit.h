// Fits a BVH to its vertices. One pass over them gives the frame, and the boxes are then refitted
// bottom-up, with an atomic counter at each node (Karras, 2012, "Maximizing Parallelism in the
// Construction of BVHs, Octrees, and k-d Trees").
#pragma once

#include "common/atomics.h"
#include "common/random.h"
#include "mesh/bvh.h"
#include "mesh/phases.h"

namespace raygrid::mesh {

// The bounds of the vertices, and a checksum by which a refit skips a mesh that has not moved.
struct VertexSummary {
  uint64_t reach[6];  // By axis, the greatest -x and the greatest x, in an order-keeping code.
  uint64_t checksum;
  bool unchanged;

  RAYGRID_HD static uint64_t encode(double value) {
    const auto bits = reinterpret_bits<uint64_t>(value);
    return bits >> 63 != 0 ? ~bits : bits | uint64_t{1} << 63;
  }

  RAYGRID_HD static double decode(uint64_t code) {
    if (code == 0) return 0;
    return reinterpret_bits<double>(code >> 63 != 0 ? code << 1 >> 1 : ~code);
  }

  [[nodiscard]] RAYGRID_HD Vector3<double> low() const {
    return {-decode(reach[0]), -decode(reach[2]), -decode(reach[4])};
  }
  [[nodiscard]] RAYGRID_HD Vector3<double> high() const {
    return {decode(reach[1]), decode(reach[3]), decode(reach[5])};
  }

  // The centre is zero unless the vertices are far from it, and has so few digits that it can be
  // subtracted exactly.
  [[nodiscard]] RAYGRID_HD Frame frame() const {
    const double extent = max_norm(high() - low());
    const double scale = unit_scale(extent > 0 ? extent : greater(max_norm(high()), 1.0)) / 2;
    const Vector3<double> middle = (low() * 0.5 + high() * 0.5) * scale;
    const Vector3<double> whole{std::trunc(middle.x), std::trunc(middle.y), std::trunc(middle.z)};
    return {whole * (1 / scale), scale};
  }
};

struct SummariseVertices {
  static constexpr int kVerticesEach = 512;

  ConstArray vertices;
  int64_t count;
  VertexSummary* summary;

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t group) const {
    uint64_t reach[6] = {};
    uint64_t checksum = 0;
    const int64_t end = lesser((group + 1) * kVerticesEach, count);
    for (int64_t i = group * kVerticesEach + lanes.rank(); i < end; i += Lanes::kSize) {
      const Vector3<double> vertex = vector_at(vertices, i);
      uint64_t hash = i;
      RAYGRID_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        hash = mix(hash + 0x9e3779b97f4a7c15ULL) ^ reinterpret_bits<uint64_t>(vertex[axis]);
        if (!all_finite(vertex)) continue;
        reach[2 * axis] = greater(reach[2 * axis], VertexSummary::encode(-vertex[axis]));
        reach[2 * axis + 1] = greater(reach[2 * axis + 1], VertexSummary::encode(vertex[axis]));
      }
      checksum += mix(hash);
    }
    RAYGRID_UNROLL
    for (int i = 0; i < 6; ++i) {
      const uint64_t most = group_max(lanes, reach[i]);
      if (lanes.rank() == 0) atomic_raise(&summary->reach[i], most);
    }
    checksum = group_sum(lanes, checksum);
    if (lanes.rank() == 0) atomic_sum(&summary->checksum, checksum);
  }
};

struct ClearSummary {
  VertexSummary* summary;

  RAYGRID_HD void operator()(int64_t /*only*/) const { *summary = {}; }
};

// A BVH that is being written, and the elements for its leaves.
template <class Leaf>
struct BvhWriter {
  Elements elements;
  BvhHeader* header;
  Node* nodes;
  Leaf* leaves;

  RAYGRID_HD static BvhWriter at(void* memory, const Elements& elements) {
    auto* header = static_cast<BvhHeader*>(memory);
    return {elements, header, reinterpret_cast<Node*>(header + 1),
            reinterpret_cast<Leaf*>(static_cast<char*>(memory) + first_leaf_byte(elements.count))};
  }

  // An element that cannot be found gets NaN corners and an empty box.
  RAYGRID_HD Box read_element(int id, Vec3* corners) const {
    Box box = Box::empty();
    bool usable = true;
    RAYGRID_UNROLL
    for (int i = 0; i < Leaf::kCorners; ++i) {
      const int64_t vertex =
          elements.corners[int64_t{id} * Leaf::kCorners + i] - elements.first_vertex;
      corners[i] = {NAN, NAN, NAN};
      if (vertex >= 0 && vertex < elements.vertex_count) {
        corners[i] =
            vector_cast<float>(header->frame.of_point(vector_at(elements.vertices, vertex)));
      }
      usable = usable && all_finite(corners[i]);
      box = box.with({corners[i], corners[i]});
    }
    if (!usable) {
      for (int i = 0; i < Leaf::kCorners; ++i) corners[i] = {NAN, NAN, NAN};
      return Box::empty();
    }
    const float margin = kRounding * greater(max_norm(box.low), max_norm(box.high));
    return {box.low + -margin, box.high + margin};
  }

  [[nodiscard]] RAYGRID_HD Box write_leaf(int leaf, int id) const {
    Vec3 corners[Leaf::kCorners];
    const Box box = read_element(id, corners);
    leaves[leaf] = Leaf::of(corners, id);
    return box;
  }
};

struct WriteHeader {
  BvhHeader* header;
  VertexSummary* summary;
  int leaf_count;
  DType dtype;
  bool refit;

  RAYGRID_HD void operator()(int64_t /*only*/) const {
    summary->unchanged = refit && header->checksum == summary->checksum;
    if (summary->unchanged) return;
    const Frame frame = summary->frame();
    const double offset = dtype == DType::kFloat32 ? max_norm(frame.centre) * frame.scale : 0;
    header->frame = frame;
    header->checksum = summary->checksum;
    header->first_leaf_byte = first_leaf_byte(leaf_count);
    header->leaf_count = leaf_count;
    header->offset_rounding = kRounding / 4 * static_cast<float>(offset);
    header->newer_than_optix = true;
    header->vertices_moved = header->transforms_moved = 0;
  }
};

// A thread rewrites a node's leaves. The last to reach a node passes its box up.
template <class Leaf>
struct Refit {
  BvhWriter<Leaf> writer;
  const VertexSummary* summary;

  RAYGRID_HD void operator()(int64_t index) const {
    if (summary->unchanged || index >= writer.header->node_count) return;
    Node* node = writer.nodes + index;
    const Packet<int, 4> children = node->children;
    // All are read before any write, which a later read would have to follow.
    int ids[4];
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot)
      ids[slot] = is_leaf(children[slot]) ? writer.leaves[~children[slot]].id() : -1;
    Node fitted;
    bool only_leaves = true;
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) only_leaves = only_leaves && children[slot] < 0;
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) {
      const Box box = ids[slot] >= 0 ? writer.write_leaf(~children[slot], ids[slot]) : Box::empty();
      fitted.set_box(slot, box);
      if (!only_leaves && ids[slot] >= 0) node->set_box(slot, box);
    }
    RAYGRID_UNROLL
    for (int i = 0; i < 6; ++i) {
      if (only_leaves) node->planes[i] = fitted.planes[i];
    }
    while (is_last_to_reach(*node)) {
      const Box box = whole_box(*node);
      if (node == writer.nodes) {
        writer.header->bounds = box;
        return;
      }
      const int parent = node->parent;
      node = writer.nodes + parent / 4;
      node->set_box(parent % 4, box);
    }
  }

 private:
  RAYGRID_HD static bool is_last_to_reach(Node& node) {
    const Packet<int, 4> children = node.children;
    int others = 0;
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) others += children[slot] >= 0 ? 1 : 0;
    if (others > 0 && increment_in_order(&node.arrivals) < others) return false;
    node.arrivals = 0;
    return true;
  }

  RAYGRID_HD static Box whole_box(const Node& node) {
    float reach[6];
    RAYGRID_UNROLL
    for (int i = 0; i < 6; ++i) {
      const Quad q = load_published(&node.planes[i]);
      reach[i] = i % 2 == 0 ? lesser(lesser(q[0], q[1]), lesser(q[2], q[3]))
                            : greater(greater(q[0], q[1]), greater(q[2], q[3]));
    }
    return {{reach[0], reach[2], reach[4]}, {reach[1], reach[3], reach[5]}};
  }
};

RAYGRID_ANY_PHASES
template <class Phases, class Leaf>
RAYGRID_HD void write_header(const Phases& phases, const BvhWriter<Leaf>& writer,
                             VertexSummary* summary, bool refitting) {
  const Elements& elements = writer.elements;
  phases.each(1, ClearSummary{summary});
  phases.each_warp(divide_up(elements.vertex_count, SummariseVertices::kVerticesEach),
                   SummariseVertices{elements.vertices, elements.vertex_count, summary});
  phases.each(1, WriteHeader{writer.header, summary, static_cast<int>(elements.count),
                             elements.vertices.dtype, refitting});
}

RAYGRID_ANY_PHASES
template <class Phases, class Leaf>
RAYGRID_HD void refit(const Phases& phases, const BvhWriter<Leaf>& writer, VertexSummary* summary) {
  write_header(phases, writer, summary, true);
  phases.each(node_capacity(writer.elements.count), Refit<Leaf>{writer, summary});
}

}  // namespace raygrid::mesh
