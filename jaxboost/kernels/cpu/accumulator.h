// Adds some rows' values to the bins of some features.
#pragma once

#include <cstring>

#include "runtime.h"

namespace jaxboost {

constexpr int64_t kSpanFeatures = 32;  // their bins stay in a core's own cache
constexpr int64_t kGroup = 4;

// At most kSpanFeatures features, in rising order, and where each one's bins are summed.
struct Span {
  const int32_t* feature;
  int64_t size;
  Lanes* cells[kSpanFeatures];

  bool contiguous() const { return feature[size - 1] - feature[0] == size - 1; }
};

// Calls `body` with `size`, from 1 to kMax, as a constant.
template <int kMax, class Body>
void WithSize(int64_t size, const Body& body) {
  if constexpr (kMax > 1) {
    if (size < kMax) return WithSize<kMax - 1>(size, body);
  }
  body(std::integral_constant<int, kMax>());
}

// A quantized row as 64 bits that can be added up: g in the top 25, then the curvature in 25, then
// a count in 14.
inline uint64_t Widened(int32_t word) {
  return (uint64_t(word >> 16) << 39) + (uint64_t(word & 0xffff) << 14) + 1;
}

// Some quantized rows, and as many more that are to be fetched meanwhile, if any.
struct Block {
  const uint8_t* bins;
  const int32_t *rows, *ahead, *words;
  const uint64_t* widened;
  int64_t n_rows, stride, span;
};

// On its own, this loop keeps everything in registers.
template <int kFeatures>
__attribute__((noinline)) void AddWords(const Block block, uint64_t (*table)[256]) {
  for (int64_t i = 0; i < block.n_rows; ++i) {
    if (block.ahead) {
      __builtin_prefetch(block.bins + block.ahead[i] * block.stride);
      __builtin_prefetch(block.bins + block.ahead[i] * block.stride + block.span - 1);
      __builtin_prefetch(block.words + block.ahead[i]);
    }
    const uint8_t* bin = block.bins + block.rows[i] * block.stride;
    const uint64_t word = block.widened[i];
#pragma GCC unroll 16
    for (int j = 0; j < kFeatures; ++j) {
      uint64_t* cells = table[j];
      cells[bin[j]] += word;
    }
  }
}

template <class Bin, class Value>
struct Accumulator {
  const Bin* bins;
  const int32_t* offset;
  const Value *g, *curvature;
  const int32_t* words;  // null unless the rows are quantized; see kernels/quantize.py
  double g_step, curvature_step;
  int64_t n, features, g_channels, curvature_channels, width;

  // Overwrites the span's cells with the sums over these rows.
  void Sum(const int32_t* rows, int64_t n_rows, const Span& span) const {
    for (int64_t j = 0; j < span.size; ++j) {
      std::memset(static_cast<void*>(span.cells[j]), 0, Cells(span.feature[j]) * width * sizeof(Lanes));
    }
    if (g_channels + curvature_channels > 2) return AddManyChannels(rows, n_rows, span);
    if constexpr (sizeof(Bin) == 1) {
      if (words && n_rows >= kMinQuantized) return AddQuantized(rows, n_rows, span);
    }
    AddOneOutput(rows, n_rows, span);
  }

 private:
  static constexpr int64_t kRowsAhead = 16;
  static constexpr int64_t kCachedBytes = 1 << 19;  // a smaller table needs no prefetching
  static constexpr int64_t kMinQuantized = 1024;  // fewer rows do not pay for unpacking the bins
  static constexpr int64_t kMaxQuantized = 8192;  // more could overflow 64 bits

  int64_t Cells(int32_t feature) const { return offset[feature + 1] - offset[feature]; }

  // Without forced inlining GCC drops the call, as one that has no effect.
  __attribute__((always_inline)) void Prefetch(int64_t row, const Span& span) const {
    __builtin_prefetch(bins + row * features + span.feature[0], 0, 2);
    __builtin_prefetch(bins + row * features + span.feature[span.size - 1], 0, 2);
    if (words) return __builtin_prefetch(words + row, 0, 2);
    __builtin_prefetch(g + row, 0, 2);
    __builtin_prefetch(curvature + row, 0, 2);
  }

  // Each field goes into the mantissa of 2⁵², which is then taken off. To that end g's sign bit is
  // flipped.
  Lanes Unpacked(uint64_t word) const {
    typedef uint64_t Bits __attribute__((vector_size(sizeof(Lanes))));
    constexpr uint64_t k25 = (1 << 25) - 1;
    const Bits fields = (Bits{} + word) >> Bits{0, 39, 14, 0} & Bits{(1 << 14) - 1, k25, k25, 0};
    const Lanes::Vector zero{0x1p52, 0x1p52 + 0x1p24, 0x1p52, 0x1p52};
    const Lanes::Vector steps{1, g_step, curvature_step, 0};
    return {(Lanes::Vector(fields ^ Bits(zero)) - zero) * steps};
  }

