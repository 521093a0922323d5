// Volume rendering in torch-ngp's data layouts. march/composite.h has the math.
#include "common/for_each.h"
#include "common/vec.h"
#include "march/composite.h"
#include "raygrid/torch_ngp.h"

namespace raygrid::torch_ngp {
namespace {

constexpr int kLanes = 16;

struct Span {
  int64_t pixel;  // Negative if it is out of range.
  int64_t first;
  int64_t end;  // A span that does not fit the samples is empty.
};

RAYGRID_HD Span read_span(const int32_t* row, int64_t samples, int64_t pixels) {
  const int64_t end = int64_t{row[1]} + row[2];
  return {row[0] < pixels ? row[0] : -1, row[1], row[1] >= 0 && end <= samples ? end : row[1]};
}

struct Blended {
  Passage<float> passage;
  Vec3 colour;
  float t;
  bool counts;
};

// Calls take(index, sample) in every lane, for a group of samples at a time, until the
// transmittance falls below its minimum. Returns the final transmittance, and advances `t`.
template <class Lanes, class Take>
RAYGRID_HD float blend(Lanes lanes, const Samples& in, Span span, float light, float& t,
                       const Take& take) {
  for (; span.first < span.end && !(light < in.min_transmittance); span.first += Lanes::kSize) {
    const int64_t i = span.first + lanes.rank();
    const bool present = i < span.end;
    const float optical_depth = present ? in.sigmas[i] * in.deltas[2 * i] : 0;
    const auto passage = pass_through(lanes, optical_depth, light, in.min_transmittance);
    const float at = t + running_sum(lanes, present ? in.deltas[2 * i + 1] : 0.0F);
    const bool counts = present && !passage.hidden;
    take(i, Blended{passage, counts ? load_vector(in.colours + 3 * i) : Vec3{}, at, counts});
    light = from_last(lanes, passage.after);
    t = from_last(lanes, at);
  }
  return light;
}

struct Totals {
  float opacity;
  float depth;
  Vec3 colour;

  RAYGRID_HD static Totals read(const float* opacity, const float* depth, const float* colour,
                                int64_t pixel) {
    return {opacity[pixel], depth != nullptr ? depth[pixel] : 0, load_vector(colour + 3 * pixel)};
  }

  RAYGRID_HD void write(const Pixels<float>& out, int64_t pixel) const {
    out.opacity[pixel] = opacity;
    out.depth[pixel] = depth;
    store_vector(out.colour + 3 * pixel, colour);
  }

  RAYGRID_HD void add(const Blended& sample) {
    opacity += sample.passage.weight;
    depth += sample.passage.weight * sample.t;
    colour = colour + sample.colour * sample.passage.weight;
  }

  // The dot product of this gradient with these values.
  [[nodiscard]] RAYGRID_HD float dot_with(const Totals& values) const {
    return opacity * values.opacity + depth * values.depth + dot(colour, values.colour);
  }
};

struct Forward {
  Samples in;
  const int32_t* spans;
  Pixels<float> out;

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t row) const {
    const Span span = read_span(spans + 3 * row, in.count, out.count);
    Totals own{};
    float t = 0;
    blend(lanes, in, span, 1, t, [&](int64_t /*i*/, const Blended& sample) { own.add(sample); });
    const auto sum = [&](float value) { return group_sum(lanes, value); };
    const Totals all{sum(own.opacity),
                     sum(own.depth),
                     {sum(own.colour.x), sum(own.colour.y), sum(own.colour.z)}};
    if (lanes.rank() == 0 && span.pixel >= 0) all.write(out, span.pixel);
  }
};

struct Backward {
  Samples in;
  const int32_t* spans;
  Pixels<const float> pixels;
  Pixels<const float> incoming;
  float* sigma_gradients;
  float* colour_gradients;

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t row) const {
    const Span span = read_span(spans + 3 * row, in.count, pixels.count);
    if (span.pixel < 0) return;
    const auto gradient =
        Totals::read(incoming.opacity, incoming.depth, incoming.colour, span.pixel);
    float remaining =
        gradient.dot_with(Totals::read(pixels.opacity, pixels.depth, pixels.colour, span.pixel));
    float t = 0;
    blend(lanes, in, span, 1, t, [&](int64_t i, const Blended& sample) {
      const float by_weight = gradient.dot_with({1, sample.t, sample.colour});
      const float later = remaining - running_sum(lanes, sample.passage.weight * by_weight);
      remaining = from_last(lanes, later);
      if (!sample.counts) return;
      sigma_gradients[i] =
          optical_depth_gradient(sample.passage.after, by_weight, later) * in.deltas[2 * i];
      store_vector(colour_gradients + 3 * i, gradient.colour * sample.passage.weight);
    });
  }
};

struct Advance {
  Samples in;
  int32_t* alive;
  int steps;
  float* t;
  Pixels<float> out;

  RAYGRID_HD void operator()(int64_t i) const {
    const int64_t pixel = alive[i];
    alive[i] = -1;
    if (pixel < 0 || pixel >= out.count) return;
    Span span{pixel, i * steps, i * steps};
    // A step of zero marks the ray's end.
    while (span.end < span.first + steps && in.deltas[2 * span.end] != 0) ++span.end;
    auto totals = Totals::read(out.opacity, out.depth, out.colour, pixel);
    float reached = t[pixel];
    const float light = blend(SingleLane{}, in, span, 1 - totals.opacity, reached,
                              [&](int64_t /*slot*/, const Blended& sample) { totals.add(sample); });
    totals.write(out, pixel);
    if (span.end < span.first + steps || !(light >= in.min_transmittance)) return;
    alive[i] = static_cast<int32_t>(pixel);
    t[pixel] = reached;
  }
};

}  // namespace

void composite_all(Context& context, const Samples& samples, const int32_t* spans,
                   const Pixels<float>& pixels) {
  for_each_group<kLanes>(context, pixels.count, Forward{samples, spans, pixels});
}

void composite_all_backward(Context& context, const Samples& samples, const int32_t* spans,
                            const Pixels<const float>& pixels, const Pixels<const float>& incoming,
                            float* sigma_gradients, float* colour_gradients) {
  for_each_group<kLanes>(
      context, pixels.count,
      Backward{samples, spans, pixels, incoming, sigma_gradients, colour_gradients});
}

void composite_alive(Context& context, const Samples& samples, int64_t alive_count, int32_t* alive,
                     int steps, float* t, const Pixels<float>& pixels) {
  require(steps >= 0 && alive_count * steps <= samples.count, "sigmas needs n_alive * n_step rows");
  for_each(context, alive_count, Advance{samples, alive, steps, t, pixels});
}

}  // namespace raygrid::torch_ngp
