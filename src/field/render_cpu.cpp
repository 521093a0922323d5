#include <atomic>

#include "common/cpu.h"
#include "field/network_cpu.h"
#include "field/render.h"

namespace raygrid {
namespace {

constexpr int kPatchesPerTask = 16;

template <int Bytes, class Net>
void render_patches(CpuBatch<Net>& batch, const Rendering& rendering, int first, int end) {
  constexpr int kRays = kPatchesPerTask * Rendering::kPatch;
  LiveRay rays[kRays];
  Pixel pixels[kRays];
  int count = 0;
  for (int patch = first; patch < end; ++patch) {
    for (int i = 0; i < Rendering::kPatch; ++i) {
      if (rendering.start(batch.network.field, patch, i, rays[count])) ++count;
    }
  }
  trace_rays<Bytes>(batch, rays, count,
                    [&](int ray, int /*step*/, const SamplePlace& place, int row) {
                      return rendering.absorb(pixels[ray], place, batch.raw(row));
                    });
  for (int i = 0; i < count; ++i) rendering.finish(rays[i].id, pixels[i]);
}

template <class Net>
void render_cpu(Context& context, const CpuNetwork<Net>& network, const Rendering& rendering) {
  const int patches = rendering.patches();
  std::atomic<int> next{0};  // Parts of a picture differ too much in cost to share out beforehand.
  parallel_ranges(context, context.threads(), 1, [&](int64_t /*begin*/, int64_t /*end*/) {
    CpuBatch<Net> batch(network);
    for (int first = next.fetch_add(kPatchesPerTask); first < patches;
         first = next.fetch_add(kPatchesPerTask)) {
      with_simd([&]<int Bytes>(Constant<Bytes>) {
        render_patches<Bytes>(batch, rendering, first, lesser(first + kPatchesPerTask, patches));
      });
    }
  });
}

}  // namespace

void field_render(Context& context, const FieldModel& model, const RenderView& view,
                  const RenderTarget& target) {
  require(view.width >= 0 && view.rows >= 0 && int64_t{view.width} * view.rows <= 1 << 28,
          "one call renders at most 2^28 pixels");
  require(view.min_transmittance >= 0 && view.min_transmittance < 1,
          "min_transmittance must be at least 0 and below 1");
  const Rendering rendering{view, target};
  RAYGRID_RETURN_ON_CUDA(context, field_render_cuda(context, model, rendering));
  with_field_net(model.config,
                 [&]<class Net>(Net) { render_cpu(context, CpuNetwork<Net>(model), rendering); });
}

}  // namespace raygrid
