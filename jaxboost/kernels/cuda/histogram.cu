// Histograms in 64-bit fixed point. Integers add to the same bits in any order, so atomics can add
// them.
#include "common.cuh"

// The rows of g, then those of c, then zeros.
struct Channels {
  Values g, c;

  __device__ double operator()(int channel, int row) const {
    if (channel < g.shape[0]) return g(channel, row);
    return channel - g.shape[0] < c.shape[0] ? c(channel - g.shape[0], row) : 0;
  }
};

// Σ|value| [nodes, channels, blocks], which bounds every sum in a node's histogram. It starts at
// zero. Grid: shares of rows × channels.
extern "C" __global__ void magnitudes(Ints order, Ints start, Ints count, Values g, Values c,
                                      Array<double> parts) {
  const Channels channels{g, c};
  ForShareOfRows(count, [&](int node, int first, int end) {
    double sum = 0;
    for (int i = first + threadIdx.x; i < end; i += blockDim.x) {
      sum += fabs(channels(blockIdx.y, order[start[node] + i]));
    }
    sum = BlockSum(sum);
    if (threadIdx.x == 0) parts(node, blockIdx.y, blockIdx.x) = sum;
  });
}

// 64-bit sums as two 32-bit halves: shared memory adds those in hardware, but 64 bits only by
// retrying.
struct WideSums {
  unsigned *low, *high;

  __device__ void Add(int cell, u64 value) const {
    const unsigned small = value, before = atomicAdd(low + cell, small);
    const unsigned large = unsigned(value >> 32) + (before + small < before);
    if (large) atomicAdd(high + cell, large);
  }
  __device__ u64 operator[](int cell) const { return u64(high[cell]) << 32 | low[cell]; }
};

__device__ inline int FeatureOf(const Ints& offsets, int cell) {
  return CountBelow(offsets, 1, offsets.shape[0] - 1, cell + 1);
}

// Adds to sums [nodes, cells, 1 + channels], in multiples of unit [nodes, 1 + channels].
// Grid: shares of rows × windows of cells × pairs of channels. A cell takes five words of shared
// memory.
extern "C" __global__ void __launch_bounds__(1024)
    histogram(Bins by_row, Ints offsets, Ints order, Ints start, Ints count, Values g, Values c,
              Doubles unit, Array<u64> sums) {
  const int window = CeilDiv(sums.shape[1], gridDim.y), first_cell = blockIdx.y * window;
  const int cells = Min(window, sums.shape[1] - first_cell), a = 2 * blockIdx.z, b = a + 1;
  const int first_feature = FeatureOf(offsets, first_cell);
  const int features = FeatureOf(offsets, first_cell + cells - 1) + 1 - first_feature;
  unsigned* const rows = reinterpret_cast<unsigned*>(shared_memory);
  const WideSums sums_a{rows + window, rows + 2 * window},
      sums_b{rows + 3 * window, rows + 4 * window};
  const Channels channels{g, c};

  ForShareOfRows(count, [&](int node, int first, int end) {
    for (int word = threadIdx.x; word < 5 * window; word += blockDim.x) rows[word] = 0;
    __syncthreads();

    const double scale_a = 1 / unit(node, 1 + a), scale_b = 1 / unit(node, 1 + b);
    for (int i = first + threadIdx.x; i < end; i += blockDim.x) {
      const int row = order[start[node] + i];
      const u64 value_a = __double2ll_rn(channels(a, row) * scale_a);
      const u64 value_b = __double2ll_rn(channels(b, row) * scale_b);
      // Lanes begin at different features, or all would queue for the cells of a feature with few
      // bins.
      for (int seen = 0, f = Lane() % features; seen < features;
           ++seen, f = f + 1 < features ? f + 1 : 0) {
        const int cell =
            offsets[first_feature + f] + int(by_row(row, first_feature + f)) - first_cell;
        if (cell < 0 || cell >= cells) continue;
        atomicAdd(rows + cell, 1u);
        sums_a.Add(cell, value_a);
        sums_b.Add(cell, value_b);
      }
    }
    __syncthreads();

    for (int cell = threadIdx.x; cell < cells; cell += blockDim.x) {
      if (!rows[cell]) continue;
      if (a == 0) atomicAdd(&sums(node, first_cell + cell, 0), u64(rows[cell]));
      atomicAdd(&sums(node, first_cell + cell, 1 + a), sums_a[cell]);
      atomicAdd(&sums(node, first_cell + cell, 1 + b), sums_b[cell]);
    }
    __syncthreads();
  });
}
