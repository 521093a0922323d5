// Runs both networks backward over a step's samples. Each warp of a block recomputes 16 of them.
// Between layers the warps share out that layer's weight gradient, which stays in their registers
// until the kernel ends.
#include "field/training.cuh"

namespace raygrid {
namespace {

template <class Net>
constexpr int kWarps = kHiddenTiles<Net>;
template <class Net>
constexpr int kRows = kWarps<Net> * kTile;

template <class Net, int Columns>
struct alignas(16) RowBuffer {
  uint16_t values[kRows<Net>][Columns + kRowPadding];

  RAYGRID_DEVICE SharedRows all() { return {values[0], Columns + kRowPadding}; }
  RAYGRID_DEVICE SharedRows own() { return all().from_row(warp_index() * kTile); }
};

template <class Net>
struct BlockMemory {
  RowBuffer<Net, Net::kEncoded> features;
  RowBuffer<Net, kLatent + kViewFeatures> colour_inputs;
  RowBuffer<Net, Net::kWidth> hidden[Net::count() - 2];
  RowBuffer<Net, kTile> narrow_gradient;
  RowBuffer<Net, Net::kWidth> wide_gradient;

  template <int Layer>
  RAYGRID_DEVICE auto& inputs() {
    if constexpr (Layer == 0) {
      return features;
    } else if constexpr (Layer == Net::kColourIn) {
      return colour_inputs;
    } else {
      return hidden[Layer - (Layer < Net::kColourIn ? 1 : 2)];
    }
  }

  // The gradient by a layer's outputs. Neighbouring layers use different buffers, so that one
  // barrier a layer is enough. The last layer's inputs are spent first, and serve as one of them:
  // another buffer would crowd the weights out of the L1 cache.
  template <int Layer>
  RAYGRID_DEVICE auto& gradient() {
    constexpr int kFromEnd = (Layer < Net::kColourIn ? Net::kDensityOut : Net::kColourOut) - Layer;
    if constexpr (kFromEnd == 0) {
      return narrow_gradient;
    } else if constexpr (kFromEnd % 2 == 1) {
      return wide_gradient;
    } else {
      return inputs<Net::kColourOut>();
    }
  }
};

template <int N>
RAYGRID_DEVICE void store_tiles(SharedRows rows, const Tile (&tiles)[1][N]) {
#pragma unroll
  for (int n = 0; n < N; ++n) rows.store(n, tiles[0][n]);
}

// A warp's share of a layer's weight gradient: one tile of its outputs or, if it has only one, of
// its inputs.
template <class Net, int Layer>
struct WeightSums {
  static constexpr int kInTiles = kLayer<Net, Layer>.in_tiles;
  static constexpr bool kByOutput = kLayer<Net, Layer>.out_tiles == kWarps<Net>;
  static constexpr int kOwn = kByOutput ? kInTiles : 1;

  Sums sums[kOwn] = {};

  RAYGRID_DEVICE static int output_tile() { return kByOutput ? warp_index() : 0; }
  RAYGRID_DEVICE static int input_tile(int own) { return kByOutput ? own : warp_index(); }

  RAYGRID_DEVICE void add(SharedRows gradient, SharedRows inputs) {
    GradientColumns<Half, kWarps<Net>> columns;
    columns.load(gradient, output_tile());
#pragma unroll
    for (int i = 0; i < kOwn; ++i) columns.add_product(sums[i], inputs, input_tile(i));
  }

  // Returns whether all were finite.
  RAYGRID_DEVICE bool publish(float* gradients) const {
    constexpr int kFirst = kLayer<Net, Layer>.first_weight;
    constexpr int kOutputs = kLayer<Net, Layer>.outputs;
    bool finite = true;
#pragma unroll
    for (int i = 0; i < kOwn * 4; ++i) {
      const int output = output_tile() * kTile + tile_row(i % 4);
      const int input = input_tile(i / 4) * kTile + tile_column(i % 4);
      const float* pair = sums[i / 4].values + 2 * (i % 4);
      if (output >= kOutputs) continue;
      atomic_add(gradients + kFirst + output * kInTiles * kTile + input,
                 Packet<float, 2>{{pair[0], pair[1]}});
      finite &= is_finite(pair[0] + pair[1]);
    }
    return finite;
  }
};

// The sums of a layer, and of those before it.
template <class Net, int Layer>
struct SumsUpTo {
  WeightSums<Net, Layer> own;
  SumsUpTo<Net, Layer - 1> earlier;

