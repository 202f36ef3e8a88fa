// From the smaller child's histogram to both children's running sums, which the split finder scores.
#include <cstring>
#include <vector>

#include "threads.h"

namespace jaxboost {
namespace {

// One feature of one node.
struct Column {
  const double* histogram;  // [bins, width]
  int64_t bins, width, channels;
  double* sums;  // the first channel's running sums; each later channel is `plane` further on
  int64_t plane;

  const double* operator[](int64_t bin) const { return histogram + bin * width; }
};

// A bin with no rows left is zeroed, so that no rounding is left in it.
Lanes Difference(const Lanes& parent, const Lanes& child, bool any) {
  typedef int64_t Bits __attribute__((vector_size(sizeof(Lanes))));
  return {Lanes::Vector(Bits(parent.v - child.v) & -int64_t(any))};
}

void RunInBinOrder(const Column column) {
  for (int64_t c = 0; c < column.channels; ++c) {
    double sum = 0;
    for (int64_t bin = 0; bin < column.bins; ++bin) column.sums[c * column.plane + bin] = sum += column[bin][c];
  }
}

// Subtracts, stores and runs in one pass, for one output's three channels. It takes four bins at a time,
// so that each channel's store is a vector. `kept` is null if the store will not be read again.
void RunBothInBinOrder(const Lanes* child, Lanes* parent, Lanes* kept, int64_t bins, double* const (&sums)[2],
                       int64_t plane) {
  Lanes::Vector run[2][4] = {};
  for (int64_t bin = 0; bin < bins; bin += 4) {
    for (int j = 0; j < 4; ++j) {
      const Lanes own = child[bin + j], sibling = Difference(parent[bin + j], own, parent[bin + j].v[0] > own.v[0]);
      if (kept) kept[bin + j] = own, parent[bin + j] = sibling;
      run[0][j] = run[0][(j + 3) % 4] + own.v, run[1][j] = run[1][(j + 3) % 4] + sibling.v;
    }
    for (int node = 0; node < 2; ++node) {
      const auto& [a, b, c, d] = run[node];
      for (int k = 0; k < 3; ++k) {
        reinterpret_cast<Lanes*>(sums[node] + k * plane + bin)->v = Lanes::Vector{a[k], b[k], c[k], d[k]};
      }
    }
  }
}

// Levels run in order of their smoothed G/C, for the output on which they differ most.
void RunInLevelOrder(const Column column, const double* smoothing, int64_t outputs, int32_t* place) {
  std::vector<std::pair<double, int32_t>> levels, best;
  double widest = -1;
  for (int64_t k = 0; k < outputs; ++k) {
    const int64_t g = 1 + k, c = 1 + outputs + k;
    double G = 0, C = 0, spread = 0;
    for (int64_t bin = 0; bin < column.bins; ++bin) G += column[bin][g], C += column[bin][c];
    const double mean = C > 0 ? G / C : 0;
    levels.clear();
    for (int64_t bin = 0; bin < column.bins; ++bin) {
      if (column[bin][0] == 0) continue;
      const double excess = column[bin][g] - mean * column[bin][c];
      const double ratio = excess / (std::max(column[bin][c], 0.0) + smoothing[k]);
      levels.emplace_back(ratio == ratio ? ratio : 0, bin);
      spread += excess * levels.back().first;
    }
    if (k == 0 || spread > widest) widest = spread, best.swap(levels);
  }
  std::sort(best.begin(), best.end());
  const int64_t seen = best.size();
  for (int64_t i = 0; i < seen; ++i) place[best[i].second] = i;
  for (int64_t c = 0; c < column.channels; ++c) {
    double sum = 0, *sums = column.sums + c * column.plane;
    for (int64_t i = 0; i < seen; ++i) sums[i] = sum += column[best[i].second][c];
    std::fill(sums + seen, sums + column.bins, sum);
  }
}

void Subtract(Lanes* parent, const Lanes* child, int64_t bins, int64_t width) {
  for (int64_t bin = 0; bin < bins; ++bin, parent += width, child += width) {
    const bool any = parent->v[0] > child->v[0];
    for (int64_t v = 0; v < width; ++v) parent[v] = Difference(parent[v], child[v], any);
  }
}

ffi::Error Cumulate(ffi::ThreadPool pool, Doubles, Doubles built, Ints slots, Ints offsets, Flags categorical,
                    Doubles smoothing, Flags last, ffi::Result<Doubles> store, ffi::Result<Doubles> sums,
                    ffi::Result<Ints> places) {
  const int64_t pairs = Dim(built, 0), cells = Dim(built, 1), width = Dim(built, 2);
  const int64_t features = Dim(categorical, 0), channels = Dim(*sums, 0), plane = 2 * pairs * cells;
  const int32_t *slot = slots.typed_data(), *offset = offsets.typed_data();
  const int64_t threads = ThreadsFor(pool, plane * width), spans = std::min(features, threads);

  ParallelFor(pool, threads, pairs * spans, [&](int64_t task) {
    const int64_t pair = task / spans, span = task % spans;
    for (int64_t f = features * span / spans; f < features * (span + 1) / spans; ++f) {
      // The last feature takes the padding too.
      const int64_t first = offset[f], bins = (f + 1 < features ? offset[f + 1] : cells) - first;
      const double* child = built.typed_data() + (pair * cells + first) * width;
      if (channels == 3 && !categorical.typed_data()[f] && slot[pair] >= 0 && slot[pairs + pair] >= 0) {
        Lanes* slots = reinterpret_cast<Lanes*>(store->typed_data()) + first;
        double* running = sums->typed_data() + pair * cells + first;
        RunBothInBinOrder(reinterpret_cast<const Lanes*>(child), slots + slot[pairs + pair] * cells,
                          last.typed_data()[pair] ? nullptr : slots + slot[pair] * cells, bins,
                          {running, running + pairs * cells}, plane);
        for (int64_t node = pair; places->element_count() && node < 2 * pairs; node += pairs) {
          std::fill_n(places->typed_data() + node * cells + first, bins, -1);
        }
        continue;
      }
      for (const int64_t node : {pair, pairs + pair}) {
        double* running = sums->typed_data() + node * cells + first;
        int32_t* place = places->element_count() ? places->typed_data() + node * cells + first : nullptr;
        if (place) std::fill_n(place, bins, -1);
        if (slot[node] < 0) {
          for (int64_t c = 0; c < channels; ++c) std::fill_n(running + c * plane, bins, 0.0);
          continue;
        }
        double* kept = store->typed_data() + (slot[node] * cells + first) * width;
        if (node == pair) {
          std::memcpy(kept, child, bins * width * sizeof(double));
        } else {
          Subtract(reinterpret_cast<Lanes*>(kept), reinterpret_cast<const Lanes*>(child), bins, width / kLanes);
        }
        const Column column{kept, bins, width, channels, running, plane};
        if (categorical.typed_data()[f]) {
          RunInLevelOrder(column, smoothing.typed_data(), Dim(smoothing, 0), place);
        } else {
          RunInBinOrder(column);
        }
      }
    }
  });
  return ffi::Error::Success();
}

// Leaves the memory untouched: a slot is always written before it is read, and most are never used.
ffi::Error NewStore(Any, ffi::Result<Doubles>) { return ffi::Error::Success(); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_new_store, NewStore, ffi::Ffi::Bind().Arg<Any>().Ret<Doubles>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_cumulate, Cumulate,
                              Threaded().Arg<Doubles>().Arg<Doubles>().Arg<Ints>().Arg<Ints>().Arg<Flags>()
                                  .Arg<Doubles>().Arg<Flags>().Ret<Doubles>().Ret<Doubles>().Ret<Ints>());

}  // namespace jaxboost
