// Sums of the rows' values by bin, in double precision. A large node's rows are cut into chunks by
// its size alone, and the chunks are added in order, so the bits do not depend on the threads.
#pragma once

#include <functional>
#include <vector>

#include "accumulator.h"
#include "threads.h"

namespace jaxboost {

// See `Bins`, `NodeRows` and `RowValues` in kernels/layout.py.
struct HistogramInputs {
  Any by_row;
  Ints offsets, order, starts, sizes;
  Any g, curvature;
  Ints words;
  Doubles steps;
};

inline auto ThreadedWithHistogramInputs() {
  return Threaded().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Any>().Arg<Any>().Arg<Ints>()
      .Arg<Doubles>();
}

// Builds nodes' histograms a span of features at a time, so that the caller can use each span while
// it is in the cache. The chunks of large nodes are summed beforehand.
class HistogramBuilder {
 public:
  HistogramBuilder(ffi::ThreadPool& pool, const HistogramInputs& in, std::vector<int32_t> features, int64_t width,
                   bool builds = true)
      : offset_(in.offsets.typed_data()),
        order_(in.order.typed_data()),
        start_(in.starts.typed_data()),
        size_(in.sizes.typed_data()),
        features_(std::move(features)),
        width_(width),
        lanes_(offset_[Dim(in.by_row, 1)] * width) {
    WithBins(in.by_row, [&](auto* bins) {
      WithFloats(in.g, [&](auto* g) {
        using Value = std::remove_pointer_t<decltype(g)>;
        const double* step = in.steps.typed_data();
        const Accumulator<std::remove_pointer_t<decltype(bins)>, Value> accumulator{
            bins, offset_, g, in.curvature.typed_data<Value>(), step[0] > 0 ? in.words.typed_data() : nullptr,
            step[0], step[1], Dim(in.by_row, 0), Dim(in.by_row, 1), Dim(in.g, 0), Dim(in.curvature, 0), width};
        sum_ = [accumulator](const int32_t* rows, int64_t n_rows, const Span& span) {
          Vectorised([&] { accumulator.Sum(rows, n_rows, span); });
        };
      });
    });
    first_chunk_.assign(Dim(in.starts, 0) + 1, 0);
    if (builds) SumChunks(pool, Dim(in.starts, 0), Dim(in.by_row, 0));
  }

  // How many spans to cut the features into, for a task that is `share` of the work of `threads`.
  // Cutting by features changes no sum, so it may follow the threads.
  int64_t Spans(double share, int64_t threads) const {
    const int64_t n = features_.size(), wanted = threads > 1 ? 0.8 * share * threads + 1 : 1;
    return std::min(CeilDiv(n, kGroup), std::max(CeilDiv(n, kSpanFeatures), wanted));
  }

  // The i-th of so many spans, with no cells yet.
  Span SpanOf(int64_t i, int64_t spans) const {
    const int64_t n = features_.size(), groups = CeilDiv(n, kGroup), first = groups * i / spans * kGroup;
    return {features_.data() + first, std::min(n, groups * (i + 1) / spans * kGroup) - first, {}};
  }

  // Points a span at its place in a whole histogram.
  void Place(Span& span, Lanes* histogram) const {
    for (int64_t j = 0; j < span.size; ++j) span.cells[j] = histogram + offset_[span.feature[j]] * width_;
  }

  // The additions that are left for `Build` to make, for each feature.
  int64_t Work(int64_t node) const { return Chunks(node) ? 0 : size_[node]; }

  void Build(int64_t node, const Span& span) const {
    if (!Chunks(node)) return sum_(order_ + start_[node], size_[node], span);
    for (int64_t j = 0; j < span.size; ++j) {
      const int64_t first = offset_[span.feature[j]] * width_, n = offset_[span.feature[j] + 1] * width_ - first;
      const Lanes* part = chunks_ + first_chunk_[node] * lanes_ + first;
      Lanes* cells = span.cells[j];
      std::copy_n(part, n, cells);
      for (int64_t chunk = 1; chunk < Chunks(node); ++chunk) {
        for (int64_t i = 0; i < n; ++i) cells[i] += part[chunk * lanes_ + i];
      }
    }
  }

 private:
  static constexpr int64_t kMinChunked = 8192, kChunkRows = 32'768, kMaxChunks = 32;

  int64_t Chunks(int64_t node) const { return first_chunk_[node + 1] - first_chunk_[node]; }

  void SumChunks(ffi::ThreadPool& pool, int64_t nodes, int64_t n) {
    // A wide table has spans enough for every thread, and large histograms to merge.
    const int64_t max_chunks = std::min(kMaxChunks, (1 << 18) / lanes_);
    const int64_t chunk_rows = std::max(kChunkRows, n / kMaxChunks);
    int64_t rows = 0;
    for (int64_t node = 0; node < nodes; ++node) {
      const bool chunked = size_[node] >= kMinChunked && max_chunks > 2;
      const int64_t chunks = chunked * std::min(2 * CeilDiv(size_[node], 2 * chunk_rows), max_chunks);
      first_chunk_[node + 1] = first_chunk_[node] + chunks;
      rows += chunked * size_[node];
    }
    if (!rows) return;
    thread_local std::vector<double> storage;
    chunks_ = AlignedLanes(storage, first_chunk_[nodes] * lanes_);

    struct Task {
      const int32_t* rows;
      int64_t n_rows, chunk, span, spans;
    };
    std::vector<Task> tasks;
    const int64_t threads = ThreadsFor(pool, rows * features_.size() * width_);
    for (int64_t node = 0; node < nodes; ++node) {
      for (int64_t chunk = 0, chunks = Chunks(node); chunk < chunks; ++chunk) {
        const int64_t first = size_[node] * chunk / chunks, end = size_[node] * (chunk + 1) / chunks;
        for (int64_t span = 0, spans = Spans(double(end - first) / rows, threads); span < spans; ++span) {
          tasks.push_back({order_ + start_[node] + first, end - first, first_chunk_[node] + chunk, span, spans});
        }
      }
    }
    std::stable_sort(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.n_rows > b.n_rows; });
    ParallelFor(pool, threads, tasks.size(), [&](int64_t i) {
      Span span = SpanOf(tasks[i].span, tasks[i].spans);
      Place(span, chunks_ + tasks[i].chunk * lanes_);
      sum_(tasks[i].rows, tasks[i].n_rows, span);
    });
  }

  const int32_t *offset_, *order_, *start_, *size_;
  std::vector<int32_t> features_;
  int64_t width_, lanes_;  // in a cell, and in a whole histogram
  std::function<void(const int32_t*, int64_t, const Span&)> sum_;
  std::vector<int64_t> first_chunk_;
  Lanes* chunks_ = nullptr;
};

}  // namespace jaxboost
