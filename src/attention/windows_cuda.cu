#include "attention/team_cuda.cuh"
#include "attention/windows.h"
#include "common/for_each.h"

namespace raygrid::attention {
namespace {

constexpr int kCheckThreads = 1024;

// One block copies the starts, and makes the first -1 if any falls.
__global__ void __launch_bounds__(kCheckThreads)
    check_starts_kernel(const int32_t* __restrict__ starts, int64_t windows,
                        int32_t* __restrict__ checked) {
  bool rising = true;
  for (int64_t i = threadIdx.x; i < windows; i += kCheckThreads) {
    rising &= starts[i] <= starts[i + 1];
    checked[i + 1] = starts[i + 1];
  }
  rising = __syncthreads_and(static_cast<int>(rising)) != 0;
  if (threadIdx.x == 0) checked[0] = rising ? starts[0] : -1;
}

WindowCall with_checked_starts(Context& context, WindowCall call) {
  if (call.windows <= kFewWindows) return call;
  auto* checked = context.scratch<int32_t>(call.windows + 1);
  launch(context, check_starts_kernel, {1, kCheckThreads}, call.starts, call.windows, checked);
  call.starts = checked;
  return call;
}

}  // namespace

void run_windows_cuda(Context& context, const WindowCall& call, Array output, Array log_totals) {
  const WindowCall checked = with_checked_starts(context, call);
  if (!try_tiled_windows(context, checked, output, log_totals))
    run_windows<WarpTeams>(context, checked, output, log_totals);
}

void run_windows_backward_cuda(Context& context, const WindowCall& call,
                               const WindowGradients& gradients) {
  const WindowCall checked = with_checked_starts(context, call);
  with_scalar(gradients.output.dtype, [&]<class T>(T /*scalar*/) {
    const int64_t rows = call.shape.tokens * call.shape.heads;
    auto* means = context.scratch<RealOf<T>>(rows);
    for_each_group<16>(context, rows,
                       OutputTimesGradient<T>{call.shape, data_as<T>(gradients.output),
                                              gradients.of_output, means});
    if (!try_tiled_windows_backward(context, checked, gradients, means))
      run_windows_backward<WarpTeams>(context, checked, gradients, means);
  });
}

}  // namespace raygrid::attention
