// Walks a tree, nearest child first, for a visitor that has:
//   float limit() const                     how far it still looks; finite, and negative once done
//   Quad distances(const Tree&, int node)   for each child a lower bound, not below zero
//   void visit(const Tree&, int leaf)
#pragma once

#include "mesh/tree.h"

namespace raygrid::mesh {

struct alignas(8) Waiting {
  int child;
  float distance;
};

constexpr int kStackSize = 64;

// Visits what lies below `top` in a fixed order, and needs no stack.
template <class Visitor>
RAYGRID_HD void walk_by_parents(const Tree& tree, int top, Visitor& visitor) {
  for (int index = top, slot = 0;;) {
    const Node& node = tree.node(index);
    const uint32_t rest = lanes_up_to(visitor.distances(tree, index), visitor.limit()) >> slot;
    if (rest == 0) {
      if (index == top) return;
      index = node.parent / 4;
      slot = node.parent % 4 + 1;
      continue;
    }
    slot += lowest_bit(rest);
    const int child = node.children[slot++];
    if (child >= 0) {
      index = child;
      slot = 0;
    } else if (child != kNoChild) {
      visitor.visit(tree, ~child);
    }
  }
}

// A walk that advances in steps, so that the lanes of a warp can take up new ones at any time. Its
// stack lies outside it: on CUDA, all of a struct with such an array would lie in memory.
class Walk {
 public:
  [[nodiscard]] RAYGRID_HD bool done() const { return child_ == kNoChild; }
  [[nodiscard]] RAYGRID_HD bool at_node() const { return child_ >= 0; }
  [[nodiscard]] RAYGRID_HD bool at_leaf() const { return is_leaf(child_); }

  RAYGRID_HD void start() {
    child_ = 0;
    size_ = 0;
  }

  // What the next step reads first.
  template <class Leaf>
  [[nodiscard]] RAYGRID_HD const void* ahead(const Tree& tree) const {
    return child_ >= 0 ? static_cast<const void*>(&tree.node(child_)) : &tree.leaf<Leaf>(~child_);
  }

  template <class Visitor>
  RAYGRID_HD void take_node(const Tree& tree, Waiting* stack, Visitor& visitor) {
    if (size_ > kStackSize - 3) {
      walk_by_parents(tree, child_, visitor);
      child_ = kNoChild;
    } else {
      descend(tree.node(child_), visitor.distances(tree, child_), visitor.limit(), stack);
    }
    if (done()) resume(stack, visitor.limit());
  }

  template <class Visitor>
  RAYGRID_HD void take_leaf(const Tree& tree, const Waiting* stack, Visitor& visitor) {
    visitor.visit(tree, ~child_);
    resume(stack, visitor.limit());
  }

 private:
  RAYGRID_HD void resume(const Waiting* stack, float limit) {
    child_ = kNoChild;
    while (done() && size_ > 0) {
      const Waiting next = stack[--size_];
      if (next.distance <= limit) child_ = next.child;
    }
  }

#ifdef __CUDA_ARCH__
  RAYGRID_HD void descend(const Node& node, Quad distances, float limit, Waiting* stack) {
    const Packet<int, 4> children = node.children;
    Waiting met[4];
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot) met[slot] = {children[slot], distances[slot]};
    const auto order = [&](int near, int far) {
      const Waiting a = met[near];
      const Waiting b = met[far];
      const bool swapped = b.distance < a.distance;
      met[near] = swapped ? b : a;
      met[far] = swapped ? a : b;
    };
    order(0, 1);
    order(2, 3);
    order(0, 2);
    order(1, 3);
    order(1, 2);
    RAYGRID_UNROLL
    for (int rank = 3; rank > 0; --rank) {
      if (met[rank].distance <= limit) stack[size_++] = met[rank];
    }
    child_ = met[0].distance <= limit ? met[0].child : kNoChild;
  }
#else
  RAYGRID_HD void descend(const Node& node, Quad distances, float limit, Waiting* stack) {
    // A CPU gains from not sorting one child, where a warp would wait for the lanes with more.
    const uint32_t met = lanes_up_to(distances, limit);
    if ((met & (met - 1)) == 0) {
      child_ = met == 0 ? kNoChild : node.children[lowest_bit(met)];
      return;
    }
    // Distances sort as their bits do, and the last two bits can hold the slot.
    int keys[4];
    RAYGRID_UNROLL
    for (int slot = 0; slot < 4; ++slot)
      keys[slot] = (reinterpret_bits<int>(distances[slot]) & 0x7ffffffc) | slot;
    const auto order = [&](int near, int far) {
      const int least = lesser(keys[near], keys[far]);
      keys[far] = greater(keys[near], keys[far]);
      keys[near] = least;
    };
    order(0, 1);
    order(2, 3);
    order(0, 2);
    order(1, 3);
    order(1, 2);
    RAYGRID_UNROLL
    for (int rank = 3; rank > 0; --rank) {
      const auto distance = reinterpret_bits<float>(keys[rank] & ~3);
      stack[size_] = {node.children[keys[rank] & 3], distance};
      size_ += distance <= limit ? 1 : 0;
    }
    child_ = node.children[keys[0] & 3];
  }
#endif

  int child_ = kNoChild;
  int size_ = 0;
};

template <class Visitor>
RAYGRID_HD void walk(const Tree& tree, Visitor& visitor) {
  Waiting stack[kStackSize];
  Walk walk;
  for (walk.start(); !walk.done();) {
    if (walk.at_node()) walk.take_node(tree, stack, visitor);
    if (walk.at_leaf()) walk.take_leaf(tree, stack, visitor);
  }
}

// Visits a top tree, for a search that also has enter(placement, instance, the instance's tree).
template <class Search>
struct AmongInstances {
  Search& search;
  const void* parts;

  [[nodiscard]] RAYGRID_HD float limit() const { return search.limit(); }
  [[nodiscard]] RAYGRID_HD Quad distances(const Tree& top, int node) const {
    return search.distances(top, node);
  }

  RAYGRID_HD void visit(const Tree& top, int leaf) const {
    const int instance = top.leaf<EdgeLeaf>(leaf).id();
    const Placement& placement = top.placement(instance);
    search.enter(placement, instance, part_at(parts, placement.tree));
  }
};

template <bool Instanced, class Search>
RAYGRID_HD void walk_forest(const Forest& forest, Search& search) {
  if constexpr (Instanced) {
    AmongInstances<Search> visitor{search, forest.parts};
    walk(Tree(forest.tree), visitor);
  } else {
    walk(Tree(forest.tree), search);
  }
}

}  // namespace raygrid::mesh
