// What every kernel shares. NVRTC comes without headers, so nothing here includes one.
//
// Each file is compiled with `Bin` and `Value` defined as the types of its bins and of its floats.
#pragma once

// The tests' emulator defines this, to check every index.
#ifndef CHECK_INDEX
#define CHECK_INDEX(index, size)
#endif

using i64 = long long;
using u64 = unsigned long long;

constexpr int kWarp = 32;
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

  __device__ bool GoesRight(int split, const Bins& by_column, int row) const {
    const int bin = by_column(feature[split], row), last_left = threshold[split];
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

__device__ inline i64 CeilDiv(i64 a, i64 b) { return (a + b - 1) / b; }
__device__ inline int Lane() { return threadIdx.x % kWarp; }
__device__ inline int Warp() { return threadIdx.x / kWarp; }
__device__ inline int Warps() { return blockDim.x / kWarp; }
__device__ inline unsigned LanesBefore() { return (1u << Lane()) - 1; }

// The threads along the grid's x axis take items in turn.
__device__ inline i64 FirstItem() { return i64(blockIdx.x) * blockDim.x + threadIdx.x; }
__device__ inline i64 ItemStride() { return i64(gridDim.x) * blockDim.x; }

// How many of sorted[first:end] are less than x.
template <class T>
__device__ int CountBelow(const Array<const T>& sorted, int first, int end, T x) {
  int low = first;
  while (low < end) {
    const int middle = low + (end - low) / 2;
    if (sorted[middle] < x) {
      low = middle + 1;
    } else {
      end = middle;
    }
  }
  return low - first;
}

// The sum of this lane's value and those before it. The whole warp must call it.
template <class T>
__device__ T WarpRunningSum(T value) {
  for (int reach = 1; reach < kWarp; reach *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, reach);
    if (Lane() >= reach) value += before;
  }
  return value;
}

// The sum over a block's threads, in a fixed order. The whole block must call it, and all get the
// sum.
template <class T>
__device__ T BlockSum(T value) {
  __shared__ T of_warp[kWarp];
  value = WarpRunningSum(value);
  if (Lane() == kWarp - 1) of_warp[Warp()] = value;
  __syncthreads();
  T sum = 0;
  for (int warp = 0; warp < Warps(); ++warp) sum += of_warp[warp];
  __syncthreads();
  return sum;
}

// Only the device knows the nodes' sizes, so the grid cannot follow them. Instead their rows are
// laid end to end, and each block along x takes an equal share, of at least a few rows for each
// thread. Calls body(node, first, end) for each stretch of a node's rows, counted from its start,
// in the share.
template <class Body>
__device__ void ForShareOfRows(const Ints& count, Body body) {
  i64 rows = 0;
  for (int node = 0; node < count.shape[0]; ++node) rows += count[node];
  const i64 share = Max<i64>(2 * blockDim.x, CeilDiv(rows, gridDim.x));
  i64 from = share * blockIdx.x;
  for (int node = 0; node < count.shape[0] && from + share > 0; from -= count[node++]) {
    const i64 first = Max<i64>(from, 0), end = Min<i64>(from + share, count[node]);
    if (first < end) body(node, int(first), int(end));
  }
}
