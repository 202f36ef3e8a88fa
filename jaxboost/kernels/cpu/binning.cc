// Binning, for the predictor, for Python through ctypes, and as an XLA handler.
#include "binning.h"

#include "threads.h"

namespace jaxboost::binning {
namespace {

// Rows binned at a time, so that those of a row-major matrix stay in cache for all the features.
constexpr int64_t kBlockRows = 256;

constexpr int32_t kRun = 16;

#if defined(__x86_64__)
__attribute__((target("avx512f,popcnt"))) inline int CountInRun(const float* run, float value) {
  const __m512 values = _mm512_set1_ps(value);
  return __builtin_popcount(_mm512_cmp_ps_mask(_mm512_loadu_ps(run), values, _CMP_LT_OQ));
}

__attribute__((target("avx512f,popcnt"))) inline int CountInRun(const double* run, double value) {
  const __m512d values = _mm512_set1_pd(value);
  return __builtin_popcount(_mm512_cmp_pd_mask(_mm512_loadu_pd(run), values, _CMP_LT_OQ)) +
         __builtin_popcount(_mm512_cmp_pd_mask(_mm512_loadu_pd(run + 8), values, _CMP_LT_OQ));
}
#endif

// Counts every 16th edge below each value, and then those of the run of 16 where the value lies.
// Both steps are vector compares.
template <int kRows, class Value>
void CountInTwoSteps(const Value* value, const Value* edges, int32_t n_edges, int32_t* below) {
  for (int32_t end = kRun; end < n_edges; end += kRun) {
    for (int r = 0; r < kRows; ++r) below[r] += edges[end - 1] < value[r];
  }
  for (int r = 0; r < kRows; ++r) below[r] = std::min(below[r] * kRun, n_edges - kRun);
#if defined(__x86_64__)
  if (HasAvx512()) {  // compilers add up a vector's lanes, where counting a mask's bits is faster
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) below[r] += CountInRun(edges + below[r], value[r]);
    return;
  }
#endif
  for (int r = 0; r < kRows; ++r) {
    int32_t count = 0;
#pragma GCC unroll 1
    for (int32_t j = 0; j < kRun; ++j) count += edges[below[r] + j] < value[r];
    below[r] += count;
  }
}

// A binary search with no branches, so that the rows' loads overlap.
template <int kRows, class Value>
void CountByHalving(const Value* value, const Value* edges, int32_t n_edges, int32_t* below) {
  for (int32_t left = n_edges; left > 1; left -= left / 2) {
    const int32_t half = left / 2;
    for (int r = 0; r < kRows; ++r) {
      below[r] += -int32_t(edges[below[r] + half - 1] < value[r]) & half;
    }
  }
  for (int r = 0; n_edges && r < kRows; ++r) below[r] += edges[below[r]] < value[r];
}

template <int kRows, class Value>
void CountOneByOne(const Value* value, const Value* edges, int32_t n_edges, int32_t* below) {
  for (int32_t j = 0; j < n_edges; ++j) {
    for (int r = 0; r < kRows; ++r) below[r] += edges[j] < value[r];
  }
}

template <int kRows, class Value, class Bin>
void BinColumn(const char* x, int64_t stride, const Value* edges, int32_t n_edges, Bin* bins) {
  Value value[kRows];
  int32_t below[kRows] = {};
  typedef Value Unaligned __attribute__((aligned(1)));
  for (int r = 0; r < kRows; ++r) value[r] = *reinterpret_cast<const Unaligned*>(x + r * stride);
  if (kRows == 1 || n_edges > 512) {
    CountByHalving<kRows>(value, edges, n_edges, below);
  } else if (n_edges > 32) {
    CountInTwoSteps<kRows>(value, edges, n_edges, below);
  } else {
    CountOneByOne<kRows>(value, edges, n_edges, below);
  }
  for (int r = 0; r < kRows; ++r) bins[r] = value[r] == value[r] ? below[r] + 1 : 0;
}

template <class Value, class Bin>
void BinBlock(const Matrix& x, const Edges& edges, int64_t first, int64_t rows, Bin* by_column,
              int64_t stride) {
  constexpr int64_t kTogether = 64;
  for (int64_t f = 0; f < edges.features; ++f) {
    const Value* values = static_cast<const Value*>(edges.values) + edges.offsets[f];
    const int32_t count = edges.offsets[f + 1] - edges.offsets[f];
    const int64_t column = edges.columns ? edges.columns[f] : f;
    Bin* bins = by_column + f * stride;
    int64_t r = 0;
    for (; r + kTogether <= rows; r += kTogether) {
      BinColumn<kTogether>(x.at(first + r, column), x.row_stride, values, count, bins + r);
    }
    for (; r < rows; ++r) BinColumn<1>(x.at(first + r, column), 0, values, count, bins + r);
  }
}

ffi::Error Digitize(ffi::ThreadPool pool, Any x, Any values, Ints offsets, ffi::Result<Any> out) {
  const int64_t n = Dim(x, 0), features = Dim(x, 1);
  const int64_t bytes = ffi::ByteWidth(x.element_type());
  const Matrix matrix{static_cast<char*>(x.untyped_data()), bytes, features * bytes, bytes};
  const Edges edges{values.untyped_data(), offsets.typed_data(), nullptr, features};
  WithBins(*out, [&](auto* bins) {
    ParallelFor(pool, ThreadsFor(pool, 4 * n * features), CeilDiv(n, kBlockRows), [&](int64_t i) {
      const int64_t first = i * kBlockRows, rows = std::min(kBlockRows, n - first);
      BinRows(matrix, edges, first, rows, sizeof(*bins), bins + first, n);
    });
  });
  return ffi::Error::Success();
}

}  // namespace

// Not inlined, so that its many variants are compiled once.
__attribute__((noinline)) void BinRows(const Matrix& x, const Edges& edges, int64_t first,
                                       int64_t rows, int64_t bin_bytes, void* by_column,
                                       int64_t stride) {
  WithBinType(bin_bytes, [&](auto* type) {
    auto* bins = static_cast<decltype(type)>(by_column);
    WideVectorised([&] {
      if (x.value_bytes == 4) return BinBlock<float>(x, edges, first, rows, bins, stride);
      BinBlock<double>(x, edges, first, rows, bins, stride);
    });
  });
}

// Bins n rows by column, and by row too unless `by_row` is null. The outputs' strides are in bins.
extern "C" void jaxboost_host_digitize(const char* data, int64_t value_bytes, int64_t row_stride,
                                       int64_t column_stride, int64_t n, int64_t features,
                                       const void* values, const int32_t* offsets,
                                       int64_t bin_bytes, void* by_column, int64_t by_column_stride,
                                       void* by_row, int64_t by_row_stride) {
  const Matrix x{data, value_bytes, row_stride, column_stride};
  const Edges edges{values, offsets, nullptr, features};
  WithBinType(bin_bytes, [&](auto* type) {
    for (int64_t first = 0; first < n; first += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, n - first);
      auto* columns = static_cast<decltype(type)>(by_column) + first;
      BinRows(x, edges, first, rows, bin_bytes, columns, by_column_stride);
      for (int64_t f = 0; by_row && f < features; ++f) {
        auto* __restrict out = static_cast<decltype(type)>(by_row) + first * by_row_stride + f;
        const auto* __restrict column = columns + f * by_column_stride;
#pragma GCC unroll 4
        for (int64_t r = 0; r < rows; ++r) out[r * by_row_stride] = column[r];
      }
    }
  });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_digitize, Digitize,
                              Threaded().Arg<Any>().Arg<Any>().Arg<Ints>().Ret<Any>());

}  // namespace jaxboost::binning
