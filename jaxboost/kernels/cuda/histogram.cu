// Histograms in 64-bit fixed point. Integers add to the same bits in any order, so atomics can add
// them.
//
// A block sums some neighbouring features in shared memory. Each lane reads one 32-bit word of a
// row's bins. The compiler is given `kRowLanes`, the lanes that share a row, and `kWholeWords`,
// whether every row starts a word.
#include "common.cuh"

constexpr int kBinBits = 8 * sizeof(Bin);
constexpr int kWordBins = 32 / kBinBits;
constexpr int kRowsAtOnce = kWarp / kRowLanes;
constexpr int kFeatures = kRowLanes * kWordBins;  // of a block
constexpr int kTableBins = 1024 / kWordBins;      // later bins are added in device memory
constexpr int kCells = kFeatures * kTableBins;
constexpr int kThreads = 1024;

// A value whose low 32 bits are all 0.
struct HighHalf {
  unsigned bits;

  __device__ operator u64() const { return u64(bits) << 32; }
};

// 64-bit sums as two 32-bit halves: shared memory adds those in hardware, but 64 bits only by
// retrying.
struct WideSums {
  unsigned low[kCells], high[kCells];

  __device__ void Add(int cell, u64 value) {
    const unsigned small = value, carry = atomicAdd(low + cell, small) + small < small;
    atomicAdd(high + cell, unsigned(value >> 32) + carry);
  }
  __device__ void Add(int cell, HighHalf value) { atomicAdd(high + cell, value.bits); }
  __device__ u64 operator[](int cell) const { return u64(high[cell]) << 32 | low[cell]; }
};

// Cell bin · kFeatures + feature. So with 32 features, each has a bank of shared memory to itself.
struct Table {
  unsigned rows[kCells];
  WideSums sums[2];
};

// The bins of a row from this feature on, as many as a word holds. Any past the row's end are
// unspecified.
__device__ inline unsigned WordOfBins(const Bins& by_row, int row, int feature) {
  const unsigned* words = reinterpret_cast<const unsigned*>(by_row.data);
  const u64 first = &by_row(row, feature) - by_row.data;
  const unsigned word = words[first / kWordBins];
  if (kWholeWords) return word;
  const int skipped = first % kWordBins;
  const bool straddles = skipped && feature + kWordBins - skipped < by_row.shape[1];
  return __funnelshift_r(word, words[first / kWordBins + straddles], skipped * kBinBits);
}

// One row of g or of the curvature c, in multiples of its unit. Past the last it is all zeros.
struct Channel {
  const Value* values = nullptr;
  double scale = 0, units_in_step = 0;

  __device__ Channel(int k, Values g, Values c, Doubles steps, Doubles unit) {
    if (k >= unit.shape[0]) return;
    values = k < g.shape[0] ? &g(k, 0) : &c(k - g.shape[0], 0);
    scale = 1 / unit[k];
    units_in_step = steps[k] / unit[k];
  }
  __device__ u64 Exact(int row) const { return values ? __double2ll_rn(values[row] * scale) : 0; }
  __device__ u64 Rounded(int steps) const { return __double2ll_rn(steps * units_in_step); }
};

// Zeroes the sums of the nodes that have rows. Grid: any × nodes.
extern "C" __global__ void clear(Ints count, Array<u64> sums) {
  if (!count[blockIdx.y]) return;
  const i64 size = i64(sums.shape[1]) * sums.shape[2];
  for (i64 i = FirstItem(); i < size; i += ItemStride()) (&sums(blockIdx.y, 0, 0))[i] = 0;
}

