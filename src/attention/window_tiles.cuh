// What the two passes of window attention on tensor cores share. A window is cut into pieces of 64
// tokens. Four warps take one head of a piece, 16 tokens each, and hold its rows in shared memory.
#pragma once

#include "attention/windows.h"
#include "common/tiles.cuh"

namespace raygrid::attention {

constexpr int kPieceTokens = 64;
constexpr int kHeadThreads = 4 * kWarpSize;
// Both passes need this many sheets, so a card runs both on tensor cores or neither. They must not
// be mixed with the general passes, which do not round rotated rows to 16 bits: the backward pass
// would normalise its scores by the log-sum-exp of slightly different ones.
constexpr int kSheets = 5;

struct Piece {
  Window window;
  int number;
  float to_exponent;

  [[nodiscard]] RAYGRID_DEVICE int count() const {
    return divide_up(window.end - window.first, kPieceTokens);
  }
  // The tokens of the piece that is `steps` later, going round the window.
  [[nodiscard]] RAYGRID_DEVICE Window later(int steps) const {
    const int place = number + steps - (number + steps >= count() ? count() : 0);
    const int first = window.first + place * kPieceTokens;
    return {first, lesser(first + kPieceTokens, window.end)};
  }
};

// The host does not know the windows' lengths. Each window's first piece therefore has its own
// slot, and a few spare slots search for the later pieces. At most one of those starts in any 64
// tokens.
struct Schedule {
  int heads_a_block;
  int head_groups;
  int spare_slots;

  // A block takes more heads, up to `most_heads`, once there are enough to fill the card.
  Schedule(const WindowCall& call, int most_heads, int64_t resident) {
    const int64_t stretches = divide_up(call.shape.tokens, kPieceTokens);
    const int64_t pieces = greater(stretches, call.windows);
    const int heads = greater(call.shape.heads, 1);
    heads_a_block =
        static_cast<int>(clamp<int64_t>(divide_up(pieces * heads, resident), 1, most_heads));
    head_groups = divide_up(call.shape.heads, heads_a_block);
    // Windows that are long on average are sure to have later pieces.
    const int64_t wanted =
        call.windows >= stretches ? 0 : divide_up(2 * resident * heads_a_block, heads);
    spare_slots =
        static_cast<int>(greater(divide_up(stretches, kWarpSize), lesser(stretches, wanted)));
  }

  [[nodiscard]] int64_t blocks(const WindowCall& call) const {
    return (call.windows + spare_slots) * head_groups;
  }
  [[nodiscard]] RAYGRID_DEVICE int first_head() const {
    return static_cast<int>(blockIdx.x % head_groups) * heads_a_block;
  }

  // Every thread of the block makes the same calls.
  template <class Take>
  RAYGRID_DEVICE void for_each_piece(const WindowCall& call, const Take& take) const {
    const int64_t slot = blockIdx.x / head_groups;
    const bool sound = has_sound_starts(call);
    const int64_t stretch = (slot + int64_t{lane_index()} * spare_slots) * kPieceTokens;
    Window window{0, 0};
    int number = 0;
    if (slot >= spare_slots) {
      if (lane_index() == 0) window = window_at(call, slot - spare_slots);
      if (!sound) window = {0, 0};
    } else if (stretch < call.shape.tokens) {
      const auto token = static_cast<int>(stretch);
      if (sound) {
        window = window_with(call, token);
        number = divide_up(token - window.first, kPieceTokens);
        if (number == 0) window = {0, 0};
      } else {
        window = {token,
                  static_cast<int>(lesser<int64_t>(token + kPieceTokens, call.shape.tokens))};
      }
    }
    const float to_exponent = sound ? static_cast<float>(call.scale * kLog2OfE) : NAN;
    for (uint32_t rest =
             __ballot_sync(kAllLanes, window.first + number * kPieceTokens < window.end);
         rest != 0; rest &= rest - 1) {
      const auto from = [&](int value) { return __shfl_sync(kAllLanes, value, lowest_bit(rest)); };
      take(Piece{{from(window.first), from(window.end)}, from(number), to_exponent});
      __syncthreads();
    }
  }
};

RAYGRID_DEVICE int warp_row() { return warp_index() * kTile; }

// A piece's rows of one head, padded with zeros to 64 tokens of Tiles * 16 channels.
template <class T, int Tiles>
struct Sheet {
  static constexpr int kStride = Tiles * kTile + kRowPadding;
  static constexpr int kSize = kPieceTokens * kStride;

  uint16_t* data;

  [[nodiscard]] RAYGRID_DEVICE Sheet next(int count = 1) const { return {data + count * kSize}; }
  [[nodiscard]] RAYGRID_DEVICE SharedRows from_row(int row) const {
    return {data + row * kStride, kStride};
  }

  RAYGRID_DEVICE void start_loading(const HeadRows& rows, Window tokens, int head, int dim) const {
    const T* first = row_of<T>(rows, tokens.first, head);
    RAYGRID_UNROLL
    for (int step = 0; step < Tiles; ++step) {
      const int chunk = step * kHeadThreads + static_cast<int>(threadIdx.x);
      const int row = chunk / (2 * Tiles);
      const int channel = chunk % (2 * Tiles) * 8;
      const bool present = tokens.first + row < tokens.end && channel < dim;
      start_copy(data + row * kStride + channel,
                 present ? first + row * rows.token_stride + channel : first, present);
    }
  }

