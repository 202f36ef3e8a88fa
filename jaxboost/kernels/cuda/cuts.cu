// From histograms [nodes, cells, lanes] to the cuts of numeric features.
//
// The cuts are listed by node, then by feature, then by the `kSides` sides that missing values can
// go to, which the compiler is given. Every cell has a place, which holds NaN if it is no cut.
#include "common.cuh"

// See kernels/layout.py.
enum { kMissingUnseen, kMissingLeft, kMissingRight };

// One channel of a feature's histogram, of which each thread of a block has a stretch of bins.
struct RunningSum {
  double missing;  // bin 0, which the other two leave out
  double before;   // this thread's stretch
  double present;  // in all the stretches

  template <class Channel>
  __device__ RunningSum(Channel of_bin, int first_bin, int end_bin) : missing(of_bin(0)) {
    double own = 0;
    for (int bin = Max(first_bin, 1); bin < end_bin; ++bin) own += of_bin(bin);
    const double through = WarpRunningSum(own), in_warp = __shfl_up_sync(kAllLanes, through, 1);
    const Sums<double> warps = SumOverWarps(through);
    before = warps.before + (Lane() ? in_warp : 0);
    present = warps.all;
  }
};

// A block lists one node's cuts of one feature, and keeps its histogram if the node has a slot.
// After the count, `built` holds multiples of each channel's unit. It is read only for nodes that
// have a size. Grid: features × nodes.
extern "C" __global__ void __launch_bounds__(kResidentThreads)
    list_cuts(Values built, Doubles unit, Ints size, Ints offsets, Ints n_bins, Ints slot,
              Flags subtract, Flags allowed, Doubles min_rows, Array<double> pool,
              Array<double> left, Array<double> total, Array<int> owner, Array<int> label,
              Array<int> n_tiles, Array<int> span) {
  const int feature = blockIdx.x, features = gridDim.x, node = blockIdx.y, own_slot = slot[node];
  const int item = node * features + feature, channels = left.shape[0];
  const int first_cell = offsets[feature], bins = offsets[feature + 1] - first_cell;
  const int stretch = CeilDiv(bins, blockDim.x);
  const int first_bin = threadIdx.x * stretch, end_bin = Min(first_bin + stretch, bins);
  const bool is_allowed = allowed(node, feature), subtracts = subtract[node];

  const int tiles = bins / kTile, node_tiles = kSides * (offsets[features] / kTile);
  const int first_tile = node * node_tiles + kSides * (first_cell / kTile);
  if (threadIdx.x == 0) {
    span(item, 0) = first_tile;
    span(item, 1) = first_tile + (is_allowed ? kSides * tiles : 0);
    if (item == 0) n_tiles[0] = gridDim.y * node_tiles;
  }
  for (int i = threadIdx.x; i < kSides * tiles; i += blockDim.x) owner[first_tile + i] = item;

  const int source = subtracts ? node ^ 1 : node;
  const bool has_rows = size[source] > 0;
  const auto sum_in = [&](int bin, int channel) -> double {
    const int cell = first_cell + bin;
    const double scale = channel ? unit[channel - 1] : 1;
    const double sum = has_rows ? built(source, cell, channel) * scale : 0;
    if (!subtracts) return sum;
    const double difference = pool(own_slot, cell, channel) - sum;
    const bool is_empty = pool(own_slot, cell, 0) <= (has_rows ? built(source, cell, 0) : 0);
    return is_empty ? 0 : difference;
  };

  if (is_allowed) {
    const RunningSum rows([&](int bin) { return sum_in(bin, 0); }, first_bin, end_bin);
    const bool has_missing = rows.missing > 0;
    for (int channel = 0; channel < channels; ++channel) {
      const auto of_bin = [&](int bin) { return sum_in(bin, channel); };
      const RunningSum sum = channel ? RunningSum(of_bin, first_bin, end_bin) : rows;
      double rows_so_far = rows.before, so_far = sum.before;
      for (int bin = first_bin; bin < end_bin; ++bin) {
        const double rows_in_bin = bin ? sum_in(bin, 0) : 0;
        rows_so_far += rows_in_bin;
        so_far += bin ? of_bin(bin) : 0;
        for (int side = 0; side < kSides; ++side) {
          const bool missing_left = side == 0;
          const double left_rows = rows_so_far + (missing_left ? rows.missing : 0);
          const double fewest = Min(left_rows, rows.present + rows.missing - left_rows);
          const bool is_cut =
              rows_in_bin > 0 && fewest >= min_rows[0] && (missing_left || has_missing);
          const int tile = first_tile + side * tiles + bin / kTile, place = bin % kTile;
          left(channel, tile, place) = is_cut ? so_far + (missing_left ? sum.missing : 0) : nan("");
          if (place == 0) total(channel, tile) = sum.present + sum.missing;
          if (channel > 0) continue;

          // The cut that parts missing values from all others holds for bins that the node lacks.
          const int threshold = rows_so_far == rows.present ? n_bins[feature] : bin;
          const int label_if_left = 3 * bin + (has_missing ? kMissingLeft : kMissingUnseen);
          label(tile, place) = missing_left ? label_if_left : 3 * threshold + kMissingRight;
        }
      }
    }
  } else {
    for (int i = threadIdx.x; i < kSides * bins; i += blockDim.x) {
      for (int k = 0; k < channels; ++k) left(k, first_tile + i / kTile, i % kTile) = nan("");
    }
  }

  // The parent's histogram is overwritten last, and its count last of all.
  for (int bin = first_bin; own_slot >= 0 && bin < end_bin; ++bin) {
    for (int lane = pool.shape[2] - 1; lane >= 0; --lane) {
      pool(own_slot, first_cell + bin, lane) = lane < channels ? sum_in(bin, lane) : 0;
    }
  }
}
