#include "raygrid/attention.h"
#include "runtime.h"

namespace raygrid::binding {
namespace {

const std::string kLevel =
    "Tensor q, Tensor k, Tensor v, Tensor? key_mask, Tensor? weights, Tensor? taps, "
    "Tensor? parent_probabilities, Tensor? parent_kept, "
    "int step, int heads, int keep, bool drop_kept, bool channels_last";

// One level's part of a tensor that has a row for each. A view of it might not be aligned.
ConstArray row_for(const View& all, int step, int64_t row_size) {
  if (!all.present()) return {};
  expect(step >= 0 && step < all.size(0), "step is out of range");
  const int64_t bytes = all.type() == ScalarType::Double ? 8 : 4;
  return {all.data<char>() + step * row_size * bytes, dtype_of(all.type())};
}

struct LevelArguments {
  QuadTreeLevel level;
  ScalarType real;
  int64_t queries;
  int64_t parents;

  explicit LevelArguments(Call& call) {
    const bool last = level.channels_last = call.flag("channels_last");
    const View q = call.input("q", kFloats, {kAny, kAny, kAny, kAny});
    const int64_t batches = level.batches = q.size(0);
    const int channels = narrowed(q.size(last ? 3 : 1));
    const View k = call.input("k", {q.type()},
                              {batches, last ? kAny : channels, kAny, last ? channels : kAny});
    const auto size_of = [&](const View& map) {
      return MapSize{narrowed(map.size(last ? 1 : 2)), narrowed(map.size(last ? 2 : 3))};
    };
    real = real_for(q.type());
    level.heads = call.int32("heads");
    expect(level.heads > 0 && channels % level.heads == 0, "heads must divide the channels");
    level.dim = channels / level.heads;
    level.query_size = size_of(q);
    level.key_size = size_of(k);
    level.queries = q;
    level.keys = k;
    level.values = call.input("v", {q.type()}, {batches, k.size(1), k.size(2), k.size(3)});
    level.key_mask = call.input("key_mask", {ScalarType::Bool},
                                {batches, level.key_size.height, level.key_size.width})
                         .data<bool>();
    const int64_t height = level.query_size.height;
    const int64_t width = level.query_size.width;
    queries = height * width;
    parents = ((height + 1) / 2) * ((width + 1) / 2);
    const View kept =
        call.input("parent_kept", {ScalarType::Int}, {batches, parents, level.heads, kAny, 2});
    level.parent_kept = kept.data<int32_t>();
    level.parent_keep = kept.present() ? narrowed(4 * kept.size(3)) / 4 : 0;
    level.parent_probabilities = call.input("parent_probabilities", {real},
                                            {batches, parents, level.heads, level.parent_keep});
    level.keep = call.int32("keep");
    level.drop_kept = call.flag("drop_kept");
    const int step = call.int32("step");
    level.weight = row_for(call.input("weights", {real}, {kAny}), step, 1);
    level.taps = row_for(call.input("taps", {real}, {kAny, kTaps, channels}), step,
                         int64_t{kTaps} * channels);
  }
};

void forward(Call& call) {
  const LevelArguments in(call);
  const QuadTreeLevel& l = in.level;
  quadtree_level(
      call, l,
      {call.input("parent_message", {in.real}, {l.batches, in.parents, l.heads, l.dim}),
       call.result(in.real, {l.batches, in.queries, l.heads, l.dim}),
       call.result(ScalarType::Int, {l.batches, in.queries, l.heads, l.keep, 2}).data<int32_t>(),
       call.result(in.real, {l.batches, in.queries, l.heads, l.keep})});
}
const Operator<forward> kForward("quadtree_level(Tensor? parent_message, " + kLevel +
                                 ") -> (Tensor, Tensor, Tensor)");

// The results are those of QuadTreeGradients. The parent's are empty at the coarsest level, and its
// probabilities' in variant B.
void backward(Call& call) {
  const LevelArguments in(call);
  const QuadTreeLevel& l = in.level;
  const int64_t channels = int64_t{l.heads} * l.dim;
  const int64_t tap_sums =
      l.taps.data != nullptr ? (l.batches * in.queries + kCellsATapSum - 1) / kCellsATapSum : 0;
  QuadTreeGradients gradients{
      call.input("kept", {ScalarType::Int}, {l.batches, in.queries, l.heads, l.keep, 2})
          .data<int32_t>(),
      call.input("of_message", {in.real}, {l.batches, in.queries, l.heads, l.dim}),
      call.input("of_probabilities", {in.real}, {l.batches, in.queries, l.heads, l.keep}),
      call.flag("deterministic"),
      call.result(in.real, {l.batches, l.query_size.height, l.query_size.width, channels}),
      call.result(in.real, {2, l.batches, l.key_size.height, l.key_size.width, channels}),
      call.result(in.real, {l.batches, in.parents, l.heads, l.parent_kept != nullptr ? l.dim : 0}),
      call.result(in.real, {l.batches, in.parents, l.heads,
                            l.parent_probabilities.data != nullptr ? l.parent_keep : 0}),
      call.result(in.real, {l.batches, in.parents, l.heads}),
      call.result(in.real, {tap_sums, kTaps, channels})};
  if (l.parent_kept == nullptr) gradients.of_parent_message = {};
  quadtree_level_backward(call, l, gradients);
}
const Operator<backward> kBackward(
    "quadtree_level_backward(" + kLevel +
    ", Tensor kept, Tensor of_message, Tensor? of_probabilities, bool deterministic) -> (Tensor, "
    "Tensor, Tensor, Tensor, Tensor, Tensor)");

}  // namespace
}  // namespace raygrid::binding
