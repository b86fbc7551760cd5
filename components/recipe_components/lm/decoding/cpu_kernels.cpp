// The two operations that a step of decoding spends its time in, for fp32 on an x86 CPU with AVX2.
//
// Both read each weight, key or value once, from memory. The libraries first wait for it and then compute, which for
// a few dozen rows takes as long as the arithmetic. Here the next bytes are fetched while the present ones are used.

#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace {

using Index = long long;
// The compiler keeps an array of these in registers. An array of __m256 might alias, and is stored at every turn.
using Lanes = float __attribute__((vector_size(32)));
constexpr int kLanes = 8;
// So many rows of the weight, against two vectors of inputs, keep 12 of the 16 registers busy with sums.
constexpr int kTile = 6;
// The terms of a sum are taken so many at a time, so that the inputs stay in the second-level cache.
constexpr Index kDepth = 1024;
// Attention takes so many vectors of a head at a time.
constexpr int kSpan = 4;

Lanes load(const float* start) { return _mm256_loadu_ps(start); }

// Writes a tile of products to `sums`. Meanwhile it fetches some rows of the next tile, from `ahead`.
template <int kVectors>
void multiply_tile(const float* const* weights, const float* panel, Index depth, float* sums,
                   const float* const* ahead, int fetched_rows) {
  Lanes total[kTile][kVectors] = {};
  for (Index start = 0; start < depth; start += 16) {
    for (int row = 0; row < fetched_rows; ++row) _mm_prefetch(ahead[row] + start, _MM_HINT_T1);
    for (Index term = start, stop = std::min(start + 16, depth); term < stop; ++term)
#pragma GCC unroll 6
      for (int row = 0; row < kTile; ++row)
#pragma GCC unroll 2
        for (int part = 0; part < kVectors; ++part)
          total[row][part] += weights[row][term] * load(panel + (2 * term + part) * kLanes);
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTile; ++row)
#pragma GCC unroll 2
    for (int part = 0; part < kVectors; ++part) _mm256_storeu_ps(sums + (2 * row + part) * kLanes, total[row][part]);
}

float sum_of(Lanes lanes) {
  __m128 half = _mm_add_ps(_mm256_castps256_ps128(lanes), _mm256_extractf128_ps(lanes, 1));
  half = _mm_add_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_add_ss(half, _mm_movehdup_ps(half)));
}

void fetch(const float* start, Index count) {
  for (Index place = 0; place < count; place += 16) _mm_prefetch(start + place, _MM_HINT_T1);
}

// Replaces each score by its exponential, scaled so that none overflows, and returns their sum.
float exponentiate(float* scores, Index count) {
  float highest = -INFINITY, sum = 0;
#pragma omp simd reduction(max : highest)
  for (Index place = 0; place < count; ++place) highest = scores[place] > highest ? scores[place] : highest;
  for (Index place = 0; place < count; ++place) sum += scores[place] = std::exp(scores[place] - highest);
  return sum;
}

}  // namespace

// output[rows, outputs] = inputs[rows, width] times the transpose of weight[outputs, width]. All are contiguous.
extern "C" void linear(const float* inputs, const float* weight, float* output, Index rows, Index outputs, Index width,
                       int threads) {
  // Each panel is 16 rows of the inputs, transposed.
  const Index panels = (rows + 15) / 16;
  std::vector<float> packed(panels * width * 16);
  for (Index row = 0; row < rows; ++row)
    for (Index term = 0; term < width; ++term)
      packed[(row / 16 * width + term) * 16 + row % 16] = inputs[row * width + term];
#pragma omp parallel num_threads(threads)
  for (Index start = 0; start < width; start += kDepth) {
    const Index depth = std::min(kDepth, width - start);
#pragma omp for schedule(static) nowait
    for (Index first = 0; first < outputs; first += kTile) {
      const float *weights[kTile], *ahead[kTile];
      for (int row = 0; row < kTile; ++row) {
        weights[row] = weight + std::min(first + row, outputs - 1) * width + start;
        ahead[row] = weight + std::min(first + kTile + row, outputs - 1) * width + start;
      }
      for (Index panel = 0; panel < panels; ++panel) {
        float sums[kTile * 16];
        const Index count = std::min<Index>(16, rows - 16 * panel), from = kTile * panel / panels;
        (count > kLanes ? multiply_tile<2> : multiply_tile<1>)(weights, &packed[(panel * width + start) * 16], depth,
                                                               sums, ahead + from, kTile * (panel + 1) / panels - from);
        for (Index row = 0; row < count; ++row) {
          float* own = output + (16 * panel + row) * outputs + first;
          for (Index column = 0; column < std::min<Index>(kTile, outputs - first); ++column)
            own[column] = (start ? own[column] : 0) + sums[16 * column + row];
        }
      }
    }
  }
}

// Attention of `queries[rows, heads, group, size]` to those of a head's `length` keys that `mask[rows, length]` shows.
// `size` is a multiple of 32. Keys and values have the strides (row_stride, head_stride, size, 1).
extern "C" void attend(const float* queries, const float* keys, const float* values, const bool* mask, float* output,
                       Index rows, Index heads, Index group, Index length, Index size, Index row_stride,
                       Index head_stride, float scale, int threads) {
#pragma omp parallel num_threads(threads)
  {
    std::vector<float> scores(group * length);
#pragma omp for schedule(dynamic)
    for (Index job = 0; job < rows * heads; ++job) {
      const Index offset = job / heads * row_stride + job % heads * head_stride;
      const bool* shown = mask + job / heads * length;
      const Index first = std::find(shown, shown + length, true) - shown;
      for (Index token = first; token < length; ++token) {
        const float* key = keys + offset + token * size;
        fetch(keys + offset + std::min(token + 16, length - 1) * size, size);
        fetch(values + offset + token * size, size);
        for (Index member = 0; member < group; ++member) {
          const float* query = queries + (job * group + member) * size;
          Lanes total = {};
          for (Index start = 0; start < size; start += kSpan * kLanes)
#pragma GCC unroll 4
            for (int part = 0; part < kSpan; ++part)
              total += load(query + start + part * kLanes) * load(key + start + part * kLanes);
          scores[member * length + token] = shown[token] ? scale * sum_of(total) : -INFINITY;
        }
      }
      for (Index member = 0; member < group; ++member) {
        float *own = &scores[member * length], *result = output + (job * group + member) * size;
        const float sum = exponentiate(own + first, length - first);
        for (Index start = 0; start < size; start += kSpan * kLanes) {
          Lanes total[kSpan] = {};
          for (Index token = first; token < length; ++token)
#pragma GCC unroll 4
            for (int part = 0; part < kSpan; ++part)
              total[part] += own[token] * load(values + offset + token * size + start + part * kLanes);
#pragma GCC unroll 4
          for (int part = 0; part < kSpan; ++part) _mm256_storeu_ps(result + start + part * kLanes, total[part] / sum);
        }
      }
    }
  }
}
