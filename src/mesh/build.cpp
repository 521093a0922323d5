// Builds and refits trees, on either device and without waiting for it.
#include "common/morton.h"
#include "common/scalar.h"
#include "common/scan.h"
#include "common/sort.h"
#include "mesh/clusters.h"
#include "mesh/survey.h"

namespace raygrid {
namespace mesh {
namespace {

int64_t first_leaf_byte(int64_t leaves) {
  return int64_t{sizeof(TreeHeader)} + node_capacity(leaves) * int64_t{sizeof(Node)};
}

// A tree that is being written, and the elements for its leaves.
template <class Leaf>
struct Site {
  Elements elements;
  TreeHeader* header;
  Node* nodes;
  Leaf* leaves;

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
  TreeHeader* header;
  Survey* survey;
  int64_t first_leaf_byte;
  int leaf_count;
  bool refit;

  RAYGRID_HD void operator()(int64_t /*only*/) const {
    survey->unchanged = refit && header->checksum == survey->checksum;
    if (survey->unchanged) return;
    header->frame = survey->frame();
    header->checksum = survey->checksum;
    header->first_leaf_byte = first_leaf_byte;
    header->leaf_count = leaf_count;
  }
};

template <class Leaf>
struct WriteKeys {
  Site<Leaf> site;
  const Survey* survey;
  int axis_bits;
  KeyedItems out;

  RAYGRID_HD void operator()(int64_t id) const {
    Vec3 corners[Leaf::kCorners];
    const Box box = site.read_element(static_cast<int>(id), corners);
    const Frame& frame = site.header->frame;
    const Vec3 low = vector_cast<float>(frame.of_point(survey->low()));
    const float extent = max_norm(vector_cast<float>(frame.of_point(survey->high())) - low);
    const auto last = static_cast<float>((1 << axis_bits) - 1);
    const Vec3 cell = ((box.low + box.high) * 0.5F - low) * (last / extent);
    const auto whole = [&](float x) { return static_cast<uint32_t>(clamp(x, 0.0F, last)); };
    // Empty boxes gather at the end, where they make no node larger.
    out.keys[id] = box.is_empty() ? (uint64_t{1} << 3 * axis_bits) - 1
                                  : morton_code(whole(cell.x), whole(cell.y), whole(cell.z));
    out.items[id] = static_cast<int>(id);
  }
};

template <class Leaf>
struct WriteLeaves {
  Site<Leaf> site;
  const int32_t* ids;
  Climb climb;

  RAYGRID_HD void operator()(int64_t index) const {
    const int leaf = static_cast<int>(index);
    const int cluster = climb.tree.cluster_of_leaf(leaf);
    climb.tree.clusters[cluster] = {
        site.write_leaf(leaf, ids[leaf]), -1, -1, leaf, {0, INFINITY, INFINITY}};
    climb.open[leaf] = cluster;
    climb.meetings[leaf] = 0;
  }
};

// Marks the clusters that become nodes, the root aside.
struct MarkNodes {
  BinaryTree tree;
  int* marks;

  RAYGRID_HD void operator()(int64_t index) const {
    const int cluster = static_cast<int>(index);
    marks[cluster] = tree.links[cluster].parent >= 0 && tree.slots_filled_by(cluster) == 1 ? 1 : 0;
  }
};

struct WriteNodes {
  BinaryTree tree;
  const int* numbers;  // The running totals of the marks.
  TreeHeader* header;
  Node* nodes;

  RAYGRID_HD void operator()(int64_t index) const {
    const int cluster = static_cast<int>(index);
    const bool is_root = tree.links[cluster].parent < 0;
    if (!is_root && numbers[cluster] == (cluster == 0 ? 0 : numbers[cluster - 1])) return;
    const int number = is_root ? 0 : numbers[cluster];
    if (is_root) {
      header->bounds = tree.clusters[cluster].box;
      header->node_count = numbers[tree.leaves - 2] + 1;
    }

    int members[4] = {cluster, -1, -1, -1};
    int shares[4] = {1, 0, 0, 0};
    for (int slot = 0, count = 1; slot < count;) {
      if (shares[slot] == 1 && count > 1) {
        ++slot;
        continue;
      }
      const Cluster& parent = tree.clusters[members[slot]];
      members[count] = parent.right;
      shares[count++] = tree.links[parent.right].share_of(shares[slot]);
      members[slot] = parent.left;
      shares[slot] = tree.links[parent.left].share_of(shares[slot]);
    }

    Node node;
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) {
      const int member = members[slot];
      const int leaf = member - tree.cluster_of_leaf(0);
      node.set_box(slot, member < 0 ? Box::empty() : tree.clusters[member].box);
      node.children[slot] = member < 0 ? kNoChild : (leaf < 0 ? numbers[member] : ~leaf);
      if (node.children[slot] >= 0) nodes[node.children[slot]].parent = 4 * number + slot;
    }
    // Field by field, since another thread writes the parent.
    RAYGRID_UNROLL
    for (int i = 0; i < 6; ++i) nodes[number].planes[i] = node.planes[i];
    nodes[number].children = node.children;
    nodes[number].arrivals = 0;
  }
};

// For no leaf or one.
template <class Leaf>
struct WriteLoneRoot {
  Site<Leaf> site;

