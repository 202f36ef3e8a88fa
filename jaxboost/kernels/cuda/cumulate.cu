// From the smaller child's histogram to both children's running sums, which the split finder scores.
#include "common.cuh"

// Grid: cells × pairs of siblings.
extern "C" __global__ void store_children(Doubles built, Ints slots, Array<double> store) {
  const int pair = blockIdx.y, own = slots[pair], sibling = slots[built.shape[0] + pair];
  for (int cell = FirstItem(); cell < built.shape[1]; cell += ItemStride()) {
    // A bin that the sibling leaves empty is zeroed, so that no rounding is left in it.
    const bool occupied = sibling >= 0 && store(sibling, cell, 0) > built(pair, cell, 0);
    for (int channel = 0; channel < built.shape[2]; ++channel) {
      const double sum = built(pair, cell, channel);
      if (sibling >= 0) store(sibling, cell, channel) = occupied ? store(sibling, cell, channel) - sum : 0;
      if (own >= 0) store(own, cell, channel) = sum;
    }
  }
}

// The feature blockIdx.x of the node blockIdx.y. A node without a slot holds zeros.
struct Column {
  Doubles store;
  int slot, first, end;

  __device__ Column(const Doubles& store, const Ints& slots, const Ints& offsets)
      : store(store), slot(slots[blockIdx.y]), first(offsets[blockIdx.x]) {
    end = blockIdx.x + 1 < gridDim.x ? offsets[blockIdx.x + 1] : store.shape[1];  // the last takes the padding
  }
  __device__ double operator()(int cell, int channel) const { return slot < 0 ? 0 : store(slot, cell, channel); }
};

// How one output's G/C differs between the levels of a column.
struct Contrast {
  int g, c;
  double smoothing, mean;

  __device__ double Excess(const Column& column, int cell) const { return column(cell, g) - mean * column(cell, c); }
  __device__ double Ratio(const Column& column, int cell) const {
    const double ratio = Excess(column, cell) / (Max(column(cell, c), 0.0) + smoothing);
    return ratio == ratio ? ratio : 0;
  }
};

template <class Term>
__device__ double SumOverCells(const Column& column, Term term) {
  double sum = 0;
  for (int cell = column.first + threadIdx.x; cell < column.end; cell += blockDim.x) sum += term(cell);
  return BlockSum(sum);
}

__device__ inline Contrast WidestContrast(const Column& column, const Doubles& smoothing) {
  Contrast best{};
  double widest = 0;
  for (int k = 0, outputs = smoothing.shape[0]; k < outputs; ++k) {
    const double G = SumOverCells(column, [&](int cell) { return column(cell, 1 + k); });
    const double C = SumOverCells(column, [&](int cell) { return column(cell, 1 + outputs + k); });
    const Contrast own{1 + k, 1 + outputs + k, smoothing[k], C > 0 ? G / C : 0};
    const double spread =
        SumOverCells(column, [&](int cell) { return own.Excess(column, cell) * own.Ratio(column, cell); });
    if (k == 0 || spread > widest) widest = spread, best = own;
  }
  return best;
}

// Sorting a node's cells by (feature, key) puts levels in order of smoothed G/C, with the empty ones last.
// Grid: features × nodes.
extern "C" __global__ void level_keys(Doubles store, Ints slots, Ints offsets, Flags categorical, Doubles smoothing,
                                      Array<int> feature, Array<double> key) {
  const Column column(store, slots, offsets);
  const bool levels = categorical[blockIdx.x];
  const Contrast contrast = levels ? WidestContrast(column, smoothing) : Contrast{};
  const double infinity = __longlong_as_double(0x7ffLL << 52);
  for (int cell = column.first + threadIdx.x; cell < column.end; cell += blockDim.x) {
    feature(blockIdx.y, cell) = blockIdx.x;
    key(blockIdx.y, cell) = !levels ? 0 : column(cell, 0) > 0 ? contrast.Ratio(column, cell) : infinity;
  }
}

// Without categorical features, `categorical`, `order` and `place` are empty.
// Grid: features × nodes × channels. A block is one warp, which is one tile.
extern "C" __global__ void running_sums(Doubles store, Ints slots, Ints offsets, Flags categorical, Ints order,
                                        Array<double> sums, Array<int> place) {
  const Column column(store, slots, offsets);
  const int node = blockIdx.y, channel = blockIdx.z;
  const bool sorted = order.shape[1];
  double before = 0;
  for (int at = column.first + Lane(); at < column.end; at += kWarp) {
    const int cell = sorted ? order(node, at) : at;
    const double value = column(cell, channel), sum = before + WarpRunningSum(value);
    sums(channel, node, at) = sum;
    before = __shfl_sync(kAllLanes, sum, kWarp - 1);
    if (sorted && channel == 0) place(node, cell) = categorical[blockIdx.x] && value > 0 ? at - column.first : -1;
  }
}
