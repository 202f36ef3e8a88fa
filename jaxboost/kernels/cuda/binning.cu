// Puts values into bins.
#include "common.cuh"

// A thread takes a run of one row's features, so that it uses the whole of each memory sector it reads.
constexpr int kRun = 8;

extern "C" __global__ void digitize(Values x, Values edges, Ints offsets, Array<Bin> by_column) {
  const int rows = x.shape[0], features = x.shape[1];
  for (i64 item = FirstItem(); item < rows * CeilDiv(features, kRun); item += ItemStride()) {
    const int row = item % rows, first = item / rows * kRun;
    for (int f = first; f < Min(first + kRun, features); ++f) {
      const Value value = x(row, f);
      by_column(f, row) = value == value ? 1 + CountBelow(edges, offsets[f], offsets[f + 1], value) : 0;
    }
  }
}
