#include "common/for_each.h"
#include "common/scan.h"
#include "march/marcher.h"

namespace raygrid {
namespace {

constexpr int kLanes = 32;

struct MarchRays {
  Marcher marcher;
  MarchQuery query;

  [[nodiscard]] RAYGRID_HD RayPath path_of(int64_t ray) const {
    const Span<float> range{query.nears != nullptr ? query.nears[ray] : query.near,
                            query.fars != nullptr ? query.fars[ray] : query.far};
    return marcher.begin(load_vector(query.origins + 3 * ray),
                         load_vector(query.directions + 3 * ray), range,
                         query.jitters != nullptr ? query.jitters[ray] : 0.0F);
  }

  [[nodiscard]] RAYGRID_HD int sample_limit() const {
    return static_cast<int>(lesser<int64_t>(query.max_samples, kMaxSteps));
  }

  // Calls take(number, step) for up to `limit` samples of a ray, and returns how many there were.
  template <class Lanes, class Take>
  RAYGRID_HD int visit(Lanes lanes, const RayPath& path, int limit, const Take& take) const {
    int count = 0;
    if constexpr (Lanes::kSize == 1) {
      for (int step = 0; count < limit; ++step) {
        step = marcher.next_sample(path, step, path.steps);
        if (step >= path.steps) break;
        take(count++, step);
      }
    } else {
      constexpr int kWindows = 4;  // Independent loads in flight.
      for (int first = 0; first < path.steps && count < limit; first += kWindows * Lanes::kSize) {
        bool hits[kWindows];
        RAYGRID_UNROLL
        for (int w = 0; w < kWindows; ++w) {
          hits[w] = marcher.is_sample(path, first + w * Lanes::kSize + lanes.rank());
        }
        RAYGRID_UNROLL
        for (int w = 0; w < kWindows; ++w) {
          const uint32_t votes = lanes.ballot(hits[w]);
          const int number = count + count_bits(votes & ((1U << lanes.rank()) - 1));
          if (hits[w] && number < limit) take(number, first + w * Lanes::kSize + lanes.rank());
          count += count_bits(votes);
        }
      }
    }
    return lesser(count, limit);
  }
};

struct CountSamples : MarchRays {
  int64_t* counts;

  struct Ignore {
    RAYGRID_HD void operator()(int /*number*/, int /*step*/) const {}
  };

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t ray) const {
    const int count = visit(lanes, path_of(ray), sample_limit(), Ignore{});
    if (lanes.rank() != 0) return;
    counts[ray + 1] = count;
    if (ray == 0) counts[0] = 0;
  }
};

// The end of the last ray that fits whole.
RAYGRID_HD int64_t filled_slots(const int64_t* wanted, int64_t rays, int64_t capacity) {
  int64_t low = wanted[rays] <= capacity ? rays : 0;
  for (int64_t high = rays; low < high;) {
    const int64_t middle = (low + high + 1) / 2;
    if (wanted[middle] <= capacity) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return wanted[low];
}

struct WriteSamples : MarchRays {
  const int64_t* wanted;
  PackedSamples samples;
  bool* dropped;

  struct Write {
    const WriteSamples& job;
    const RayPath& path;
    int64_t ray;
    int64_t first;

    RAYGRID_HD void operator()(int number, int step) const {
      const Segment segment = job.marcher.segment(path, step);
      job.samples.ray_index[first + number] = ray;
      job.samples.t_start[first + number] = segment.start;
      job.samples.t_end[first + number] = segment.end;
    }
  };

  template <class Lanes>
  RAYGRID_HD void operator()(Lanes lanes, int64_t ray) const {
    const int64_t first = wanted[ray];
    const auto count = static_cast<int>(wanted[ray + 1] - first);
    const bool fits = first + count <= samples.capacity;
    const RayPath path = path_of(ray);
    // A ray that runs out of steps has lost nothing if it already has all that was asked for.
    const bool is_cut = path.steps == kMaxSteps && (count < sample_limit() || count == kMaxSteps);
    if (lanes.rank() == 0) dropped[ray] = is_cut || (count > 0 && !fits);
    if (count == 0 || !fits) return;
    const int written = visit(lanes, path, count, Write{*this, path, ray, first});
    // Rounding may give this pass fewer samples than were counted. Every slot is still written.
    for (int64_t slot = first + written + lanes.rank(); slot < first + count;
         slot += Lanes::kSize) {
      samples.ray_index[slot] = ray;
      samples.t_start[slot] = samples.t_end[slot] = path.t_last;
    }
  }
};

struct FinishSamples {
  int64_t rays;
  const int64_t* wanted;
  PackedSamples samples;

  RAYGRID_HD void operator()(int64_t i) const {
    const int64_t filled = filled_slots(wanted, rays, samples.capacity);
    if (i <= rays) samples.offsets[i] = lesser(wanted[i], filled);
    if (i >= filled && i < samples.capacity) {
      samples.ray_index[i] = greater<int64_t>(rays - 1, 0);
      samples.t_start[i] = samples.t_end[i] = 0;
    }
  }
};

}  // namespace

void march_count(Context& context, const OccupancyLayout& layout, const uint64_t* bricks,
                 const MarchQuery& query, int64_t* wanted_offsets) {
  require(query.max_samples >= 1, "max_samples must be positive, not ", query.max_samples);
  const MarchRays rays{Marcher(layout, bricks, query.stepping), query};
  if (query.rays == 0) return clear(context, wanted_offsets, 1);
  for_each_group<kLanes>(context, query.rays, CountSamples{rays, wanted_offsets});
  running_totals(context, wanted_offsets + 1, query.rays);
}

void march_write(Context& context, const OccupancyLayout& layout, const uint64_t* bricks,
                 const MarchQuery& query, const int64_t* wanted_offsets,
                 const PackedSamples& samples, bool* dropped) {
  const MarchRays rays{Marcher(layout, bricks, query.stepping), query};
  for_each_group<kLanes>(context, query.rays, WriteSamples{rays, wanted_offsets, samples, dropped});
  for_each(context, greater(query.rays + 1, samples.capacity),
           FinishSamples{query.rays, wanted_offsets, samples});
}

}  // namespace raygrid
