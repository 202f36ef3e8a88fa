// Sums by leaf in double precision, without atomics. Which thread adds a row, and when, follows
// from the rows' indices and leaves alone, so the bits do not depend on scheduling.
//
// A block sums `kChannels` channels, which the compiler is given.
#include "common.cuh"

constexpr int kRowsInFlight = 4;  // that a thread asks for before it waits for the first

// The lanes whose entry equals this lane's. It takes one vote for each bit of the largest.
__device__ inline unsigned LanesAlike(int entry, int largest) {
  unsigned alike = kAllLanes;
  for (int bit = 1; bit <= largest; bit *= 2) {
    const unsigned have_bit = __ballot_sync(kAllLanes, entry & bit);
    alike &= entry & bit ? have_bit : ~have_bit;
  }
  return alike;
}

// Gives the first of the lanes that are alike their sums, by pointer jumping.
__device__ inline void SumInFirstLane(unsigned alike, double (&sums)[kChannels]) {
  int next = __ffs(alike & ~LanesBefore() << 1) - 1;
  while (__ballot_sync(kAllLanes, next >= 0)) {
    const int source = next >= 0 ? next : Lane();
    for (double& sum : sums) {
      const double later = __shfl_sync(kAllLanes, sum, source);
      if (next >= 0) sum += later;
    }
    next = __shfl_sync(kAllLanes, next, source);
  }
}

// parts [blocks, channels, leaves]. Grid: blocks × windows of leaves × groups of channels.
// Each warp has a table [kChannels, window] in shared memory.
extern "C" __global__ void sum_by_leaf(Ints leaf, Flags sampled, Values values,
                                       Array<double> parts) {
  const int window = CeilDiv(parts.shape[2], gridDim.y), first_leaf = blockIdx.y * window;
  const int rows = leaf.shape[0], channels = values.shape[0];
  const int first_channel = blockIdx.z * kChannels, table_size = kChannels * window;
  double* const table = shared_memory + Warp() * table_size;
  for (int entry = Lane(); entry < table_size; entry += kWarp) table[entry] = 0;
  __syncwarp();

  for (i64 first = FirstItem(); first - Lane() < rows; first += kRowsInFlight * ItemStride()) {
    int entry[kRowsInFlight];
    Value value[kRowsInFlight][kChannels];
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      const i64 place = first + k * ItemStride();
      const int row = Min<i64>(place, rows - 1), own = leaf[row] - first_leaf;
      entry[k] = (place < rows) & sampled[row] & (own < window) ? own : -1;
      for (int j = 0; j < kChannels; ++j) {
        value[k][j] = values(Min(first_channel + j, channels - 1), row);
      }
    }
#pragma unroll
    for (int k = 0; k < kRowsInFlight; ++k) {
      const bool counts = entry[k] >= 0;
      const unsigned alike = LanesAlike(entry[k], window - 1) & __ballot_sync(kAllLanes, counts);
      double sums[kChannels];
      for (int j = 0; j < kChannels; ++j) sums[j] = value[k][j];
      SumInFirstLane(counts ? alike : 0, sums);
      if (counts && !(alike & LanesBefore())) {
        for (int j = 0; j < kChannels; ++j) table[j * window + entry[k]] += sums[j];
      }
      __syncwarp();
    }
  }
  __syncthreads();

  for (int entry = threadIdx.x; entry < table_size; entry += blockDim.x) {
    const int channel = first_channel + entry / window, own = first_leaf + entry % window;
    double sum = 0;
    for (int warp = 0; warp < Warps(); ++warp) sum += shared_memory[warp * table_size + entry];
    if (channel < channels && own < parts.shape[2]) parts(blockIdx.x, channel, own) = sum;
  }
}
