#include "field/network.cuh"
#include "field/render.h"

namespace raygrid {
namespace {

constexpr int kThreads = 128;
constexpr int kWarps = kThreads / kWarpSize;
// Idle lanes take new rays once there are this many: sooner would scatter a warp over the picture.
constexpr int kRefillLanes = 8;
// A lane that is crossing empty space holds the others up for no more probes than this.
constexpr int kProbesPerRound = 3;

struct RayQueue {
  struct Counts {
    int length;
    int next;
  };

  LiveRay* rays;
  Counts* counts;
};

// A float16 copy that outlived the frame could be stale, so each frame rounds the table anew.
struct TableRounding {
  const float4* table;
  uint2* half_table;
  int64_t rows;

  RAYGRID_DEVICE void run() const {
#pragma unroll 4
    for (int64_t row = thread_index(); row < rows; row += thread_count()) {
      const float4 values = __ldcs(table + row);
      half_table[row] = {pack_pair<Half>(values.x, values.y), pack_pair<Half>(values.z, values.w)};
    }
  }
};

// Finishes the pixels that see nothing, and queues the rest at their first sample. Marching moves
// little memory, so it hides the rounding of the table.
__global__ void __launch_bounds__(kThreads)
    start_kernel(const __grid_constant__ Field field, const __grid_constant__ Rendering rendering,
                 RayQueue queue, TableRounding rounding) {
  rounding.run();
  const auto patch = static_cast<int>(thread_index() / Rendering::kPatch);
  LiveRay ray;
  const bool live = rendering.start(field, patch, lane_index(), ray);
  const int place = claim_places(&queue.counts->length, live);
  if (live) queue.rays[place] = ray;
}

template <class Net>
using Memory = EvaluationMemory<Net, 2, kWarps>;

// Each lane follows its own ray, and each round the warp evaluates one sample of each.
template <class Net>
__global__ void __launch_bounds__(kThreads, 4)
    render_kernel(const __grid_constant__ DeviceField network,
                  const __grid_constant__ Rendering rendering, RayQueue queue) {
  auto& memory = block_memory<Memory<Net>>();
  const PackedWeights weights = memory.weights.fill(network.weights);
  auto& samples = memory.samples[warp_index()];
  auto& row = samples.rows[lane_index()];
  const Field& field = network.field;
  const int length = queue.counts->length;
  LiveRay ray{};
  Pixel pixel;
  bool alive = false;
  bool drained = false;

  while (true) {
    const int idle = __popc(__ballot_sync(kAllLanes, !alive));
    if (drained && idle == kWarpSize) return;
    if (!drained && idle >= kRefillLanes) {
      const int place = claim_places(&queue.counts->next, !alive);
      drained = __any_sync(kAllLanes, !alive && place >= length);
      if (!alive && place < length) {
        ray = queue.rays[place];
        pixel = {};
        alive = true;
        store_view(row.view, field.direction(ray.path));
      }
    }

    bool found = false;
#pragma unroll 1
    for (int i = 0; i < kProbesPerRound && alive && !found && ray.step < ray.path.steps; ++i) {
      const int next = field.marcher.probe(ray.path, ray.step);
      found = next == ray.step;
      ray.step = next;
    }
    bool going = true;
    if (__any_sync(kAllLanes, found)) {
      const SamplePlace place = field.place(ray.path, ray.step);
      if (found) samples.encode(network, place.encoded);
      samples.template evaluate<true>(weights);
      if (found) {
        going = rendering.absorb(pixel, place, row.raw);
        ++ray.step;
      }
    }
    if (alive && (!going || ray.step >= ray.path.steps)) {
      rendering.finish(ray.id, pixel);
      alive = false;
    }
  }
}

}  // namespace

void field_render_cuda(Context& context, const FieldModel& model, const Rendering& rendering) {
  static_assert(Rendering::kPatch == kWarpSize);
  constexpr int kFewestBlocks = 1024;  // Enough to round the table at full speed.
  const TableRounding rounding{reinterpret_cast<const float4*>(model.table),
                               context.scratch<uint2>(model.table_rows), model.table_rows};
  FieldModel rounded = model;
  rounded.half_table = rounding.half_table;
  const RayQueue queue{
      context.scratch<LiveRay>(int64_t{rendering.view.width} * rendering.view.rows),
      context.scratch<RayQueue::Counts>(1)};
  const int blocks = divide_up(rendering.patches(), kWarps);
  if (blocks == 0) return;
  fill_zero(context, queue.counts, 1);
  with_field_net(model.config, [&]<class Net>(Net net) {
    const DeviceField network(context, rounded, net);
    launch(context, start_kernel, {greater(blocks, kFewestBlocks), kThreads}, network.field,
           rendering, queue, rounding);
    const auto kernel = render_kernel<Net>;
    launch(context, kernel, resident_blocks(kernel, blocks, kThreads, sizeof(Memory<Net>)), network,
           rendering, queue);
  });
}

}  // namespace raygrid
