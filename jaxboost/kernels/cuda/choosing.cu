// Chooses among cuts that have been scored.
#include "common.cuh"

// A warp finds one node's best cut of one feature. See `best_cuts` in kernels/reference_cuts.py.
extern "C" __global__ void best_cuts(Doubles scores, Ints label, Ints span, Doubles tolerance,
                                     Array<double> best, Array<int> index) {
  const int item = FirstItem() / kWarp;
  if (item >= span.shape[0]) return;
  const int first = kTile * span(item, 0) + Lane(), end = kTile * span(item, 1);
  const double no_score = -__longlong_as_double(0x7ffll << 52);  // −∞

  double top = no_score;
#pragma unroll 8
  for (int i = first; i < end; i += kWarp) top = Max(top, scores(i / kTile, i % kTile));
  top = WarpReduce(top, [](double a, double b) { return Max(a, b); });

  // The label goes in the high bits, so the least key holds the lowest label's index.
  const double near = top - tolerance[0] * Max(top, -top);
  const u64 no_key = ~0ull << 32;
  u64 least = no_key;
#pragma unroll 8
  for (int i = first; i < end; i += kWarp) {
    const u64 key = u64(label(i / kTile, i % kTile)) << 32 | i;
    if (top > no_score && scores(i / kTile, i % kTile) >= near) least = Min(least, key);
  }
  least = WarpReduce(least, [](u64 a, u64 b) { return Min(a, b); });
  if (Lane() == 0) {
    best[item] = top;
    index[item] = int(least);
  }
}
