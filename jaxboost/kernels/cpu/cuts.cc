// From nodes' rows to their cuts, which the split finder scores; and the best of those scores.
#include <atomic>

#include "cut_list.h"
#include "histogram.h"

namespace jaxboost {
namespace {

// Lists the cuts of one pair of siblings for one span of features, while their bins are in the cache.
struct CutLister {
  const HistogramBuilder& builder;
  const int32_t *offset, *n_bins, *slot;
  const bool *categorical, *subtract, *allowed;
  const double* smoothing;
  double min_rows;
  const Lanes* given;  // the nodes' histograms, or null if they are to be built
  Lanes* pool;
  CutList list;
  int32_t *rank, *n_categories;
  std::atomic<int64_t>& n_tiles;
  int64_t features, outputs, cells, width;

  bool Wanted(int64_t node) const {
    const bool* row = allowed + node * features;
    return slot[node] >= 0 || std::find(row, row + features, true) != row + features;
  }

  void Run(int64_t pair, const Span& features_only) const {
    // The node that is built from its rows comes first, since its sibling may need it.
    const int64_t first = 2 * pair + subtract[2 * pair], nodes[2] = {first, first ^ 1};
    int64_t span_cells = 0;
    for (int64_t j = 0; j < features_only.size; ++j) span_cells += Cells(features_only.feature[j]);
    thread_local std::vector<double> lane_storage;
    thread_local std::vector<int32_t> bin_storage;
    thread_local std::vector<CutRange> ranges;
    Lanes* spare = AlignedLanes(lane_storage, span_cells * width);
    bin_storage.resize(std::max<size_t>(bin_storage.size(), 2 * span_cells));

    Column columns[2][kSpanFeatures];
    int32_t* bins = bin_storage.data();
    for (int i = 0; i < 2; ++i) {
      const int64_t node = nodes[i];
      if (!Wanted(node) && !subtract[node ^ 1]) continue;
      const Span span = Histogram(node, features_only, spare);
      ranges.clear();
      for (int64_t j = 0; j < span.size; ++j) {
        const int32_t f = span.feature[j];
        Column& column = columns[i][j] = {span.cells[j], width, bins, 0, categorical[f], n_bins[f]};
        bins += Cells(f);
        if (subtract[node]) column.Subtract(columns[0][j]);
        column.FindBins();
        if (!allowed[node * features + f]) continue;
        if (column.categorical) RankCategories(column, node, f);
        AddCutRanges(column, min_rows, node * features + f, ranges);
      }
      int64_t tiles = 0;
      for (const CutRange& range : ranges) tiles += range.tiles();
      int64_t tile = n_tiles.fetch_add(tiles);
      if (tile + tiles > list.tiles) return;  // the handler reports it
      for (const CutRange& range : ranges) list.Write(range, tile), tile += range.tiles();
    }
  }

 private:
  int64_t Cells(int32_t f) const { return offset[f + 1] - offset[f]; }

  // The node's histogram, or its parent's if it is to be found by subtraction.
  Span Histogram(int64_t node, Span span, Lanes* spare) const {
    if (slot[node] >= 0) {
      builder.Place(span, pool + slot[node] * cells * width);
    } else {
      for (int64_t j = 0; j < span.size; ++j) span.cells[j] = spare, spare += Cells(span.feature[j]) * width;
    }
    if (subtract[node]) return span;
    if (!given) builder.Build(node, span);
    for (int64_t j = 0; given && j < span.size; ++j) {
      const int32_t f = span.feature[j];
      std::copy_n(given + (node * cells + offset[f]) * width, Cells(f) * width, span.cells[j]);
    }
    return span;
  }