  RAYGRID_HD void operator()(int64_t /*only*/) const {
    const bool any = site.elements.count > 0;
    site.header->bounds = any ? site.write_leaf(0, 0) : Box::empty();
    site.header->node_count = 1;
    for (int slot = 0; slot < 4; ++slot) {
      site.nodes->set_box(slot, slot == 0 ? site.header->bounds : Box::empty());
      site.nodes->children[slot] = slot == 0 && any ? ~0 : kNoChild;
    }
    site.nodes->arrivals = 0;
  }
};

// A thread rewrites a node's leaves. The last to reach a node passes its box up.
template <class Leaf>
struct Refit {
  Site<Leaf> site;
  const Survey* survey;

  RAYGRID_HD void operator()(int64_t index) const {
    if (survey->unchanged || index >= site.header->node_count) return;
    Node* node = site.nodes + index;
    const Packet<int, 4> children = node->children;
    // All are read before any write, which a later read would have to follow.
    int ids[4];
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot)
      ids[slot] = is_leaf(children[slot]) ? site.leaves[~children[slot]].id() : -1;
    Node fitted;
    bool only_leaves = true;
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) only_leaves = only_leaves && children[slot] < 0;
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) {
      const Box box = ids[slot] >= 0 ? site.write_leaf(~children[slot], ids[slot]) : Box::empty();
      fitted.set_box(slot, box);
      if (!only_leaves && ids[slot] >= 0) node->set_box(slot, box);
    }
    RAYGRID_UNROLL
    for (int i = 0; i < 6; ++i) {
      if (only_leaves) node->planes[i] = fitted.planes[i];
    }
    while (is_last_to_reach(*node)) {
      const Box box = whole_box(*node);
      if (node == site.nodes) {
        site.header->bounds = box;
        return;
      }
      const int parent = node->parent;
      node = site.nodes + parent / 4;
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

template <class Leaf>
void grow(Context& context, const Site<Leaf>& site, const Survey* survey, bool best) {
  const int count = static_cast<int>(site.elements.count);
  const int axis_bits = best ? 21 : 16;
  KeyedItems order{context.scratch<uint64_t>(count), context.scratch<int32_t>(count)};
  for_each(context, count, WriteKeys<Leaf>{site, survey, axis_bits, order});
  order = sort_by_key(context, order, count, 3 * axis_bits);

  const BinaryTree tree{count, context.scratch<Cluster>(2 * count),
                        context.scratch<Link>(2 * count)};
  const Climb climb{tree, order.keys, context.scratch<int>(count), context.scratch<int>(count),
                    best};
  for_each(context, count, WriteLeaves<Leaf>{site, order.items, climb});
  for_each_group<32>(context, divide_up(count, Climb::kLeavesEach), climb);

  int* numbers = climb.meetings;
  for_each(context, count - 1, MarkNodes{tree, numbers});
  running_totals(context, numbers, count - 1);
  for_each(context, count - 1, WriteNodes{tree, numbers, site.header, site.nodes});
}

template <class Leaf>
void build(Context& context, const Elements& elements, TreeBuild how, char* memory) {
  const int64_t leaf_byte = first_leaf_byte(elements.count);
  const Site<Leaf> site{elements, reinterpret_cast<TreeHeader*>(memory),
                        reinterpret_cast<Node*>(memory + sizeof(TreeHeader)),
                        reinterpret_cast<Leaf*>(memory + leaf_byte)};
  auto* survey = context.scratch<Survey>(1);
  clear(context, survey, 1);
  for_each_group<32>(context, divide_up(elements.vertex_count, SurveyVertices::kVerticesEach),
                     SurveyVertices{elements.vertices, elements.vertex_count, survey});
  for_each(context, 1,
           WriteHeader{site.header, survey, leaf_byte, static_cast<int>(elements.count),
                       how == TreeBuild::kRefit});
  if (how == TreeBuild::kRefit) {
    for_each(context, node_capacity(elements.count), Refit<Leaf>{site, survey});
  } else if (elements.count < 2) {
    for_each(context, 1, WriteLoneRoot<Leaf>{site});
  } else {
    grow(context, site, survey, how == TreeBuild::kBest);
  }
}

}  // namespace
}  // namespace mesh

int64_t tree_bytes(int64_t count, int corners_each) {
  require(corners_each == 2 || corners_each == 3, "an element has 2 or 3 corners");
  require(count >= 0 && count < mesh::kMaxElements, "a tree holds fewer than 2^29 elements, not ",
          count);
  const int64_t each = corners_each == 3 ? sizeof(mesh::TriangleLeaf) : sizeof(mesh::EdgeLeaf);
  return mesh::first_leaf_byte(count) + round_up(count * each, 128);
}

void build_tree(Context& context, const Elements& elements, TreeBuild how, void* tree) {
  tree_bytes(elements.count, elements.corners_each);
  with_real(elements.vertices.dtype, [](auto /*is_real*/) {});
  const auto build =
      elements.corners_each == 3 ? mesh::build<mesh::TriangleLeaf> : mesh::build<mesh::EdgeLeaf>;
  build(context, elements, how, static_cast<char*>(tree));
}

}  // namespace raygrid
