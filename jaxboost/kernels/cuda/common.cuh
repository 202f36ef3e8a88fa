// What every kernel shares. NVRTC comes without headers, so nothing here includes one.
//
// Each file is compiled with `Bin` and `Value` defined as the types of its bins and of its numbers.
#pragma once

// The tests' emulator defines this, to check every index.
#ifndef CHECK_INDEX
#define CHECK_INDEX(index, size)
#endif

using i64 = long long;
using u64 = unsigned long long;

constexpr int kTile = 8;  // see kernels/layout.py
constexpr int kWarp = 32;
constexpr int kResidentThreads = 1024;  // as a launch bound, it leaves registers for this many
constexpr unsigned kAllLanes = ~0u;

extern __shared__ double shared_memory[];

// A row-major array, as launcher.cc describes it. Axes that it lacks have length 1.
template <class T>
struct Array {
  T* data;
  int shape[3];
  int itemsize;

  __device__ T& operator[](int i) const {
    CHECK_INDEX(i, shape[0]);
    return data[i];
  }
  __device__ T& operator()(int i, int j) const {
    CHECK_INDEX(i, shape[0]);
    CHECK_INDEX(j, shape[1]);
    return data[i64(i) * shape[1] + j];
  }
  __device__ T& operator()(int i, int j, int k) const {
    CHECK_INDEX(i, shape[0]);
    CHECK_INDEX(j, shape[1]);
    CHECK_INDEX(k, shape[2]);
    return data[(i64(i) * shape[1] + j) * shape[2] + k];
  }
};

using Ints = Array<const int>;
using Flags = Array<const bool>;
using Words = Array<const unsigned>;
using Doubles = Array<const double>;
using Bins = Array<const Bin>;
using Values = Array<const Value>;

// See `SplitCondition` in kernels/layout.py.
struct SplitConditions {
  Ints feature, threshold;
  Flags missing_left;
  Words subset;

  __device__ bool GoesRight(int split, int bin) const {
    const int last_left = threshold[split];
    if (last_left < 0) return !(subset(split, bin / 32) >> bin % 32 & 1);
    return bin ? bin > last_left : !missing_left[split];
  }
};

template <class T>
__device__ T Min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
__device__ T Max(T a, T b) {
  return a < b ? b : a;
}

__device__ inline int CeilDiv(unsigned a, unsigned b) { return (a + b - 1) / b; }
__device__ inline int Lane() { return threadIdx.x % kWarp; }
__device__ inline int Warp() { return threadIdx.x / kWarp; }
__device__ inline int Warps() { return blockDim.x / kWarp; }
__device__ inline unsigned LanesBefore() { return (1u << Lane()) - 1; }

// The threads along the grid's x axis take items in turn.
__device__ inline i64 FirstItem() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 ItemStride() { return i64(gridDim.x) * blockDim.x; }

// The sum of this lane's value and those before it. The whole warp must call it.
template <class T>
__device__ T WarpRunningSum(T value) {
  for (int reach = 1; reach < kWarp; reach *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, reach);
    if (Lane() >= reach) value += before;
  }
  return value;
}

// Combines all the lanes' values, and gives each the result. The whole warp must call it.
template <class T, class Combine>
__device__ T WarpReduce(T value, Combine combine) {
  for (int reach = kWarp / 2; reach; reach /= 2) {
    value = combine(value, __shfl_sync(kAllLanes, value, Lane() ^ reach));
  }
  return value;
}

__device__ inline int WarpSum(int value) {
  return WarpReduce(value, [](int a, int b) { return a + b; });
}

template <class T>
struct Sums {
  T before, all;
};

// Of a value that each warp has in its last lane: the sums over the earlier warps, and over all.
// The whole block must call it.
template <class T>
__device__ Sums<T> SumOverWarps(T value) {
  __shared__ T of_warp[kWarp];
  if (Lane() == kWarp - 1) of_warp[Warp()] = value;
  __syncthreads();
  Sums<T> sums{0, 0};
  for (int warp = 0; warp < Warps(); ++warp) {
    if (warp == Warp()) sums.before = sums.all;
    sums.all += of_warp[warp];
  }
  __syncthreads();
  return sums;
}

// A block's work: one of the `parts` of a node's rows. A block with no work has no parts.
struct Share {
  int node, part, parts;
};

// Only the device knows the nodes' sizes, so the grid cannot follow them. Instead each node takes
// blocks along y in proportion to its rows. That axis holds the blocks that run at once, and then
// one more for each node. The whole warp must call it.
__device__ inline Share ShareOfRows(const Ints& count, int least_rows) {
  const int nodes = count.shape[0], at_once = gridDim.y - nodes;
  int rows = 0, in_use = 0;
  for (int node = Lane(); node < nodes; node += kWarp) {
    rows += count[node];
    in_use += count[node] > 0;
  }
  // Each node rounds its blocks up. Unless the nodes are many, leave room for that.
  const int with_room = at_once + 1 - WarpSum(in_use);
  const int blocks = 2 * with_room > at_once ? with_room : at_once;
  const int rows_each = Max(least_rows, CeilDiv(WarpSum(rows), blocks));

  int block = blockIdx.y;
  for (int first = 0; first < nodes; first += kWarp) {
    const int parts = first + Lane() < nodes ? CeilDiv(count[first + Lane()], rows_each) : 0;
    const int end = WarpRunningSum(parts);
    if (const unsigned reached = __ballot_sync(kAllLanes, block < end)) {
      const int lane = __ffs(reached) - 1;
      const int part = block - __shfl_sync(kAllLanes, end - parts, lane);
      return {first + lane, part, __shfl_sync(kAllLanes, parts, lane)};
    }
    block -= __shfl_sync(kAllLanes, end, kWarp - 1);
  }
  return {0, 0, 0};
}