// Adds to sums [nodes, cells, lanes]: the rows' count, then each channel in multiples of its unit.
// `words` and `steps` are those of `Quantized` in kernels/layout.py; `words` may be empty.
// Grid: groups of features × shares of rows × pairs of channels.
extern "C" __global__ void __launch_bounds__(kThreads)
    histogram(Bins by_row, Ints offsets, Ints order, Ints start, Ints count, Values g, Values c,
              Ints words, Doubles steps, Doubles unit, Array<u64> sums) {
  const Share share = ShareOfRows(count, 2 * kThreads);
  if (!share.parts) return;
  const int features = by_row.shape[1], first_feature = blockIdx.x * kFeatures;
  const int first_channel = 2 * blockIdx.z;
  const Channel a(first_channel, g, c, steps, unit), b(first_channel + 1, g, c, steps, unit);

  // Total 0 is the count, and 1 and 2 are the block's channels.
  const auto add_to_device = [&](int cell, int total, u64 value) {
    const bool is_wanted = total ? first_channel + total <= unit.shape[0] : first_channel == 0;
    if (is_wanted) atomicAdd(&sums(share.node, cell, first_channel + total), value);
  };

  Table& table = *reinterpret_cast<Table*>(shared_memory);
  for (int i = threadIdx.x; i < sizeof(Table) / sizeof(double); i += kThreads) shared_memory[i] = 0;
  __syncthreads();

  const int own_column = Lane() % kRowLanes * kWordBins, own_turn = Lane() / kRowLanes;
  const auto add_word = [&](unsigned word, auto value_a, auto value_b) {
#pragma unroll
    for (int k = 0; k < kWordBins; ++k) {
      // The lanes of different rows start at different bins of their words, and so in other banks.
      const int place = (k + own_turn) % kWordBins, column = own_column + place;
      const unsigned bin = static_cast<Bin>(word >> place * kBinBits);
      if (bin < kTableBins) {
        const int cell = bin * kFeatures + column;
        atomicAdd(table.rows + cell, 1u);
        table.sums[0].Add(cell, value_a);
        table.sums[1].Add(cell, value_b);
      } else if (first_feature + column < features) {
        const int cell = offsets[first_feature + column] + bin;
        add_to_device(cell, 0, 1);
        add_to_device(cell, 1, value_a);
        add_to_device(cell, 2, value_b);
      }
    }
  };

  // A node's blocks take its rows in turn. So all nodes move through the table at the same pace,
  // and each finds in the cache what its neighbours have fetched.
  const int size = count[share.node], first_place = start[share.node];
  const int stride = share.parts * kThreads, first = share.part * kThreads + Warp() * kWarp;
  const auto row_at = [&](int i) { return order[first_place + Min(i + Lane(), size - 1)]; };
  const int own_feature = Min(first_feature + own_column, (features - 1) / kWordBins * kWordBins);
  for (int i = first, next_row = row_at(i); i < size; i += stride) {
    // Each lane reads the values of one row, and then the warp adds those rows a few at a time.
    const int row = next_row, rounded = words.shape[0] ? words[row] : 0;
    next_row = row_at(i + stride);
    unsigned bins[kRowLanes];
#pragma unroll
    for (int step = 0; step < kRowLanes; ++step) {
      const int its_row = __shfl_sync(kAllLanes, row, step * kRowsAtOnce + own_turn);
      bins[step] = WordOfBins(by_row, its_row, own_feature);
    }
    const u64 own_a = rounded ? a.Rounded(rounded >> 16) : a.Exact(row);
    const u64 own_b = rounded ? b.Rounded(rounded & 0xffff) : b.Exact(row);

    // Rounded rows have nothing in their low halves, and need three atomics in place of five.
    const unsigned have_low = __ballot_sync(kAllLanes, unsigned(own_a | own_b) != 0);
#pragma unroll
    for (int step = 0; step < kRowLanes; ++step) {
      const int lane = step * kRowsAtOnce + own_turn;
      const auto add_parts = [&](auto part_of) {
        const auto value_a = part_of(own_a), value_b = part_of(own_b);
        if (i + lane < size) add_word(bins[step], value_a, value_b);
      };
      if (have_low >> step * kRowsAtOnce & ((1u << kRowsAtOnce) - 1)) {
        add_parts([&](u64 own) { return __shfl_sync(kAllLanes, own, lane); });
      } else {
        add_parts([&](u64 own) { 
          return HighHalf{__shfl_sync(kAllLanes, unsigned(own >> 32), lane)};
        });
      }
    }
  }
  __syncthreads();

  // Four threads take each cell, so that its totals go to device memory together.
  const int total = threadIdx.x % 4, feature = first_feature + threadIdx.x / 4 % kFeatures;
  if (total == 3 || feature >= features) return;
  const int first_cell = offsets[feature];
  for (int cell = threadIdx.x / 4; cell < kCells; cell += kThreads / 4) {
    if (!table.rows[cell]) continue;
    const u64 value = total ? table.sums[total - 1][cell] : table.rows[cell];
    add_to_device(first_cell + cell / kFeatures, total, value);
  }
}
