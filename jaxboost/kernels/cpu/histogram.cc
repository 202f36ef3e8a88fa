// Sums of the rows' statistics by bin, in double precision. A node's rows are cut into chunks by its
// size alone and the chunks are added in order, so the bits do not depend on the threads.
#include <vector>

#include "accumulator.h"
#include "threads.h"

namespace jaxboost {
namespace {

constexpr int64_t kChunkRows = 32'768;

ffi::Error Histogram(ffi::ThreadPool pool, Any by_row, Ints offsets, Ints order, Ints starts, Ints counts, Any g,
                     Any curvature, Ints words, Doubles steps, ffi::Result<Doubles> out) {
  const int64_t n = Dim(by_row, 0), features = Dim(by_row, 1), nodes = Dim(*out, 0);
  const int64_t width = Dim(*out, 2) / kLanes, size = Dim(*out, 1) * width;
  const int32_t *offset = offsets.typed_data(), *count = counts.typed_data();
  auto* histograms = reinterpret_cast<Lanes*>(out->typed_data());

  // A node's first chunk goes to the result and each later one to a spare histogram.
  const int64_t most_chunks = std::clamp<int64_t>((1 << 18) / size, 1, 32);
  const auto chunks = [&](int64_t node) {
    return std::min(count[node] < kChunkRows / 4 ? 1 : 2 * CeilDiv(count[node], 2 * kChunkRows), most_chunks);
  };
  int64_t rows = 0, spares = 0;
  for (int64_t node = 0; node < nodes; ++node) rows += count[node], spares += chunks(node) - 1;
  thread_local std::vector<double> storage;
  Lanes* spare = AlignedLanes(storage, spares * size);

  // Cutting by features changes no sum, so it may follow the threads: no patch outweighs a thread's share.
  const int64_t threads = ThreadsFor(pool, rows * features * width), groups = CeilDiv(features, kGroup);
  std::vector<Patch> patches;
  struct Merge {
    Lanes *result, *part;
  };
  std::vector<Merge> merges;
  for (int64_t node = 0; node < nodes; ++node) {
    Lanes* result = histograms + node * size;
    std::fill(result + offset[features] * width, result + size, Lanes{});
    for (int64_t chunk = 0; chunk < chunks(node); ++chunk) {
      const int64_t first = count[node] * chunk / chunks(node), end = count[node] * (chunk + 1) / chunks(node);
      const int64_t shares = CeilDiv((end - first) * threads * 4, 5 * rows + 1);
      const int64_t spans = std::min(groups, std::max(CeilDiv(features, kSpanFeatures), shares));
      Lanes* target = chunk ? spare + merges.size() * size : result;
      if (chunk) merges.push_back({result, target});
      for (int64_t span = 0; span < spans; ++span) {
        patches.push_back({order.typed_data() + starts.typed_data()[node] + first, end - first,
                           groups * span / spans * kGroup, std::min(features, groups * (span + 1) / spans * kGroup),
                           target});
      }
    }
  }
  std::stable_sort(patches.begin(), patches.end(), [](auto& a, auto& b) { return a.n_rows > b.n_rows; });

  WithBins(by_row, [&](auto* bins) {
    WithFloats(g, [&](auto* gradient) {
      using Value = std::remove_pointer_t<decltype(gradient)>;
      const Accumulator<std::remove_pointer_t<decltype(bins)>, Value> accumulator{
          bins, offset, gradient, curvature.typed_data<Value>(),
          steps.typed_data()[0] > 0 ? words.typed_data() : nullptr,
          steps.typed_data()[0], steps.typed_data()[1], n, features, Dim(g, 0), Dim(curvature, 0), width};
      ParallelFor(pool, threads, patches.size(), [&](int64_t i) { accumulator.Add(patches[i]); });
    });
  });

  const int64_t used = offset[features] * width, slices = ThreadsFor(pool, spares * used);
  ParallelFor(pool, slices, slices, [&](int64_t slice) {
    const int64_t first = used * slice / slices, end = used * (slice + 1) / slices;
    for (const auto& [result, part] : merges) {
      for (int64_t i = first; i < end; ++i) result[i] += part[i];
    }
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_histogram, Histogram,
                              Threaded().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Any>()
                                  .Arg<Any>().Arg<Ints>().Arg<Doubles>().Ret<Doubles>());

}  // namespace jaxboost