  // Adds the rows' words to a table of words, and then that table to the histogram.
  void AddQuantized(const int32_t* all_rows, int64_t n_rows, const Span& span) const {
    constexpr int64_t kBlock = 256, kPass = 16;  // a pass's bins fit in the nearest cache
    const Accumulator self = *this;
    const int64_t size = span.size, passes = CeilDiv(size, kPass);
    const bool scattered = size < features || all_rows[n_rows - 1] - all_rows[0] > 1.2 * n_rows;
    uint64_t table[kSpanFeatures][256], widened[kBlock];
    int32_t exact[kMaxQuantized], in_turn[kBlock];
    uint8_t copies[kBlock][kSpanFeatures];
    for (int32_t i = 0; i < kBlock; ++i) in_turn[i] = i;
    for (int64_t part = 0, parts = CeilDiv(n_rows, kMaxQuantized); part < parts; ++part) {
      const int64_t end = n_rows * (part + 1) / parts;
      int64_t n_exact = 0;
      for (int64_t j = 0; j < size; ++j) {
        std::memset(table[j], 0, std::min<int64_t>(256, Cells(span.feature[j])) * sizeof(uint64_t));
      }
      for (int64_t first = n_rows * part / parts; first < end; first += kBlock) {
        const int64_t count = std::min(kBlock, end - first);
        const int32_t *rows = all_rows + first, *ahead = all_rows + std::min(first + count, n_rows - count);
        for (int64_t i = 0; i < count; ++i) {
          const int32_t word = self.words[rows[i]];
          widened[i] = Widened(word);
          if (__builtin_expect(!word, 0)) widened[i] = 0, exact[n_exact++] = rows[i];
        }
        Block block{bins + span.feature[0], rows, scattered ? ahead : nullptr, words, widened, count, features, size};
        if (!span.contiguous()) {
          for (int64_t i = 0; i < count; ++i) {
            self.Prefetch(ahead[i], span);
            const Bin* bin = self.bins + rows[i] * self.features;
            for (int64_t j = 0; j < size; ++j) copies[i][j] = bin[span.feature[j]];
          }
          block = {copies[0], in_turn, nullptr, words, widened, count, kSpanFeatures, size};
        }
        for (int64_t pass = 0; pass < passes; ++pass) {
          const int64_t from = size * pass / passes, to = size * (pass + 1) / passes;
          WithSize<kPass>(to - from, [&](auto k) { AddWords<k>(block, table + from); });
          block.bins += to - from, block.ahead = nullptr;
        }
      }
      for (int64_t j = 0; j < size; ++j) {
        Lanes* cells = span.cells[j];
        for (int64_t bin = 0, bins = std::min<int64_t>(256, Cells(span.feature[j])); bin < bins; ++bin) {
          cells[bin] += self.Unpacked(table[j][bin]);
        }
      }
      AddOneOutput(exact, n_exact, span);
    }
  }

  void AddOneOutput(const int32_t* rows, int64_t n_rows, const Span& span) const {
    if (!span.contiguous()) {
      return AddRows(rows, n_rows, span, [&span](const Bin* bin, const Lanes& row) {
        for (int64_t j = 0; j < span.size; ++j) span.cells[j][bin[span.feature[j]]] += row;
      });
    }
    // Features in whole groups, so that there are few versions of the loop, and then the rest.
    const int64_t first = span.feature[0], rest = span.size % kGroup;
    WithSize<kSpanFeatures / kGroup + 1>(span.size / kGroup + 1, [&](auto groups) {
      constexpr int kWhole = (groups - 1) * kGroup;
      Lanes* cells[kWhole + kGroup];
      std::copy_n(span.cells, span.size, cells);
      AddRows(rows, n_rows, span, [&](const Bin* bin, const Lanes& row) {
#pragma GCC unroll 32
        for (int j = 0; j < kWhole; ++j) cells[j][bin[first + j]] += row;
#pragma GCC unroll 4
        for (int j = 0; j < kGroup - 1; ++j) {
          if (j < rest) cells[kWhole + j][bin[first + kWhole + j]] += row;
        }
      });
    });
  }

  // Calls add(the row's bins, its values) for each row.
  template <class Add>
  void AddRows(const int32_t* rows, int64_t n_rows, const Span& span, const Add& add) const {
    const Accumulator self = *this;
    const bool fetches = n * features > kCachedBytes;
    for (int64_t i = 0; i < n_rows; ++i) {
      if (fetches) self.Prefetch(rows[std::min(i + kRowsAhead, n_rows - 1)], span);
      const int64_t row = rows[i];
      const Lanes values = self.words && self.words[row] ? self.Unpacked(Widened(self.words[row]))
                                                         : Lanes{{1, self.g[row], self.curvature[row], 0}};
      add(self.bins + row * self.features, values);
    }
  }

  void AddManyChannels(const int32_t* rows, int64_t n_rows, const Span& span) const {
    std::vector<double> channels(width * kLanes);
    channels[0] = 1;
    const auto* values = reinterpret_cast<const Lanes*>(channels.data());
    for (int64_t i = 0; i < n_rows; ++i) {
      Prefetch(rows[std::min(i + kRowsAhead, n_rows - 1)], span);
      const int64_t row = rows[i];
      for (int64_t c = 0; c < g_channels; ++c) channels[1 + c] = g[c * n + row];
      for (int64_t c = 0; c < curvature_channels; ++c) channels[1 + g_channels + c] = curvature[c * n + row];
      for (int64_t j = 0; j < span.size; ++j) {
        Lanes* cell = span.cells[j] + bins[row * features + span.feature[j]] * width;
        for (int64_t v = 0; v < width; ++v) cell[v] += values[v];
      }
    }
  }
};

}  // namespace jaxboost
