// Whole histograms, for a mesh to add up. One device goes straight from rows to cuts, in cuts.cc.
#include "histogram.h"

#include <numeric>

namespace jaxboost {
namespace {

ffi::Error Histogram(ffi::ThreadPool pool, Any by_row, Ints offsets, Ints order, Ints starts, Ints sizes, Any g,
                     Any curvature, Ints words, Doubles steps, ffi::Result<Doubles> out) {
  const int64_t nodes = Dim(*out, 0), width = Dim(*out, 2) / kLanes, lanes = Dim(*out, 1) * width;
  std::vector<int32_t> features(Dim(by_row, 1));
  std::iota(features.begin(), features.end(), 0);
  const HistogramBuilder builder(pool, {by_row, offsets, order, starts, sizes, g, curvature, words, steps}, features,
                                 width);
  auto* histograms = reinterpret_cast<Lanes*>(out->typed_data());
  const int64_t threads = pool.num_threads(), spans = builder.Spans(1, threads);
  ParallelFor(pool, threads, nodes * spans, [&](int64_t i) {
    Lanes* histogram = histograms + i / spans * lanes;
    Span span = builder.SpanOf(i % spans, spans);
    builder.Place(span, histogram);
    builder.Build(i / spans, span);
    if (i % spans == 0) std::fill(histogram + offsets.typed_data()[features.size()] * width, histogram + lanes, Lanes{});
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_histogram, Histogram, ThreadedWithHistogramInputs().Ret<Doubles>());

}  // namespace jaxboost
