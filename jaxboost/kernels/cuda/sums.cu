// Sums over rows in double precision, without atomics. Which thread adds a row, and when, follows
// from the row's index alone, so the bits depend neither on scheduling nor on zeros that pad the
// end.
#include "common.cuh"

// parts [channels, blocks]. `weights` has no channel, one for all, or one for each.
// Grid: channels × blocks.
extern "C" __global__ void sum_values(Values values, Values weights, Array<double> parts) {
  const int channel = blockIdx.x, stride = gridDim.y * blockDim.x;
  double sum = 0;
  for (i64 row = blockIdx.y * blockDim.x + threadIdx.x; row < values.shape[1]; row += stride) {
    const double weight = weights.shape[0] ? weights(channel % weights.shape[0], row) : 1;
    sum += weight * values(channel, row);
  }
  sum = BlockSum(sum);
  if (threadIdx.x == 0) parts(channel, blockIdx.y) = sum;
}

// parts [channels, leaves, blocks]. Grid: blocks × windows of leaves × channels.
// Each warp has a table of the window's leaves in shared memory, and lanes with the same leaf take
// turns.
extern "C" __global__ void sum_by_leaf(Ints leaf, Flags sampled, Values values,
                                       Array<double> parts) {
  const int window = CeilDiv(parts.shape[1], gridDim.y), first_leaf = blockIdx.y * window;
  const int leaves = Min(window, parts.shape[1] - first_leaf), rows = leaf.shape[0],
            channel = blockIdx.z;
  double* const table = shared_memory + Warp() * window;
  for (int entry = Lane(); entry < leaves; entry += kWarp) table[entry] = 0;
  __syncwarp();

  for (i64 row = FirstItem(); row - Lane() < rows; row += ItemStride()) {
    const int entry = row < rows && sampled[row] ? leaf[row] - first_leaf : -1;
    const double value = row < rows ? values(channel, row) : 0;
    const unsigned alike = __match_any_sync(kAllLanes, entry);
    int wait = 0 <= entry && entry < leaves ? __popc(alike & LanesBefore()) : -1;
    for (; __ballot_sync(kAllLanes, wait >= 0); --wait) {
      if (wait == 0) table[entry] += value;
      __syncwarp();
    }
  }
  __syncthreads();

  for (int entry = threadIdx.x; entry < leaves; entry += blockDim.x) {
    double sum = 0;
    for (int warp = 0; warp < Warps(); ++warp) sum += shared_memory[warp * window + entry];
    parts(channel, first_leaf + entry, blockIdx.x) = sum;
  }
}
