// Spherical harmonics, and the frequency (positional) encoding of Mildenhall et al., "NeRF:
// Representing Scenes as Neural Radiance Fields for View Synthesis" (2020).
#include "common/row_map.h"
#include "encoding/harmonics.h"
#include "raygrid/encoding.h"

namespace raygrid {
namespace {

struct HarmonicsMap {
  static constexpr int kInputs = 3;
  int degree;

  template <class Emit>
  struct Shifted {
    const Emit& emit;
    int64_t first;
    template <class T>
    RAYGRID_HD void operator()(int index, T value) const {
      emit(first + index, value);
    }
  };

  template <class T, class Emit>
  RAYGRID_HD void operator()(int64_t row, const T* inputs, const Emit& emit) const {
    emit_harmonics<kMaxHarmonicsDegree>(degree, load_vector(inputs),
                                        Shifted<Emit>{emit, row * degree * degree});
  }
};

// An item is one element of a row.
struct FrequencyMap {
  static constexpr int kInputs = 1;
  int64_t dim;
  int degree;

  template <class T, class Emit>
  RAYGRID_HD void operator()(int64_t item, const T* inputs, const Emit& emit) const {
    int64_t index = item / dim * dim * (1 + 2 * degree) + item % dim;
    T phase = inputs[0];
    emit(index, phase);
    for (int k = 0; k < degree; ++k, phase = phase + phase, index += 2 * dim) {
      const auto wave = sine_cosine(phase);
      emit(index + dim, wave.sine);
      emit(index + 2 * dim, wave.cosine);
    }
  }
};

}  // namespace

void spherical_harmonics(Context& context, int degree, const MapCall& call) {
  require(degree >= 1 && degree <= kMaxHarmonicsDegree, "degree must be 1 to 8, not ", degree);
  run_map(context, HarmonicsMap{degree}, call.rows, call);
}

void frequency_encode(Context& context, int dim, int degree, const MapCall& call) {
  require(degree >= 0 && degree <= 64, "degree must be 0 to 64, not ", degree);
  run_map(context, FrequencyMap{dim, degree}, call.rows * dim, call);
}

}  // namespace raygrid
