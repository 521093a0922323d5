// A layer's weights and gradients as tiles.
#pragma once

#include "common/tiles.cuh"
#include "mlp/mlp.h"

namespace raygrid {

// Backpropagates through the ReLU that gave `rectified`.
RAYGRID_DEVICE Tile masked_by(Tile gradient, const Tile& rectified) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    // Zero has the same bits in float16 and bfloat16.
    gradient.pairs[j] &= __hneu2_mask(reinterpret_bits<__half2>(rectified.pairs[j]), __half2{0, 0});
  }
  return gradient;
}

// Weights in the order in which a warp reads them, one Factor a lane.
struct PackedWeights {
  const Factor* factors;

  [[nodiscard]] RAYGRID_DEVICE Factor operator[](int tile) const {
    return factors[tile * kWarpSize + lane_index()];
  }
  [[nodiscard]] RAYGRID_DEVICE PackedWeights from(int tile) const {
    return {factors + tile * kWarpSize};
  }
};

// Adds one tile of a layer's outputs, for M tiles of rows, given that tile's row of weights.
template <class T, int M, int In>
RAYGRID_DEVICE void add_dense(Sums (&sums)[M], const Tile (&inputs)[M][In], PackedWeights weights) {
#pragma unroll
  for (int k = 0; k < In; ++k) {
    const Factor factor = weights[k];
#pragma unroll
    for (int m = 0; m < M; ++m) multiply_add<T>(sums[m], inputs[m][k], factor);
  }
}

// One tile's columns of a gradient over a block's RowTiles * 16 rows, held for several products.
template <class T, int RowTiles>
struct GradientColumns {
  Tile tiles[RowTiles];

  RAYGRID_DEVICE void load(SharedRows gradient, int tile) {
#pragma unroll
    for (int r = 0; r < RowTiles; ++r) tiles[r] = gradient.from_row(r * kTile).load_left(tile);
  }

  // Adds one tile of the weights' gradient, [outputs, inputs].
  RAYGRID_DEVICE void add_product(Sums& sums, SharedRows inputs, int tile) const {
#pragma unroll
    for (int r = 0; r < RowTiles; ++r) {
      multiply_add<T>(sums, tiles[r], inputs.from_row(r * kTile).load_right(tile));
    }
  }
};

// Writes each layer as [out tiles][in tiles], and after all of them each one's transpose.
template <class T, class Layers>
__global__ void pack_weights_kernel(Layers layers, const float* weights, Factor* packed) {
  const Layer layer = layers[static_cast<int>(blockIdx.y / 2)];
  const bool transposed = blockIdx.y % 2 != 0;
  const int across = transposed ? layer.out_tiles : layer.in_tiles;
  const auto weight = [&](int row, int column) {
    const int output = transposed ? column : row;
    const int input = transposed ? row : column;
    const bool present = output < layer.outputs && input < layer.inputs;
    return present ? weights[layer.first_weight + output * layer.inputs + input] : 0.0F;
  };
  for (int tile = static_cast<int>(blockIdx.x); tile < layer.tiles();
       tile += static_cast<int>(gridDim.x)) {
    uint32_t pairs[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int row = tile / across * kTile + tile_row(j);
      const int column = tile % across * kTile + tile_column(j);
      pairs[j] = pack_pair<T>(weight(row, column), weight(row, column + 1));
    }
    const int64_t slot = (transposed ? layers.tiles() : 0) + layer.first_tile + tile;
    packed[slot * kWarpSize + lane_index()] = {pairs[0], pairs[2], pairs[1], pairs[3]};
  }
}

template <class T, class Layers>
PackedWeights pack_weights(Context& context, const Layers& layers, const float* weights) {
  auto* packed = context.scratch<Factor>(int64_t{2} * layers.tiles() * kWarpSize);
  launch(context, pack_weights_kernel<T, Layers>, {16, kWarpSize, 0, 2 * layers.count()}, layers,
         weights, packed);
  return {packed};
}

}  // namespace raygrid
