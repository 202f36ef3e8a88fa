// Running sums along one feature of one node's histogram; see `Cuts` in kernels/layout.py.
#pragma once

#include <limits>
#include <vector>

#include "accumulator.h"
#include "sorting.h"

namespace jaxboost {

constexpr int64_t kTile = 8;
enum Missing { kMissingUnseen, kMissingLeft, kMissingRight };

// One feature of one node's histogram, with the bins that hold rows in the order to be summed.
struct Column {
  Lanes* cells;
  int64_t width;  // the vectors in a cell
  int32_t* bins;
  int64_t n;
  bool categorical;
  int32_t last_bin;
  const int32_t* true_bins = nullptr;  // if only occupied bins have cells: the bin of each listed one

  double At(int64_t bin, int64_t channel) const { return reinterpret_cast<const double*>(cells + bin * width)[channel]; }

  // The rows that are in no listed bin, and so can go to either side.
  double MissingRows() const { return categorical ? 0 : At(0, 0); }

  void FindBins() {
    int32_t* const found = bins;
    const Lanes* cell = cells + !categorical * width;
    int64_t count = 0;
    for (int32_t bin = !categorical, last = last_bin; bin <= last; ++bin, cell += width) {
      int64_t bits;  // a count of 0 has no bit set
      __builtin_memcpy(&bits, cell, sizeof(bits));
      found[count] = bin;
      count += bits != 0;
    }
    n = count;
  }

  // Only the child's occupied bins change its parent's sums.
  void Subtract(const Column& child) {
    const auto subtract = [cells = cells, from = child.cells, width = width](int64_t bin) {
      for (int64_t v = bin * width; v < (bin + 1) * width; ++v) cells[v].v = cells[v].v - from[v].v;
    };
    if (child.MissingRows() > 0) subtract(0);
    for (int64_t j = 0, n = child.n; j < n; ++j) subtract(child.bins[j]);
  }

  // Sorts categories by their smoothed G/C, for the output on which they differ most.
  void SortCategories(const double* smoothing, int64_t outputs) {
    thread_local std::vector<double> keys, best;
    double widest = 0;
    for (int64_t k = 0; k < outputs; ++k) {
      const int64_t g = 1 + k, c = 1 + outputs + k;
      double G = 0, C = 0, spread = 0;
      for (int64_t j = 0; j < n; ++j) G += At(bins[j], g), C += At(bins[j], c);
      const double mean = C > 0 ? G / C : 0;
      keys.resize(n);
      for (int64_t j = 0; j < n; ++j) {
        const double excess = At(bins[j], g) - mean * At(bins[j], c);
        const double ratio = excess / (std::max(At(bins[j], c), 0.0) + smoothing[k]);
        keys[j] = ratio == ratio ? ratio : 0;
        spread += excess * keys[j];
      }
      if (k == 0 || spread > widest) widest = spread, best.swap(keys);
    }
    SortByKey(best.data(), bins, n);
  }
};

// The cuts after a column's listed bins first…end − 1, which all send missing values the same way.
struct CutRange {
  const Column* column;
  Missing missing;
  int64_t first, end;
  int32_t owner;

  // Those that leave at least `min_rows` on each side.
  CutRange(const Column& c, Missing missing, double min_rows, int32_t owner)
      : column(&c), missing(missing), first(0), end(c.n), owner(owner) {
    double left = missing == kMissingLeft ? c.MissingRows() : 0;
    double right = missing == kMissingRight ? c.MissingRows() : 0;
    while (first < end && (left += c.At(c.bins[first], 0)) < min_rows) ++first;
    while (first < end && right < min_rows) right += c.At(c.bins[--end], 0);
  }

  int64_t tiles() const { return CeilDiv(end - first, kTile); }
};

// Appends a column's cuts, for each way that its missing values can go.
inline void AddCutRanges(const Column& column, double min_rows, int32_t owner,
                         std::vector<CutRange>& ranges) {
  const auto add = [&](Missing missing) {
    const CutRange range(column, missing, min_rows, owner);
    if (range.tiles()) ranges.push_back(range);
  };
  add(column.MissingRows() > 0 ? kMissingLeft : kMissingUnseen);
  if (column.MissingRows() > 0) add(kMissingRight);
}

// The arrays that cuts are written to.
struct CutList {
  double *left, *total;
  int32_t *owner, *label;
  int64_t channels, tiles;

  void Write(const CutRange& range, int64_t tile) const {
    const Column column = *range.column;
    const int64_t count = range.end - range.first, n_tiles = range.tiles();
    int32_t* labels = label + tile * kTile;
    const int32_t* listed = column.true_bins ? column.true_bins : column.bins;
    const int32_t *bins = listed + range.first, first = range.first, missing = range.missing;
    if (column.categorical) {
      for (int32_t j = 0; j < count; ++j) labels[j] = 3 * (first + j);
    } else {
      for (int64_t j = 0; j < count; ++j) labels[j] = 3 * bins[j] + missing;
      // Parting the missing values from all others must hold for values that the node lacks, too.
      if (range.end == column.n) labels[count - 1] = 3 * column.last_bin + missing;
    }
    std::fill_n(owner + tile, n_tiles, range.owner);
    for (int64_t v = 0; v < column.width; ++v) {
      WithSize<kLanes>(channels - v * kLanes, [&](auto lanes) { WriteSums<lanes>(range, tile, v); });
    }
  }

 private:
  // The running sums of the v-th vector of each cell, of which kUsed lanes are channels.
  template <int kUsed>
  void WriteSums(const CutRange& range, int64_t tile, int64_t v) const {
    const Column column = *range.column;
    const int64_t plane = tiles * kTile, n_tiles = range.tiles(), first = range.first, end = range.end;
    const auto cell = [&](int64_t j) { return column.cells[column.bins[j] * column.width + v].v; };
    double* sums = left + v * kLanes * plane + tile * kTile;
    const Lanes::Vector none = Lanes::Vector{} + std::numeric_limits<double>::quiet_NaN();
    for (int c = 0; c < kUsed; ++c) {
      auto* last_tile = reinterpret_cast<Lanes*>(sums + c * plane + (n_tiles - 1) * kTile);
      for (int i = 0; i < kTile / kLanes; ++i) last_tile[i].v = none;
    }

    Lanes::Vector run = range.missing == kMissingLeft ? column.cells[v].v : Lanes::Vector{};
    int64_t j = 0;
    for (; j < first; ++j) run += cell(j);
    for (; j + 4 <= end; j += 4, sums += 4) {  // four at a time, so that each store is a vector
      const Lanes::Vector a = run + cell(j), b = a + cell(j + 1), c = b + cell(j + 2);
      run = c + cell(j + 3);
      for (int k = 0; k < kUsed; ++k) reinterpret_cast<Lanes*>(sums + k * plane)->v = Lanes::Vector{a[k], b[k], c[k], run[k]};
    }
    for (; j < end; ++j, ++sums) {
      run += cell(j);
      for (int k = 0; k < kUsed; ++k) sums[k * plane] = run[k];
    }
    for (; j < column.n; ++j) run += cell(j);
    if (range.missing == kMissingRight) run += column.cells[v].v;
    for (int k = 0; k < kUsed; ++k) std::fill_n(total + (v * kLanes + k) * tiles + tile, n_tiles, run[k]);
  }
};

}  // namespace jaxboost
