// Builds the binary tree that is collapsed into the BVH's four-wide nodes.
//
// Leaves lie in Morton order, and a thread climbs from each until it is the first of two to reach a
// split. The fast build is an LBVH, which joins the two sides there (Apetrei, 2014, "Fast and
// Simple Agglomerative LBVH Construction"). The best build keeps up to 16 clusters a side, and
// joins those that are each other's nearest neighbours (Benthin et al., 2024, "H-PLOC: Hierarchical
// Parallel Locally-Ordered Clustering for Bounding Volume Hierarchy Construction"). Each join also
// records the collapse with the least surface area heuristic (SAH) cost (Ylitie, Karras and Laine,
// 2017, "Efficient Incoherent Ray Traversal on GPUs Through Compressed Wide BVHs").
#pragma once

#include "common/atomics.h"
#include "common/for_each.h"
#include "mesh/bvh.h"

namespace raygrid::mesh {

struct alignas(16) Cluster {
  Box box;
  int left;
  int right;
  int first_leaf;
  // The SAH cost of the nodes below, if it fills 1, 2 or 3 slots. Infinite if it cannot.
  float cost[3];
};

// A cluster that fills one slot is a node or a leaf. One that fills more lends them to its two
// sides, as a node does its own four.
struct Link {
  int parent;       // Or -1.
  uint32_t shares;  // Two bits for each number of slots that the parent fills.

  RAYGRID_HD static uint32_t pack(int of_one, int of_two, int of_three) {
    return of_one << 2 | of_two << 4 | of_three << 6;
  }
  [[nodiscard]] RAYGRID_HD int share_of(int slots) const {
    return static_cast<int>(shares >> (2 * slots)) & 3;
  }
};

// The leaves' clusters follow the `leaves` - 1 inner ones.
struct BinaryTree {
  int leaves;
  Cluster* clusters;
  Link* links;

  [[nodiscard]] RAYGRID_HD int cluster_of_leaf(int leaf) const { return leaves - 1 + leaf; }

  // `left` has the earlier first leaf. The new cluster is numbered after `right`'s first leaf,
  // which starts no later cluster.
  [[nodiscard]] RAYGRID_HD int join(int left, int right) const {
    const Cluster a = load_published(clusters + left);
    const Cluster b = load_published(clusters + right);
    const float two = a.cost[0] + b.cost[0];
    const int left_of_three = a.cost[1] + b.cost[0] < a.cost[0] + b.cost[1] ? 2 : 1;
    const float three = lesser(a.cost[1] + b.cost[0], a.cost[0] + b.cost[1]);
    // A node takes as many children as it can, which bounds the number of nodes.
    float below = is_finite(three) ? three : two;
    int left_share = is_finite(three) ? left_of_three : 1;
    int total = is_finite(three) ? 3 : 2;
    RAYGRID_UNROLL
    for (int option = 0; option < 3; ++option) {
      const int share = (option + 1) % 3 + 1;
      const float four = a.cost[share - 1] + b.cost[3 - share];
      if (four < (total == 4 ? below : INFINITY)) {
        below = four;
        left_share = share;
        total = 4;
      }
    }
    const int joined = b.first_leaf - 1;
    const Box box = a.box.with(b.box);
    clusters[joined] = {box, left, right, a.first_leaf, {box.half_area() + below, two, three}};
    links[left] = {joined, Link::pack(left_share, 1, left_of_three)};
    links[right] = {joined, Link::pack(total - left_share, 1, 3 - left_of_three)};
    return joined;
  }

  // Climbs only until the answer no longer depends on what lies above.
  [[nodiscard]] RAYGRID_HD int slots_filled_by(int cluster) const {
    Link path{cluster, Link::pack(1, 2, 3)};
    while (path.share_of(1) != path.share_of(2) || path.share_of(1) != path.share_of(3)) {
      const Link link = links[path.parent];
      if (link.parent < 0) break;
      path = {link.parent,
              Link::pack(path.share_of(link.share_of(1)), path.share_of(link.share_of(2)),
                         path.share_of(link.share_of(3)))};
    }
    return path.share_of(1);
  }
};

// Leaves [first, end), and where its two sides meet.
struct LeafRange {
  int first;
  int split;
  int end;
};

// Joins the clusters of a range, in a group of lanes, until few are left.
class PlocMerger {
 public:
  static constexpr int kKept = 16;

  // `open` lists each side's clusters from its first leaf on, and then has -1.
  template <class Lanes>
  RAYGRID_HD void reduce(Lanes lanes, const BinaryTree& tree, int* open, LeafRange range) {
    int count = gather(lanes, tree, open, range);
    const int wanted = range.end - range.first == tree.leaves ? 1 : kKept;
    while (count > wanted) {
      for (int i = lanes.rank(); i < count; i += Lanes::kSize) nearest_[i] = nearest_to(i, count);
      lanes.sync();
      count = join_pairs(lanes, tree, count);
    }
    for (int i = lanes.rank(); i < lesser(kKept, range.end - range.first); i += Lanes::kSize) {
      open[range.first + i] = i < count ? ids_[i] : -1;
    }
    publish_writes();
    lanes.sync();
  }

 private:
  static constexpr int kRadius = 8;

