// Evaluates the field on the CPU, a batch of samples at a time. Call inside with_simd.
#pragma once

#include <algorithm>

#include "encoding/grid_cpu.h"
#include "field/model.h"
#include "mlp/dense_cpu.h"

namespace raygrid {

constexpr int kCpuBatch = 128;

template <class Net>
struct CpuNetwork {
  Field field;
  std::vector<DenseLayer<float>> layers;
  const float* table;

  explicit CpuNetwork(const FieldModel& model) : field(model), table(model.table) {
    for (int l = 0; l < Net::count(); ++l) layers.emplace_back(Net{}[l], model.weights);
  }
};

// One thread's buffers. values[l] is layer l's input, and the last is the raw colour.
template <class Net>
struct CpuBatch {
  const CpuNetwork<Net>& network;
  std::vector<Matrix<float>> values;

  explicit CpuBatch(const CpuNetwork<Net>& shared) : network(shared) {
    for (const auto& layer : network.layers) values.emplace_back(kCpuBatch, layer.shape().inputs);
    values.emplace_back(kCpuBatch, 3);
  }

  float* features(int row) { return values[0][row]; }
  float* view_features(int row) { return values[Net::kColourIn][row] + kLatent; }

  void encode(int count, const Vec3* positions) {
    using Features __attribute__((vector_size(sizeof(float) * kFieldFeatures), may_alias)) = float;
    const auto* table = reinterpret_cast<const Features*>(network.table);
    const Field field = network.field;
    CornerBatch<3, float, kCpuBatch> corners;
    for (int l = 0; l < Net::kLevels; ++l) {
      corners.find(field.levels[l], count, [&](int i) { return field.cell(l, positions[i]); });
      for (int i = 0; i < count; ++i) {
        Features sum = {};
        RAYGRID_UNROLL
        for (int corner = 0; corner < 8; ++corner)
          sum += corners.weights[corner][i] * table[corners.rows[corner][i]];
        reinterpret_cast<Features*>(features(i))[l] = sum;
      }
    }
  }

  template <int Bytes>
  void run_through(int last, int count) {
    const int rows = round_up(count, kRowMultiple);
    for (int l = 0; l <= last; ++l) {
      network.layers[l].template forward<Bytes>(rows, values[l], values[l + 1]);
      if (l != Net::kDensityOut && l != Net::kColourOut) rectify(rows, values[l + 1]);
    }
  }

  [[nodiscard]] RawSample raw(int row) const {
    return {load_vector(values.back()[row]), values[Net::kColourIn][row][0]};
  }
};

// Traces rays together, a few samples of each at a time, so that little is spent on hidden ones.
// absorb(ray, step, place, batch row) returns whether the ray goes on.
template <int Bytes, class Net, class Absorb>
void trace_rays(CpuBatch<Net>& batch, const LiveRay* rays, int count, const Absorb& absorb) {
  constexpr int kMaxRays = kCpuBatch / 4;
  struct Active {
    int ray;
    int step;  // The next sample, or the end.
    int rows;
    float view[kViewFeatures];
  };
  const Field& field = batch.network.field;
  Active active[kMaxRays];
  int steps[kCpuBatch];
  SamplePlace places[kCpuBatch];
  Vec3 positions[kCpuBatch];
  int active_count = 0;
  for (int waiting = 0; waiting < count || active_count > 0;) {
    for (; waiting < count && active_count < kMaxRays; ++waiting) {
      Active& fresh = active[active_count++];
      fresh.ray = waiting;
      fresh.step = rays[waiting].step;
      encode_direction(field.direction(rays[waiting].path), fresh.view);
    }
    const int share = lesser(kCpuBatch / active_count, 8);
    int row = 0;
    for (int a = 0; a < active_count; ++a) {
      Active& at = active[a];
      const RayPath& path = rays[at.ray].path;
      for (at.rows = 0; at.rows < share && at.step < path.steps; ++at.rows, ++row) {
        steps[row] = at.step;
        places[row] = field.place(path, at.step);
        positions[row] = places[row].encoded;
        std::copy_n(at.view, kViewFeatures, batch.view_features(row));
        at.step = field.marcher.next_sample(path, at.step + 1, path.steps);
      }
    }
    batch.encode(row, positions);
    batch.template run_through<Bytes>(Net::kColourOut, row);
    int kept = 0;
    for (int a = 0, first = 0; a < active_count; ++a) {
      const Active& at = active[a];
      bool going = true;
      for (int i = first; going && i < first + at.rows; ++i) {
        going = absorb(at.ray, steps[i], places[i], i);
      }
      first += at.rows;
      if (going && at.step < rays[at.ray].path.steps) active[kept++] = at;
    }
    active_count = kept;
  }
}

}  // namespace raygrid
