#include "attention/local_term.h"

#include "common/for_each.h"
#include "common/scalar.h"

namespace raygrid::attention {
namespace {

constexpr int kBias = kTaps - 1;

// A thread takes N channels. Cells are numbered over the whole batch.
template <class Real, int N>
struct Stencil {
  using Values = Packet<Real, N>;

  MapSize size;
  int64_t cells;
  int channels;
  const bool* mask;
  const Real* values;
  const Real* taps;

  explicit Stencil(const QuadTreeLevel& level)
      : size(level.key_size),
        cells(level.batches * size.height * size.width),
        channels(level.heads * level.dim),
        mask(level.key_mask),
        values(data_as<Real>(level.values)),
        taps(data_as<Real>(level.taps)) {}

  [[nodiscard]] RAYGRID_HD int packets() const { return channels / N; }
  [[nodiscard]] RAYGRID_HD bool shows(int64_t cell) const { return mask == nullptr || mask[cell]; }
  [[nodiscard]] RAYGRID_HD Values read(const Real* rows, int64_t row, int channel) const {
    return load_packet<N>(rows + row * channels + channel);
  }

  // Finds the cell that each tap reads, or -1 past the edge. A `side` of -1 mirrors the taps.
  RAYGRID_HD void neighbours(int64_t cell, int side, int64_t* found) const {
    const auto place = static_cast<int>(cell % (size.height * size.width));
    RAYGRID_UNROLL
    for (int tap = 0; tap < kBias; ++tap) {
      const int down = side * (tap / 3 - 1);
      const int across = side * (tap % 3 - 1);
      const int y = place / size.width + down;
      const int x = place % size.width + across;
      const bool inside = y >= 0 && y < size.height && x >= 0 && x < size.width;
      found[tap] = inside ? cell + (down * size.width + across) : -1;
    }
  }

  RAYGRID_HD static void add_product(Values& sum, const Values& a, const Values& b) {
    RAYGRID_UNROLL
    for (int i = 0; i < N; ++i) sum[i] += a[i] * b[i];
  }

  RAYGRID_HD static void add(Values& sum, const Values& more) {
    RAYGRID_UNROLL
    for (int i = 0; i < N; ++i) sum[i] += more[i];
  }
};

template <class Real, int N>
struct AddTerm {
  Stencil<Real, N> map;
  Real* message;

  RAYGRID_HD void operator()(int64_t index) const {
    const int64_t cell = index / map.packets();
    const int channel = static_cast<int>(index - cell * map.packets()) * N;
    int64_t sources[kBias];
    map.neighbours(cell, 1, sources);
    auto sum = map.read(message, cell, channel);
    map.add(sum, map.read(map.taps, kBias, channel));
    RAYGRID_UNROLL
    for (int tap = 0; tap < kBias; ++tap) {
      Packet<Real, N> value{};
      if (sources[tap] >= 0 && map.shows(sources[tap]))
        value = map.read(map.values, sources[tap], channel);
      map.add_product(sum, map.read(map.taps, tap, channel), value);
    }
    store_packet(message + index * N, sum);
  }
};

// A thread takes a run of cells, so that the taps' sums need no atomics.
template <class Real, int N>
struct AddGradients {
  Stencil<Real, N> map;
  const Real* of_message;
  Real* of_values;
  Real* of_taps;

  RAYGRID_HD void operator()(int64_t index) const {
    const int64_t run = index / map.packets();
    const int channel = static_cast<int>(index - run * map.packets()) * N;
    const int64_t end = lesser((run + 1) * kCellsATapSum, map.cells);
    Packet<Real, N> sums[kTaps] = {};
    for (int64_t cell = run * kCellsATapSum; cell < end; ++cell) {
      map.add(sums[kBias], map.read(of_message, cell, channel));
      if (!map.shows(cell)) continue;
      int64_t readers[kBias];
      map.neighbours(cell, -1, readers);
      const auto value = map.read(map.values, cell, channel);
      auto total = map.read(of_values, cell, channel);
      RAYGRID_UNROLL
      for (int tap = 0; tap < kBias; ++tap) {
        Packet<Real, N> slope{};
        if (readers[tap] >= 0) slope = map.read(of_message, readers[tap], channel);
        map.add_product(sums[tap], slope, value);
        map.add_product(total, slope, map.read(map.taps, tap, channel));
      }
      store_packet(of_values + cell * map.channels + channel, total);
    }
    RAYGRID_UNROLL
    for (int tap = 0; tap < kTaps; ++tap)
      store_packet(of_taps + (run * kTaps + tap) * map.channels + channel, sums[tap]);
  }
};

template <class Function>
void with_stencil(const QuadTreeLevel& level, const Function& function) {
  with_real(level.values.dtype, [&]<class Real>(Real /*real*/) {
    if constexpr (std::is_same_v<Real, float>) {
      if (level.heads * level.dim % 4 == 0) return function(Stencil<Real, 4>(level));
    }
    function(Stencil<Real, 1>(level));
  });
}

}  // namespace

void add_local_term(Context& context, const QuadTreeLevel& level, Array message) {
  with_stencil(level, [&]<class Real, int N>(const Stencil<Real, N>& map) {
    for_each(context, map.cells * map.packets(), AddTerm<Real, N>{map, data_as<Real>(message)});
  });
}

void add_local_term_gradients(Context& context, const QuadTreeLevel& level,
                              const QuadTreeGradients& gradients) {
  with_stencil(level, [&]<class Real, int N>(const Stencil<Real, N>& map) {
    Real* of_values = data_as<Real>(gradients.of_keys_and_values) + map.cells * map.channels;
    for_each(context, divide_up(map.cells, kCellsATapSum) * map.packets(),
             AddGradients<Real, N>{map, data_as<Real>(gradients.of_message), of_values,
                                   data_as<Real>(gradients.of_taps)});
  });
}

}  // namespace raygrid::attention