  void RankCategories(Column& column, int64_t node, int32_t f) const {
    column.SortCategories(smoothing, outputs);
    int32_t* ranks = rank + node * cells + offset[f];
    std::fill_n(ranks, Cells(f), -1);
    for (int64_t j = 0; j < column.n; ++j) ranks[column.bins[j]] = j;
    n_categories[node * features + f] = column.n;
  }
};

ffi::Error ListCuts(ffi::ThreadPool threads_pool, Any by_row, Ints offsets, Ints order, Ints starts, Ints sizes, Any g,
                    Any curvature, Ints words, Doubles steps, Ints n_bins, Flags categorical, Ints slots,
                    Flags subtract, Flags allowed, Flags in_tree, Doubles min_rows, Doubles smoothing, Doubles given,
                    Doubles, ffi::Result<Doubles> pool, ffi::Result<Doubles> left, ffi::Result<Doubles> total,
                    ffi::Result<Ints> owner, ffi::Result<Ints> label, ffi::Result<Ints> n_tiles_out,
                    ffi::Result<Ints> rank, ffi::Result<Ints> n_categories) {
  const int64_t nodes = Dim(allowed, 0), n_features = Dim(allowed, 1), width = Dim(*pool, 2) / kLanes;
  const bool builds = !given.element_count();
  std::vector<int32_t> features;
  int64_t cells = 0;
  for (int32_t f = 0; f < n_features; ++f) {
    if (in_tree.typed_data()[f]) features.push_back(f), cells += n_bins.typed_data()[f];
  }
  const HistogramBuilder builder(threads_pool, {by_row, offsets, order, starts, sizes, g, curvature, words, steps},
                                 features, width, builds);
  std::atomic<int64_t> n_tiles{0};
  const CutLister lister{
      builder, offsets.typed_data(), n_bins.typed_data(), slots.typed_data(), categorical.typed_data(),
      subtract.typed_data(), allowed.typed_data(), smoothing.typed_data(), *min_rows.typed_data(),
      builds ? nullptr : reinterpret_cast<const Lanes*>(given.typed_data()),
      reinterpret_cast<Lanes*>(pool->typed_data()),
      {left->typed_data(), total->typed_data(), owner->typed_data(), label->typed_data(), Dim(*left, 0), Dim(*left, 1)},
      rank->typed_data(), n_categories->typed_data(), n_tiles, n_features, Dim(smoothing, 0), Dim(*pool, 1), width};
  std::fill_n(n_categories->typed_data(), nodes * n_features, 0);

  struct Task {
    int64_t pair, span, spans, work;
  };
  std::vector<Task> pairs, tasks;
  int64_t work = 0;
  for (int64_t node = 0; node < nodes; node += 2) {
    if (!lister.Wanted(node) && !lister.Wanted(node + 1)) continue;
    const int64_t rows = builder.Work(node) + builder.Work(node + 1);
    pairs.push_back({node / 2, 0, 0, (rows * int64_t(features.size()) + 6 * cells) * width});
    work += pairs.back().work;
  }
  const int64_t threads = ThreadsFor(threads_pool, 2 * work);
  for (const Task& pair : pairs) {
    const int64_t spans = builder.Spans(double(pair.work) / work, threads);
    for (int64_t span = 0; span < spans; ++span) tasks.push_back({pair.pair, span, spans, pair.work / spans});
  }
  std::stable_sort(tasks.begin(), tasks.end(), [](auto& a, auto& b) { return a.work > b.work; });
  ParallelFor(threads_pool, threads, tasks.size(),
              [&](int64_t i) { lister.Run(tasks[i].pair, builder.SpanOf(tasks[i].span, tasks[i].spans)); });
  *n_tiles_out->typed_data() = n_tiles;
  return n_tiles > Dim(*left, 1) ? ffi::Error::InvalidArgument("too many cuts for their list") : ffi::Error::Success();
}

// The tiles of one owner lie together, as ListCuts writes them.
ffi::Error BestCuts(Doubles all_scores, Ints owners, Ints labels, Ints n_tiles, double tolerance,
                    ffi::Result<Doubles> best, ffi::Result<Ints> best_index) {
  constexpr double kNone = -std::numeric_limits<double>::infinity();
  const int32_t *owner = owners.typed_data(), *label = labels.typed_data(), n = *n_tiles.typed_data();
  const double* score = all_scores.typed_data();
  std::fill_n(best->typed_data(), best->element_count(), kNone);
  std::fill_n(best_index->typed_data(), best_index->element_count(), 0);
  Vectorised([&] {
    const auto larger = [](Lanes::Vector a, Lanes::Vector b) { return a > b ? a : b; };
    const auto* vectors = reinterpret_cast<const Lanes*>(score);
    static_assert(kTile == 2 * kLanes);
    for (int64_t first = 0, end; first < n; first = end) {
      Lanes::Vector tops = Lanes::Vector{} + kNone;
      for (end = first; end < n && owner[end] == owner[first]; ++end) {
        tops = larger(tops, larger(vectors[2 * end].v, vectors[2 * end + 1].v));
      }
      const double top = std::max({tops[0], tops[1], tops[2], tops[3]}), least = top - tolerance * std::abs(top);
      int64_t index = -1;
      for (int64_t tile = first; tile < end && top > kNone; ++tile) {
        const Lanes::Vector own = larger(vectors[2 * tile].v, vectors[2 * tile + 1].v);
        if (std::max(std::max(own[0], own[1]), std::max(own[2], own[3])) < least) continue;
        for (int64_t i = tile * kTile; i < (tile + 1) * kTile; ++i) {
          if (score[i] >= least && (index < 0 || label[i] < label[index])) index = i;
        }
      }
      if (index >= 0) best->typed_data()[owner[first]] = top, best_index->typed_data()[owner[first]] = index;
    }
  });
  return ffi::Error::Success();
}

// Leaves the memory untouched, so that what is never used costs nothing.
ffi::Error Empty(ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_list_cuts, ListCuts,
                              ThreadedWithHistogramInputs().Arg<Ints>().Arg<Flags>().Arg<Ints>().Arg<Flags>()
                                  .Arg<Flags>().Arg<Flags>().Arg<Doubles>().Arg<Doubles>().Arg<Doubles>()
                                  .Arg<Doubles>().Ret<Doubles>().Ret<Doubles>().Ret<Doubles>().Ret<Ints>()
                                  .Ret<Ints>().Ret<Ints>().Ret<Ints>().Ret<Ints>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_best_cuts, BestCuts,
                              ffi::Ffi::Bind().Arg<Doubles>().Arg<Ints>().Arg<Ints>().Arg<Ints>()
                                  .Attr<double>("tolerance").Ret<Doubles>().Ret<Ints>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_empty, Empty, ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace jaxboost
