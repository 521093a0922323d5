#include "attention/team_cpu.h"
#include "attention/window_blocks_cpu.h"
#include "attention/windows.h"

namespace raygrid {
namespace {

void validate(const Context& context, const WindowCall& call) {
  const auto [tokens, heads, dim] = call.shape;
  require(dim >= 1 && heads >= 0, "the head size must be at least 1");
  require(tokens <= INT32_MAX - 128, "window attention takes fewer than 2^31 tokens, not ", tokens);
  require(call.windows >= 0, "cu_seqlens must start with 0, but is empty");
  require((call.rotary.cosines.data == nullptr) == (call.rotary.sines.data == nullptr),
          "cos and sin go together");
  require(call.rotary.cosines.data == nullptr || dim % 2 == 0,
          "a rotary embedding needs an even head size, not ", dim);
  if (context.is_cuda()) return;
  require(attention::covers_the_tokens(call), "cu_seqlens runs from ", call.starts[0], " to ",
          call.starts[call.windows], ", but there are ", tokens, " tokens");
  for (int64_t i = 0; i < call.windows; ++i) {
    require(call.starts[i] <= call.starts[i + 1], "cu_seqlens falls from ", call.starts[i], " to ",
            call.starts[i + 1]);
  }
}

}  // namespace

void window_attention(Context& context, const WindowCall& call, Array output, Array log_totals) {
  validate(context, call);
  RAYGRID_RETURN_ON_CUDA(context, attention::run_windows_cuda(context, call, output, log_totals));
  if (output.dtype != DType::kFloat64)
    return attention::run_window_blocks(context, call, output, log_totals);
  attention::run_windows<attention::ThreadTeams>(context, call, output, log_totals);
}

void window_attention_backward(Context& context, const WindowCall& call,
                               const WindowGradients& gradients) {
  validate(context, call);
  RAYGRID_RETURN_ON_CUDA(context, attention::run_windows_backward_cuda(context, call, gradients));
  if (gradients.output.dtype != DType::kFloat64)
    return attention::run_window_blocks_backward(context, call, gradients);
  const int64_t rows = call.shape.tokens * call.shape.heads;
  const attention::OutputTimesGradient<double> product{
      call.shape, data_as<double>(gradients.output), gradients.of_output,
      context.scratch<double>(rows)};
  parallel_ranges(context, rows, 256, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) product(SingleLane{}, row);
  });
  attention::run_windows_backward<attention::ThreadTeams>(context, call, gradients, product.means);
}

}  // namespace raygrid
