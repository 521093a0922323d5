// Each thread traces its own share of the rays and the shares are joined in order, so a run repeats
// bit for bit on the same number of threads.
#include "common/cpu.h"
#include "field/network_cpu.h"
#include "field/training.h"

namespace raygrid {
namespace {

struct TracedSample {
  SampleRecord record;
  Vec3 position;
  float features[kEncoded];
};

class Share {
 public:
  Share(const Training& training, const CpuNetwork& network)
      : training_(training), batch_(network), gradients_(batch_.values) {
    for (const auto& layer : network.layers) weight_sums_.push_back(layer.zero_gradient());
  }

  void trace(int first_ray, int end_ray, TracedSample* room, int capacity) {
    for (int id = first_ray; id < end_ray; ++id) {
      training_.rays[id] = training_.draw(id);
      const LiveRay ray = training_.start(SingleLane{}, training_.rays[id], id);
      if (ray.step < ray.walk.steps) {
        live_.push_back(ray);
      } else {
        static_cast<void>(training_.close(id, TracedRay{}, true, tally_));
      }
    }
    std::vector<TracedRay> traced(live_.size());
    std::vector<uint8_t> fits(live_.size(), 1);
    const auto absorb = [&](int ray, int step, const SamplePlace& place, int row) {
      const SampleRecord record = training_.absorb(SingleLane{}, traced[ray], ray, true,
                                                   step - live_[ray].step, place, batch_.raw(row));
      if (tally_.slots < capacity) {
        TracedSample& sample = room[tally_.slots];
        sample.record = record;
        sample.position = place.encoded;
        std::copy_n(batch_.features(row), kEncoded, sample.features);
      } else {
        fits[ray] = 0;
      }
      ++tally_.slots;
      return !training_.is_opaque(traced[ray]);
    };
    with_simd([&]<int Bytes>(Constant<Bytes>) {
      trace_rays<Bytes>(batch_, live_.data(), static_cast<int>(live_.size()), absorb);
    });
    for (size_t i = 0; i < live_.size(); ++i) {
      records_.push_back(training_.close(live_[i].id, traced[i], fits[i] != 0, tally_));
    }
    samples_ = room;
    stored_ = lesser(tally_.slots, capacity);
  }

  void backward(const FeatureGradients<float>& out, int first_slot) {
    for (int first = 0; first < stored_; first += kCpuBatch) {
      with_simd([&]<int Bytes>(Constant<Bytes>) {
        const int count = lesser(kCpuBatch, stored_ - first);
        backward_batch<Bytes>(samples_ + first, count);
        hand_over(samples_ + first, count, out, first_slot + first);
      });
    }
  }

  [[nodiscard]] int stored() const { return stored_; }

  void add_to(Tally& total, float* gradients) const {
    total.slots += tally_.slots;
    total.dropped_rays += tally_.dropped_rays;
    total.overflowed |= tally_.overflowed;
    total.loss += tally_.loss;
    total.squared_error += tally_.squared_error;
    for (size_t i = 0; i < live_.size(); ++i) {
      training_.weigh_exposure(live_[i].id, records_[i],
                               [](float* sum, float term) { *sum += term; });
    }
    for (size_t l = 0; l < weight_sums_.size(); ++l) {
      batch_.network.layers[l].unpad_into(weight_sums_[l], gradients);
    }
  }

 private:
  template <int Bytes>
  void backward_batch(const TracedSample* samples, int count) {
    float density_gradients[kCpuBatch];
    for (int i = 0; i < count; ++i) {
      const RayRecord& ray = records_[samples[i].record.ray];
      std::copy_n(samples[i].features, kEncoded, batch_.features(i));
      encode_direction(ray.direction, batch_.view_features(i));
      const RawSample gradient = training_.raw_gradient(samples[i].record, ray);
      store_vector(gradients_.back()[i], gradient.colour);
      density_gradients[i] = gradient.density;
    }
    batch_.run_through<Bytes>(kColourMiddle, count);
    for (int l = kColourOut; l >= 0; --l) {
      const auto& layer = batch_.network.layers[l];
      layer.add_gradient<Bytes>(count, batch_.values[l], gradients_[l + 1], weight_sums_[l]);
      layer.backward<Bytes>(round_up(count, kRowMultiple), gradients_[l + 1], gradients_[l]);
      if (l == kColourIn) {
        for (int i = 0; i < count; ++i) gradients_[l][i][0] += density_gradients[i];
      } else if (l != kDensityIn) {
        mask_by(count, batch_.values[l], gradients_[l]);
      }
    }
  }