  RAYGRID_DEVICE bool publish(float* gradients) const {
    const bool finite = earlier.publish(gradients);
    return own.publish(gradients) && finite;
  }
};

template <class Net>
struct SumsUpTo<Net, -1> {
  RAYGRID_DEVICE static bool publish(float* /*gradients*/) { return true; }
};

// One tile of the gradient by a layer's inputs.
template <class Net, int Layer, int Out>
RAYGRID_DEVICE Sums back_through(const Tile (&gradient)[1][Out], PackedWeights weights, int tile) {
  constexpr int kFirst = kNetTiles<Net> + kLayer<Net, Layer>.first_tile;
  Sums sums[1] = {};
  add_dense<Half>(sums, gradient, weights.from(kFirst + tile * Out));
  return sums[0];
}

// Leaves the L1 cache to the weights.
template <class Record>
RAYGRID_DEVICE Record load_once(const Record* source) {
  Packet<uint4, sizeof(Record) / sizeof(uint4)> words;
#pragma unroll
  for (size_t i = 0; i < sizeof(Record) / sizeof(uint4); ++i) {
    words.values[i] = __ldcg(reinterpret_cast<const uint4*>(source) + i);
  }
  return reinterpret_bits<Record>(words);
}

// Fills the warp's rows of the inputs and of the colour's gradient, two lanes a row, and returns
// the density's gradient.
template <class Net>
RAYGRID_DEVICE float load_samples(const Training& training, const StepBuffers& buffers,
                                  BlockMemory<Net>& memory, int first_slot, bool present) {
  using Features = HalfOfFeatures<Net>;
  const int row = lane_index() / 2;
  const int side = lane_index() % 2;
  Features features{};
  RawSample gradient{};
  Vec3 direction{};
  if (present) {
    const int64_t slot = first_slot + row;
    features = load_once(reinterpret_cast<const Features*>(buffers.features) + slot * 2 + side);
    const SampleRecord sample = load_once(buffers.samples + slot);
    // The first of a run of 16 is never padding.
    const RayRecord ray = buffers.ray_records[__shfl_sync(kAllLanes, sample.ray, 0)];
    gradient = training.raw_gradient(sample, ray);
    direction = ray.direction;
  }
  reinterpret_cast<Features*>(memory.features.own().at(row, 0))[side] = features;
  if (side == 0) store_view(memory.colour_inputs.own().at(row, kLatent), direction);
  const uint4 colour{pack_pair<Half>(gradient.colour.x, gradient.colour.y),
                     pack_pair<Half>(gradient.colour.z, 0), 0, 0};
  *reinterpret_cast<uint4*>(memory.narrow_gradient.own().at(row, side * 8)) =
      side == 0 ? colour : uint4{};
  __syncwarp();
  return gradient.density;
}

template <class Net>
struct KeepInputs {
  BlockMemory<Net>& memory;

  template <int Layer, class Tiles>
  RAYGRID_DEVICE void operator()(Constant<Layer> /*layer*/, const Tiles& inputs) const {
    store_tiles(memory.template inputs<Layer>().own(), inputs);
  }
};

// Leaves every layer's inputs in `memory`.
template <class Net>
RAYGRID_DEVICE void recompute(BlockMemory<Net>& memory, PackedWeights weights) {
  Tile features[1][Net::kEncoded / kTile];
#pragma unroll
  for (int n = 0; n < Net::kEncoded / kTile; ++n) features[0][n] = memory.features.own().load(n);
  Sums sums[1];
  run_layers<Net, 0, Net::kDensityOut>(sums, features, weights, KeepInputs<Net>{memory});
  const Tile inputs[1][2] = {
      {to_tile<Half, Rounding::kFinite>(sums[0]), memory.colour_inputs.own().load(1)}};
  memory.colour_inputs.own().store(0, inputs[0][0]);
  run_layers<Net, Net::kColourIn, Net::kColourOut, false>(sums, inputs, weights,
                                                          KeepInputs<Net>{memory});
}

// Returns whether all were finite.
template <class Net, int Out>
RAYGRID_DEVICE bool store_feature_gradients(const Tile (&gradient)[1][Out], PackedWeights weights,
                                            const StepBuffers& buffers, int first_slot) {
  bool finite = true;
#pragma unroll
  for (int n = 0; n < Net::kEncoded / kTile; ++n) {
    const Tile tile = to_tile<Half>(back_through<Net, 0>(gradient, weights, n));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Half* target = buffers.gradients.at(first_slot + tile_row(j), n * kTile + tile_column(j));
      *reinterpret_cast<uint32_t*>(target) = tile.pairs[j];
      // An exponent of all ones carries into the sign bit.
      finite &= (((tile.pairs[j] & 0x7c007c00U) + 0x04000400U) & 0x80008000U) == 0;
    }
  }
  return finite;
}

// A warp's 16 samples on their way back.
template <class Net>
struct WarpPass {
  BlockMemory<Net>& memory;
  PackedWeights weights;
  const StepBuffers& buffers;
  int first_slot;
  bool present;
  float density_gradient;