  // Puts each lane's cluster, if it has one, after the `count` before.
  template <class Lanes>
  RAYGRID_HD int append(Lanes lanes, int count, int id, const Box& box) {
    const uint32_t present = lanes.ballot(id >= 0);
    lanes.sync();
    if (id >= 0) {
      const int place = count + count_bits(present & ((1U << lanes.rank()) - 1));
      ids_[place] = id;
      boxes_[place] = box;
    }
    lanes.sync();
    return count + count_bits(present);
  }

  template <class Lanes>
  RAYGRID_HD int gather(Lanes lanes, const BinaryTree& tree, const int* open, LeafRange range) {
    int count = 0;
    lanes.sync();
    for (int i = lanes.rank(); i < 2 * kKept; i += Lanes::kSize) {
      const int place = (i < kKept ? range.first : range.split) + i % kKept;
      const int id =
          place < (i < kKept ? range.split : range.end) ? load_published(open + place) : -1;
      count = append(lanes, count, id, id >= 0 ? load_published(tree.clusters + id).box : Box{});
    }
    return count;
  }

  // Ties go by i ^ j, which both of a pair agree on: some pair is always mutual, and equal boxes
  // pair off evenly.
  [[nodiscard]] RAYGRID_HD int nearest_to(int i, int count) const {
    const Box own = boxes_[i];
    uint32_t least = UINT32_MAX;
    for (int j = greater(i - kRadius, 0); j < lesser(i + kRadius + 1, count); ++j) {
      const auto area = reinterpret_bits<uint32_t>(own.with(boxes_[j]).half_area());
      if (j != i) least = lesser(least, (area & ~31U) | (i ^ j));
    }
    return i ^ static_cast<int>(least & 31U);
  }

  template <class Lanes>
  RAYGRID_HD int join_pairs(Lanes lanes, const BinaryTree& tree, int count) {
    int kept = 0;
    for (int i = lanes.rank(); i < round_up(count, Lanes::kSize); i += Lanes::kSize) {
      int id = -1;
      Box box{};
      if (i < count) {
        const int j = nearest_[i];
        if (nearest_[j] != i) {
          id = ids_[i];
          box = boxes_[i];
        } else if (i < j) {
          id = tree.join(ids_[i], ids_[j]);
          box = boxes_[i].with(boxes_[j]);
        }
      }
      kept = append(lanes, kept, id, box);
    }
    return kept;
  }

  Box boxes_[2 * kKept];
  int ids_[2 * kKept];
  int nearest_[2 * kKept];
};

// Each group of lanes takes kLeavesEach leaves, whose clusters have been written.
struct Hploc {
  static constexpr int kLeavesEach = 32;

  BinaryTree tree;
  const uint64_t* keys;
  int* open;      // Starts as each leaf's cluster.
  int* meetings;  // By split; starts as zeros.
  bool best;

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t group) const {
#ifdef __CUDA_ARCH__
    __shared__ PlocMerger of_each_group[kGroupBlockThreads / Lanes::kSize];
    PlocMerger& pairs = of_each_group[threadIdx.x / Lanes::kSize];
#else
    PlocMerger pairs;
#endif
    for (int i = lanes.rank(); i < kLeavesEach; i += Lanes::kSize) {
      const int leaf = static_cast<int>(group) * kLeavesEach + i;
      LeafRange range{leaf, leaf, leaf + 1};
      bool climbing = leaf < tree.leaves;
      while (lanes.ballot(climbing) != 0) {
        climbing = climbing && widen(range);
        const int size = range.end - range.first;
        if (climbing && !best) {
          open[range.first] =
              tree.join(load_published(open + range.first), load_published(open + range.split));
        }
        const bool crowded = best && climbing && (size > PlocMerger::kKept || size == tree.leaves);
        for (uint32_t rest = lanes.ballot(crowded); rest != 0; rest &= rest - 1) {
          const int owner = lowest_bit(rest);
          pairs.reduce(lanes, tree, open,
                       {lanes.from(owner, range.first), lanes.from(owner, range.split),
                        lanes.from(owner, range.end)});
        }
        if (climbing && size == tree.leaves) {
          tree.links[load_published(open)] = {-1, 0};
          climbing = false;
        }
      }
    }
  }

 private:
  // Whether the keys on the two sides of `split` share more bits than those of `other`. A leaf's
  // place extends its key, so equal keys split evenly.
  [[nodiscard]] RAYGRID_HD bool closer(int split, int other) const {
    const uint64_t gap = keys[split - 1] ^ keys[split];
    const uint64_t other_gap = keys[other - 1] ^ keys[other];
    return gap != other_gap ? gap < other_gap : ((split - 1) ^ split) < ((other - 1) ^ other);
  }

  // Takes in the range's sibling, unless that is not done yet and will take this one in.
  RAYGRID_HD bool widen(LeafRange& range) const {
    const bool rightward =
        range.first == 0 || (range.end != tree.leaves && closer(range.end, range.first));
    range.split = rightward ? range.end : range.first;
    const int far_side =
        exchange_in_order(meetings + range.split, 1 + (rightward ? range.first : range.end)) - 1;
    if (far_side < 0) return false;
    range = {rightward ? range.first : far_side, range.split, rightward ? far_side : range.end};
    return true;
  }
};

}  // namespace raygrid::mesh
