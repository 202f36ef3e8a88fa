// A stable partition of many nodes' rows at once, in two launches on the same grid. The first marks
// each row, by writing its complement if it goes right, and counts those that go left. The second
// moves them.
#include "common.cuh"

// `lefts` [nodes, blocks] starts at zero.
template <class Mark>
__device__ void MarkShare(const Ints& start, const Ints& count, const Array<int>& marked,
                          const Array<int>& lefts, Mark mark) {
  ForShareOfRows(count, [&](int node, int first, int end) {
    int seen = 0;
    for (int i = start[node] + first + threadIdx.x; i < start[node] + end; i += blockDim.x) {
      seen += (marked[i] = mark(node, i)) >= 0;
    }
    seen = BlockSum(seen);
    if (threadIdx.x == 0) lefts(node, blockIdx.x) = seen;
  });
}

extern "C" __global__ void mark_by_condition(Ints start, Ints count, Ints feature, Ints threshold,
                                             Flags missing_left, Words subset, Bins by_column,
                                             Ints order, Array<int> marked, Array<int> lefts) {
  const SplitConditions conditions{feature, threshold, missing_left, subset};
  MarkShare(start, count, marked, lefts, [&](int node, int i) {
    const int row = order[i];
    return conditions.GoesRight(node, by_column, row) ? ~row : row;
  });
}

extern "C" __global__ void mark_chosen(Ints start, Ints count, Flags chosen, Array<int> marked,
                                       Array<int> lefts) {
  MarkShare(start, count, marked, lefts, [&](int, int row) { return chosen[row] ? row : ~row; });
}

struct Votes {
  int before, all;
};

// How many threads say yes: of those before this one, and of all. The whole block must call it.
__device__ inline Votes CountVotes(bool yes) {
  __shared__ int of_warp[kWarp];
  const unsigned ballot = __ballot_sync(kAllLanes, yes);
  if (Lane() == 0) of_warp[Warp()] = __popc(ballot);
  __syncthreads();
  Votes votes{__popc(ballot & LanesBefore()), 0};
  for (int warp = 0; warp < Warps(); ++warp) {
    if (warp < Warp()) votes.before += of_warp[warp];
    votes.all += of_warp[warp];
  }
  __syncthreads();
  return votes;
}

__device__ inline int LeftsOfBlocks(const Ints& lefts, int node, int blocks) {
  int sum = 0;
  for (int block = threadIdx.x; block < blocks; block += blockDim.x) sum += lefts(node, block);
  return BlockSum(sum);
}

extern "C" __global__ void move_marked(Ints start, Ints count, Ints marked, Ints lefts,
                                       Array<int> order) {
  ForShareOfRows(count, [&](int node, int first, int end) {
    const int all_lefts = LeftsOfBlocks(lefts, node, gridDim.x);
    int lefts_so_far = LeftsOfBlocks(lefts, node, blockIdx.x);
    for (int step = first; step < end; step += blockDim.x) {
      const int i = step + threadIdx.x, mark = i < end ? marked[start[node] + i] : -1;
      const Votes left = CountVotes(mark >= 0);
      const int lefts_before = lefts_so_far + left.before;
      if (mark >= 0) {
        order[start[node] + lefts_before] = mark;
      } else if (i < end) {
        order[start[node] + all_lefts + (i - lefts_before)] = ~mark;
      }
      lefts_so_far += left.all;
    }
  });
}