  void hand_over(const TracedSample* samples, int count, const FeatureGradients<float>& out,
                 int first_slot) {
    for (int i = 0; i < count; ++i) {
      const float* gradient = gradients_[kDensityIn][i];
      store_vector(out.positions + int64_t{3} * (first_slot + i), samples[i].position);
      for (int f = 0; f < kEncoded; f += kFieldFeatures) {
        std::copy_n(gradient + f, kFieldFeatures, out.at(first_slot + i, f));
      }
      // Anything not finite upstream reaches every feature.
      if (!is_finite(gradient[0])) tally_.overflowed = 1;
    }
  }

  const Training& training_;
  CpuBatch batch_;
  std::vector<Matrix<float>> gradients_;
  std::vector<Matrix<float>> weight_sums_;
  std::vector<LiveRay> live_;
  std::vector<RayRecord> records_;
  const TracedSample* samples_ = nullptr;
  int stored_ = 0;
  Tally tally_{};
};

// Enough samples that a share's room is seldom overrun by chance.
constexpr int kMinShareSamples = 2048;

void field_gradients_cpu(Context& context, const FieldModel& model, const Training& training,
                         AdamControl* control, float* gradients) {
  const int capacity = training.settings.sample_capacity;
  const int64_t rays = training.ray_count();
  const int parts =
      clamp(lesser(capacity / kMinShareSamples, static_cast<int>(rays / 8)), 1, context.threads());
  const int room = capacity / parts;
  const CpuNetwork network(model);
  std::vector<Share> shares(parts, Share(training, network));
  auto* samples = context.scratch<TracedSample>(capacity);
  parallel_ranges(context, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) {
      shares[p].trace(static_cast<int>(rays * p / parts), static_cast<int>(rays * (p + 1) / parts),
                      samples + p * room, room);
    }
  });

  std::vector<int> first_slots{0};
  for (const Share& share : shares) first_slots.push_back(first_slots.back() + share.stored());
  const FeatureGradients<float> feature_gradients(context, capacity);
  parallel_ranges(context, parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t p = begin; p < end; ++p) shares[p].backward(feature_gradients, first_slots[p]);
  });
  feature_gradients.scatter(context, model, &first_slots.back(), gradients);

  Tally tally{};
  for (const Share& share : shares) share.add_to(tally, gradients);
  if (!std::all_of(gradients, gradients + kFieldWeights, is_finite<float>)) tally.overflowed = 1;
  training.finish(tally, *control);
}

}  // namespace

void field_gradients(Context& context, const FieldModel& model, const Photos& photos,
                     const TrainingSettings& settings, TrainingState* state, AdamControl* control,
                     TrainingRay* rays, float* gradients) {
  require(photos.count > 0 && photos.pixel_count > 0, "there are no photos to train on");
  require(photos.channels == 3 || photos.channels == 4, "pixels must have 3 or 4 channels");
  require(settings.sample_budget > 0 && settings.sample_capacity >= kTile &&
              settings.sample_capacity <= 1 << 26 && settings.max_rays > 0,
          "the sample budget and ray limit must be positive, and the capacity 16 to 2^26");
  require(settings.min_transmittance >= 0 && settings.min_transmittance < 1,
          "min_transmittance must be at least 0 and below 1");
  const Training training{Field(model), photos, settings, state, rays};
  RAYGRID_RETURN_ON_CUDA(context,
                         field_gradients_cuda(context, model, training, control, gradients));
  field_gradients_cpu(context, model, training, control, gradients);
}

}  // namespace raygrid
