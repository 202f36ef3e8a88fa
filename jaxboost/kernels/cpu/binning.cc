// Feature values to bins.
#include "threads.h"

namespace jaxboost {
namespace {

// Counts every 16th edge below each value, and then those of the 16 where it lies. Both are vector compares.
template <int kRows, class Value>
void CountInTwoSteps(const Value* value, const Value* edges, int32_t n_edges, int32_t* below) {
  constexpr int32_t kRun = 16;
  for (int32_t end = kRun; end < n_edges; end += kRun) {
    for (int r = 0; r < kRows; ++r) below[r] += edges[end - 1] < value[r];
  }
  for (int r = 0; r < kRows; ++r) below[r] = std::min(below[r] * kRun, n_edges - kRun);
  for (int r = 0; r < kRows; ++r) {
    int32_t count = 0;
#pragma GCC unroll 1
    for (int32_t j = 0; j < kRun; ++j) count += edges[below[r] + j] < value[r];
    below[r] += count;
  }
}

// With no branches, so that the rows' loads overlap.
template <int kRows, class Value>
void CountByHalving(const Value* value, const Value* edges, int32_t n_edges, int32_t* below) {
  for (int32_t left = n_edges; left > 1; left -= left / 2) {
    const int32_t half = left / 2;
    for (int r = 0; r < kRows; ++r) below[r] += -int32_t(edges[below[r] + half - 1] < value[r]) & half;
  }
  for (int r = 0; n_edges && r < kRows; ++r) below[r] += edges[below[r]] < value[r];
}

template <int kRows, class Value, class Bin>
void BinRows(const Value* x, int64_t stride, const Value* edges, int32_t n_edges, Bin* bins) {
  Value value[kRows];
  int32_t below[kRows];
  for (int r = 0; r < kRows; ++r) value[r] = x[r * stride], below[r] = 0;
  n_edges >= 16 && n_edges <= 512 ? CountInTwoSteps<kRows>(value, edges, n_edges, below)
                                  : CountByHalving<kRows>(value, edges, n_edges, below);
  for (int r = 0; r < kRows; ++r) bins[r] = value[r] == value[r] ? below[r] + 1 : 0;
}

ffi::Error Digitize(ffi::ThreadPool pool, Any x, Any edges, Ints offsets, ffi::Result<Any> out) {
  constexpr int64_t kBlock = 256, kTogether = 64;
  const int64_t n = Dim(x, 0), features = Dim(x, 1);
  const int32_t* offset = offsets.typed_data();
  WithFloats(x, [&](auto* values) {
    WithBins(*out, [&](auto* bins) {
      ParallelFor(pool, ThreadsFor(pool, 4 * n * features), CeilDiv(n, kBlock), [&](int64_t block) {
        const int64_t end = std::min(n, (block + 1) * kBlock);
        for (int64_t f = 0; f < features; ++f) {
          const auto* own = static_cast<decltype(values)>(edges.untyped_data()) + offset[f];
          const int64_t count = offset[f + 1] - offset[f];
          int64_t r = block * kBlock;
          for (; r + kTogether <= end; r += kTogether) {
            BinRows<kTogether>(values + r * features + f, features, own, count, bins + f * n + r);
          }
          for (; r < end; ++r) BinRows<1>(values + r * features + f, features, own, count, bins + f * n + r);
        }
      });
    });
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_digitize, Digitize, Threaded().Arg<Any>().Arg<Any>().Arg<Ints>().Ret<Any>());

}  // namespace jaxboost
