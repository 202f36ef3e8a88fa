// A stable partition of many nodes' rows at once, in two launches on the same grid. The first marks
// each row, by writing its complement if it goes right, and counts those that go left. The second
// moves them. Grid: 1 × shares of rows.
#include "common.cuh"

constexpr int kLoads = 8;  // that a thread asks for before it waits for the first

// The places in the order of rows that a block takes.
struct Stretch {
  Share share;
  int first, end;

  __device__ Stretch(const Ints& start, const Ints& count)
      : share(ShareOfRows(count, kLoads * blockDim.x)) {
    const int size = count[share.node], rows = share.parts ? CeilDiv(size, share.parts) : 0;
    first = start[share.node] + Min(size, share.part * rows);
    end = start[share.node] + Min(size, (share.part + 1) * rows);
  }
};

// `row_at(place)` is a row, `key_of(row)` reads what decides its side, and `mark(row, key)` gives
// the row or its complement.
template <class RowAt, class KeyOf, class Mark>
__device__ void MarkStretch(const Stretch& own, const Array<int>& marked, const Array<int>& lefts,
                            RowAt row_at, KeyOf key_of, Mark mark) {
  if (!own.share.parts) return;
  int seen = 0;
  for (int i = own.first + threadIdx.x; i < own.end; i += kLoads * blockDim.x) {
    int row[kLoads], key[kLoads];
    for (int k = 0; k < kLoads; ++k) row[k] = row_at(Min<int>(i + k * blockDim.x, own.end - 1));
    for (int k = 0; k < kLoads; ++k) key[k] = key_of(row[k]);
    for (int k = 0; k < kLoads; ++k) row[k] = mark(row[k], key[k]);
    for (int k = 0; k < kLoads; ++k) {
      if (i + k * blockDim.x < own.end) seen += (marked[i + k * blockDim.x] = row[k]) >= 0;
    }
  }
  seen = SumOverWarps(WarpSum(seen)).all;
  if (threadIdx.x == 0) lefts[blockIdx.y] = seen;
}

extern "C" __global__ void mark_by_condition(Ints start, Ints count, Ints feature, Ints threshold,
                                             Flags missing_left, Words subset, Bins by_column,
                                             Ints order, Array<int> marked, Array<int> lefts) {
  const SplitConditions conditions{feature, threshold, missing_left, subset};
  const Stretch own(start, count);
  const int node = own.share.node;
  MarkStretch(
      own, marked, lefts, [&](int place) { return order[place]; },
      [&](int row) { return by_column(feature[node], row); },
      [&](int row, int bin) { return conditions.GoesRight(node, bin) ? ~row : row; });
}

// The rows that are not chosen all become row 0.
extern "C" __global__ void mark_chosen(Ints start, Ints count, Flags chosen, Array<int> marked,
                                       Array<int> lefts) {
  MarkStretch(
      Stretch(start, count), marked, lefts, [](int place) { return place; },
      [&](int row) { return chosen[row]; },
      [](int row, bool is_chosen) { return is_chosen ? row : ~0; });
}

__device__ inline int SumOf(const Ints& lefts, int first_block, int blocks) {
  int sum = 0;
  for (int i = threadIdx.x; i < blocks; i += blockDim.x) sum += lefts[first_block + i];
  return SumOverWarps(WarpSum(sum)).all;
}

extern "C" __global__ void move_marked(Ints start, Ints count, Ints marked, Ints lefts,
                                       Array<int> order, Array<int> n_left) {
  for (int node = threadIdx.x; blockIdx.y == 0 && node < count.shape[0]; node += blockDim.x) {
    if (!count[node]) n_left[node] = 0;
  }
  const Stretch own(start, count);
  const auto [node, part, parts] = own.share;
  if (!parts) return;
  const int all_lefts = SumOf(lefts, blockIdx.y - part, parts), node_start = start[node];
  if (part == 0 && threadIdx.x == 0) n_left[node] = all_lefts;

  int lefts_so_far = SumOf(lefts, blockIdx.y - part, part);
  for (int step = own.first; step < own.end; step += kLoads * blockDim.x) {
    const int first = step + Warp() * kLoads * kWarp + Lane();
    int mark[kLoads], in_warp = 0;
    for (int k = 0; k < kLoads; ++k) {
      mark[k] = first + k * kWarp < own.end ? marked[first + k * kWarp] : -1;
    }
    for (int k = 0; k < kLoads; ++k) in_warp += mark[k] >= 0;
    const Sums<int> in_step = SumOverWarps(WarpSum(in_warp));

    int before_warp = lefts_so_far + in_step.before;
    for (int k = 0; k < kLoads; ++k) {
      const unsigned go_left = __ballot_sync(kAllLanes, mark[k] >= 0);
      const int place = first + k * kWarp, before = before_warp + __popc(go_left & LanesBefore());
      if (mark[k] >= 0) {
        order[node_start + before] = mark[k];
      } else if (place < own.end) {
        order[place - before + all_lefts] = ~mark[k];
      }
      before_warp += __popc(go_left);
    }
    lefts_so_far += in_step.all;
  }
}