  // Takes the gradient by a layer's outputs, which `memory` also holds, down to the features.
  // Returns whether theirs is finite.
  template <int Layer, int Out>
  RAYGRID_DEVICE bool back_from(const Tile (&gradient)[1][Out], SumsUpTo<Net, Layer>& sums) const {
    auto& inputs = memory.template inputs<Layer>();
    const auto add_weight_gradient = [&] {
      sums.own.add(memory.template gradient<Layer>().all(), inputs.all());
      __syncthreads();
    };
    if constexpr (Layer == 0) {
      const bool finite =
          !present || store_feature_gradients<Net>(gradient, weights, buffers, first_slot);
      add_weight_gradient();
      return finite;
    } else {
      constexpr int kTiles = kLayer<Net, Layer - 1>.out_tiles;
      Tile earlier[1][kTiles];
#pragma unroll
      for (int n = 0; n < kTiles; ++n) {
        const Sums by_inputs = back_through<Net, Layer>(gradient, weights, n);
        earlier[0][n] = Layer == Net::kColourIn
                            ? to_tile<Half>(with_density(by_inputs))
                            : masked_by(to_tile<Half>(by_inputs), inputs.own().load(n));
      }
      store_tiles(memory.template gradient<Layer - 1>().own(), earlier);
      add_weight_gradient();
      return back_from<Layer - 1>(earlier, sums.earlier);
    }
  }

  // The first of the density network's outputs is also the log density.
  [[nodiscard]] RAYGRID_DEVICE Sums with_density(Sums by_latent) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const float of_row = __shfl_sync(kAllLanes, density_gradient, 2 * tile_row(j));
      if (tile_column(j) == 0) by_latent.values[2 * j] += of_row;
    }
    return by_latent;
  }
};

// As many blocks as leave the weight gradient's sums their registers.
template <class Net>
constexpr int kResidentBlocks = kNetTiles<Net> / kWarps<Net> <= 10 ? 3 : 2;

template <class Net>
__global__ void __launch_bounds__(kWarps<Net>* kWarpSize, kResidentBlocks<Net>)
    backward_kernel(const __grid_constant__ Training training, PackedWeights weights,
                    const __grid_constant__ StepBuffers buffers, float* weight_gradients) {
  auto& memory = block_memory<BlockMemory<Net>>();
  SumsUpTo<Net, Net::kColourOut> sums;
  const int used = lesser(buffers.counters->sums.samples, buffers.gradients.capacity);
  if (static_cast<int>(blockIdx.x) * kRows<Net> >= used) return;
  bool finite = true;

  const int stride = static_cast<int>(gridDim.x) * kRows<Net>;
  for (int first = static_cast<int>(blockIdx.x) * kRows<Net>; first < used; first += stride) {
    const int own_slot = first + warp_index() * kTile;
    const bool present = own_slot < used;
    const float density_gradient = load_samples(training, buffers, memory, own_slot, present);
    const int ahead = own_slot + stride + lane_index() / 2;
    if (ahead < used) {
      prefetch_to_l2(buffers.samples + ahead);
      prefetch_to_l2(buffers.features + int64_t{ahead} * (Net::kEncoded / 8));
    }
    recompute(memory, weights);
    const Tile by_colour[1][1] = {{memory.narrow_gradient.own().load(0)}};
    __syncthreads();
    const WarpPass<Net> pass{memory, weights, buffers, own_slot, present, density_gradient};
    finite &= pass.template back_from<Net::kColourOut>(by_colour, sums);
  }

  finite &= sums.publish(weight_gradients);
  if (!finite) atomicOr(&buffers.counters->sums.overflowed, 1);
}

}  // namespace

void networks_backward(Context& context, const FieldConfig& config, const Training& training,
                       PackedWeights weights, const StepBuffers& buffers, float* weight_gradients) {
  with_field_net(config, [&]<class Net>(Net) {
    const auto kernel = backward_kernel<Net>;
    const int64_t blocks = divide_up(buffers.gradients.capacity, kRows<Net>);
    launch(context, kernel,
           resident_blocks(kernel, blocks, kWarps<Net> * kWarpSize, sizeof(BlockMemory<Net>)),
           training, weights, buffers, weight_gradients);
  });
}

}  // namespace raygrid
