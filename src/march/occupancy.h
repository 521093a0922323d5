// Addressing in the multiscale occupancy grid of Müller et al., "Instant Neural Graphics Primitives
// with a Multiresolution Hash Encoding" (2022). In grid space, level k is the cube [-2^k, 2^k]^3.
#pragma once

#include "common/vec.h"
#include "raygrid/march.h"

namespace raygrid {

struct Cell {
  int level;
  int x;
  int y;
  int z;

  [[nodiscard]] RAYGRID_HD int bit() const { return (x & 3) << 4 | (y & 3) << 2 | (z & 3); }
};

RAYGRID_HD float power_of_two(int exponent) {
  return reinterpret_bits<float>((127 + exponent) << 23);
}

struct OccupancyGeometry {
  Vec3 centre;
  Vec3 half_size;
  Vec3 half_cells;
  Vector3<int> cells;
  Vector3<int> bricks;
  int levels;
  // True if no brick of an outer level straddles the boundary of the level inside it.
  bool nested;

  explicit OccupancyGeometry(const OccupancyLayout& layout)
      : centre(load_vector(layout.centre)),
        half_size(load_vector(layout.half_size)),
        half_cells(as_floats(load_vector(layout.resolution)) * 0.5F),
        cells(load_vector(layout.resolution)),
        bricks{divide_up(cells.x, 4), divide_up(cells.y, 4), divide_up(cells.z, 4)},
        levels(layout.levels),
        nested(((cells.x | cells.y | cells.z) & 15) == 0) {}

  RAYGRID_HD static Vec3 as_floats(Vector3<int> v) {
    return {static_cast<float>(v.x), static_cast<float>(v.y), static_cast<float>(v.z)};
  }

  [[nodiscard]] RAYGRID_HD int brick_count() const {
    return levels * bricks.x * bricks.y * bricks.z;
  }

  [[nodiscard]] RAYGRID_HD Cell cell_at(Vec3 point) const {
    const int exponent = (reinterpret_bits<int>(max_norm(point)) >> 23) - 126;
    const int level = clamp(exponent, 0, levels - 1);
    const Vec3 place = point * power_of_two(-level) * half_cells + half_cells;
    return {level, clamp(static_cast<int>(place.x), 0, cells.x - 1),
            clamp(static_cast<int>(place.y), 0, cells.y - 1),
            clamp(static_cast<int>(place.z), 0, cells.z - 1)};
  }

  // The grid-space point that lies `offset` cells from the cell's low corner.
  [[nodiscard]] RAYGRID_HD Vec3 point_in(Cell cell, Vec3 offset) const {
    const Vec3 place = as_floats({cell.x, cell.y, cell.z}) + offset;
    return (place / half_cells + -1.0F) * power_of_two(cell.level);
  }

  [[nodiscard]] RAYGRID_HD Vec3 to_world(Vec3 point) const { return point * half_size + centre; }

  [[nodiscard]] RAYGRID_HD int brick_index(Cell cell) const {
    return ((cell.level * bricks.x + (cell.x >> 2)) * bricks.y + (cell.y >> 2)) * bricks.z +
           (cell.z >> 2);
  }

  [[nodiscard]] RAYGRID_HD int64_t cell_index(Cell cell) const {
    return ((int64_t{cell.level} * cells.x + cell.x) * cells.y + cell.y) * cells.z + cell.z;
  }

  // May lie past the grid's edge, in a partial brick.
  [[nodiscard]] RAYGRID_HD Cell cell_of_brick(int brick, int bit) const {
    const int column = brick / bricks.z;
    const int slab = column / bricks.y;
    return {slab / bricks.x, slab % bricks.x * 4 + (bit >> 4),
            column % bricks.y * 4 + ((bit >> 2) & 3), brick % bricks.z * 4 + (bit & 3)};
  }

  [[nodiscard]] RAYGRID_HD bool holds(Cell cell) const {
    return cell.x < cells.x && cell.y < cells.y && cell.z < cells.z;
  }
};

}  // namespace raygrid