  // Rotates `tokens`, which start at `row`, in this sheet and in the Count - 1 after it.
  template <int Count>
  RAYGRID_DEVICE void turn(const WindowCall& call, Window tokens, int row, bool transposed,
                           int thread, int threads) const {
    const int dim = call.shape.dim;
    for (int i = thread; i < (tokens.end - tokens.first) * 2 * Tiles; i += threads) {
      const int channel = i % (2 * Tiles) * 4;
      if (channel >= dim / 2) continue;
      const Turn<float, 4> angles(call.rotary, tokens.first + i / (2 * Tiles), dim, channel,
                                  transposed);
      T* values = reinterpret_cast<T*>(data) + (row + i / (2 * Tiles)) * kStride + channel;
      RAYGRID_UNROLL
      for (int sheet = 0; sheet < Count; ++sheet)
        angles.apply(values + sheet * kSize, values + sheet * kSize, dim);
    }
  }

  // Waits for the block's loads, and rotates.
  template <int Count>
  RAYGRID_DEVICE void arrive(const WindowCall& call, Window tokens) const {
    finish_copies();
    __syncthreads();
    if (call.rotary.cosines.data == nullptr) return;
    turn<Count>(call, tokens, 0, false, static_cast<int>(threadIdx.x),
                static_cast<int>(blockDim.x));
    __syncthreads();
  }

  // This warp's rows times the transpose of Count * 16 of another sheet's, from `row` on.
  template <int Count>
  RAYGRID_DEVICE void multiply(const Sheet& other, int row, Sums (&products)[Count]) const {
    RAYGRID_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      const Tile own = from_row(warp_row()).load(tile);
      RAYGRID_UNROLL
      for (int i = 0; i < Count; ++i)
        multiply_add<T>(products[i], own, other.from_row(row + i * kTile).load_factor(tile));
    }
  }

  // sums += weights * the 16 rows from `row` on
  RAYGRID_DEVICE void add_weighted(const Sums& weights, int row, Sums (&sums)[Tiles]) const {
    const Tile rounded = to_tile<T>(weights);
    RAYGRID_UNROLL
    for (int tile = 0; tile < Tiles; ++tile)
      multiply_add<T>(sums[tile], rounded, from_row(row).load_right(tile));
  }

  // Writes a warp's sums, each of a lane's two rows times its factor. They are staged in the warp's
  // own rows of this sheet so that the writes coalesce, and `turn_back` undoes the rotation there.
  RAYGRID_DEVICE void write(const WindowCall& call, Sums (&sums)[Tiles], Packet<float, 2> factors,
                            Window piece, int head, bool turn_back, Array result) const {
    const Window tokens{piece.first + warp_row(),
                        lesser(piece.first + warp_row() + kTile, piece.end)};
    __syncwarp();
    RAYGRID_UNROLL
    for (int tile = 0; tile < Tiles; ++tile) {
      RAYGRID_UNROLL
      for (int i = 0; i < 8; ++i) sums[tile].values[i] *= factors[i / 2 % 2];
      from_row(warp_row()).store(tile, to_tile<T>(sums[tile]));
    }
    __syncwarp();
    if (turn_back && call.rotary.cosines.data != nullptr) {
      turn<1>(call, tokens, warp_row(), true, lane_index(), kWarpSize);
      __syncwarp();
    }
    const auto [count, heads, dim] = call.shape;
    RAYGRID_UNROLL
    for (int step = 0; step < Tiles; ++step) {
      const int row = (step * kWarpSize + lane_index()) / (2 * Tiles);
      const int channel = (step * kWarpSize + lane_index()) % (2 * Tiles) * 8;
      if (tokens.first + row >= tokens.end || channel >= dim) continue;
      store_packet(static_cast<uint16_t*>(result.data) +
                       (int64_t{tokens.first + row} * heads + head) * dim + channel,
                   load_packet<8>(from_row(warp_row()).at(row, channel)));
    }
  }
};

// Launches choose(T, Tiles) with `sheets` sheets a block, if the type, the size and the card allow.
template <class Choose, class... Arguments>
bool try_launch(Context& context, const WindowCall& call, int most_heads, int sheets,
                const Choose& choose, const Arguments&... arguments) {
  const DType dtype = call.queries.values.dtype;
  const int dim = call.shape.dim;
  if ((dtype != DType::kFloat16 && dtype != DType::kBFloat16) || dim % 8 != 0 || dim > 128)
    return false;
  bool launched = false;
  with_constant<2, 4, 5, 8>(dim <= 32 ? 2 : (dim <= 64 ? 4 : (dim <= 80 ? 5 : 8)), [&](auto tiles) {
    const auto kernel =
        dtype == DType::kFloat16 ? choose(Half{}, tiles) : choose(BFloat16{}, tiles);
    const size_t bytes = sizeof(uint16_t) * sheets * Sheet<Half, decltype(tiles)::value>::kSize;
    if (bytes > static_cast<size_t>(shared_memory_limit()) ||
        (dtype == DType::kBFloat16 && !has_bfloat16(kernel)))
      return;
    const Schedule schedule(call, most_heads,
                            resident_blocks(kernel, INT32_MAX, kHeadThreads, bytes).blocks);
    launch(context, kernel, {schedule.blocks(call), kHeadThreads, bytes}, call, schedule,
           arguments...);
    launched = true;
  });
  return launched;
}

}  // namespace raygrid::attention
