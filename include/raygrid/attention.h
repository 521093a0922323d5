// Sparse attention over image grids: windows, indexed rows, and the levels of Tang et al.,
// "QuadTree Attention for Vision Transformers" (2022). "Real" is float64 for float64 data, and
// float32 for the other three types.
#pragma once

#include "raygrid/context.h"

namespace raygrid {

// Each row of `grids`, which is on the host, is frames, height and width in patches. Cells of
// merge x merge patches are numbered by frame, row and column, and tiled by windows of cells.
struct WindowGrids {
  const int64_t* grids = nullptr;
  int64_t count = 0;
  int merge = 2;
  int window = 4;
  int tokens_a_cell = 4;
  bool whole_cells = true;  // Whether to reject a side with patches left over, or ignore those.
};

struct WindowCounts {
  int64_t cells = 0;
  int64_t windows = 0;
  int64_t frames = 0;
};

struct WindowOrder {
  int64_t* index = nullptr;          // [cells]: window by window
  int32_t* window_starts = nullptr;  // [windows + 1], in tokens
  // These three are given together or not at all.
  int64_t* inverse = nullptr;       // [cells]
  int32_t* frame_starts = nullptr;  // [frames + 1], in tokens
  int64_t* positions = nullptr;     // [cells, merge^2, 2]: patch row and column, in window order
};

WindowCounts count_windows(const WindowGrids& grids);
void window_index(Context& context, const WindowGrids& grids, const WindowOrder& order);

// [tokens, heads, dim]. The strides are those of a contiguous array, or multiples of 8.
struct HeadRows {
  ConstArray values;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

struct HeadShape {
  int64_t tokens = 0;
  int heads = 0;
  int dim = 0;
};

// Real [tokens, dim]. Channels d and d + dim / 2 are rotated as a pair.
struct Rotary {
  ConstArray cosines;
  ConstArray sines;
};

// Without angles, a copy. The result is contiguous, and of the input's type or, if either is 16
// bits wide, float32. `transposed` gives the backward pass.
void rotate(Context& context, HeadShape shape, HeadRows input, Rotary rotary, bool transposed,
            Array result);

struct WindowCall {
  HeadShape shape;
  HeadRows queries;
  HeadRows keys;
  HeadRows values;
  // [windows + 1], rising from 0 to the tokens. On CUDA, any others make every result NaN.
  const int32_t* starts = nullptr;
  int64_t windows = 0;
  Rotary rotary;  // Optional.
  double scale = 1;
};

// `log_totals` is Real [heads, tokens], for the backward pass.
void window_attention(Context& context, const WindowCall& call, Array output, Array log_totals);

struct WindowGradients {
  ConstArray output;  // These two as the forward pass gave them.
  ConstArray log_totals;
  HeadRows of_output;
  Array of_queries;  // Contiguous.
  Array of_keys;
  Array of_values;
};

void window_attention_backward(Context& context, const WindowCall& call,
                               const WindowGradients& gradients);

// Three products between vectors [B, N, F, H, D], scores [B, N, F, K, H] and a table [B, M, H, D],
// through an index [B, N, 1 or F, K, H]. Each one's gradients are the other two.
// An index outside the table throws on the CPU. On CUDA it reads as NaN, and is never written to.
struct IndexedCall {
  int64_t batches = 0;
  int64_t positions = 0;
  int siblings = 0;
  int candidates = 0;
  int heads = 0;
  int dim = 0;
  int table_rows = 0;
  const void* index = nullptr;
  bool wide_index = false;    // int64, or else int32
  bool shared_index = false;  // One list for all the siblings.
};

void indexed_dots(Context& context, const IndexedCall& call, ConstArray vectors, ConstArray table,
                  Array scores);
void indexed_gather(Context& context, const IndexedCall& call, ConstArray scores, ConstArray table,
                    Array vectors);
// `table` is Real, and is overwritten.
void indexed_scatter(Context& context, const IndexedCall& call, ConstArray scores,
                     ConstArray vectors, bool deterministic, Array table);

struct MapSize {
  int height = 0;
  int width = 0;
};

// One level. Above it, maps have half the size, rounded up. The arrays that are not marked are
// Real.
struct QuadTreeLevel {
  int64_t batches = 0;
  int heads = 0;
  int dim = 0;
  MapSize query_size;
  MapSize key_size;
  // Of any one type, [B, heads * dim, height, width]; or Real, with the channels last.
  ConstArray queries;
  ConstArray keys;
  ConstArray values;
  bool channels_last = false;
  const bool* key_mask = nullptr;  // [B, height, width], optional

  // From the level above. Without them, every key is a candidate.
  const int32_t* parent_kept = nullptr;  // [B, parents, heads, parent_keep, 2]
  int parent_keep = 0;
  // Present in variant A, where a kept key's probability is divided among its four children.
  ConstArray parent_probabilities;  // [B, parents, heads, parent_keep]

  int keep = 0;
  bool drop_kept = false;  // Leaves the kept keys out of the message.
  ConstArray weight;       // One number that scales the message, optional.
  // Optional, if the maps are of one size: [10, heads * dim], a depthwise 3 x 3 kernel and then its
  // bias. The convolution of the values that are not masked is added to the message.
  ConstArray taps;
};

struct QuadTreeResults {
  ConstArray parent_message;  // Optional: added to each child's.
  Array message;              // [B, queries, heads, dim]
  int32_t* kept = nullptr;    // [B, queries, heads, keep, 2]: key and place as a candidate, or -1
  Array probabilities;        // [B, queries, heads, keep]
};

void quadtree_level(Context& context, const QuadTreeLevel& level, const QuadTreeResults& results);

struct QuadTreeGradients {
  const int32_t* kept = nullptr;
  ConstArray of_message;
  ConstArray of_probabilities;  // Optional.
  bool deterministic = false;

  Array of_queries;          // With the channels last, as are the next.
  Array of_keys_and_values;  // [2, ...]
  Array of_parent_message;   // These two are present if the inputs are.
  Array of_parent_probabilities;
  Array of_weight;  // [B, blocks of 2 x 2 queries, heads], to be summed
  Array of_taps;    // [B * queries / kCellsATapSum rounded up, 10, heads * dim], likewise
};

constexpr int kTaps = 10;
constexpr int kCellsATapSum = 64;

void quadtree_level_backward(Context& context, const QuadTreeLevel& level,
                             const QuadTreeGradients& gradients);

}  // namespace raygrid
