// Adds some rows' statistics to the bins of some features.
#pragma once

#include <cstring>

#include "runtime.h"

namespace jaxboost {

constexpr int64_t kSpanFeatures = 32;  // their bins stay in a core's own cache
constexpr int64_t kGroup = 4;

// Some rows of one node, and at most kSpanFeatures features.
struct Patch {
  const int32_t* rows;
  int64_t n_rows, first_feature, end_feature;
  Lanes* histogram;
};

// Calls `body` with `size`, from 1 to kMost, as a constant.
template <int kMost, class Body>
void WithSize(int64_t size, const Body& body) {
  if constexpr (kMost > 1) {
    if (size < kMost) return WithSize<kMost - 1>(size, body);
  }
  body(std::integral_constant<int, kMost>());
}

// A packed row as 64 bits that can be added up: g in the top 25, then curvature in 25, then a count in 14.
inline uint64_t Widened(int32_t word) { return (uint64_t(word >> 16) << 39) + (uint64_t(word & 0xffff) << 14) + 1; }

// Some packed rows, and as many more that are to be fetched meanwhile, if any.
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
  const int32_t* words;  // null unless the rows are packed; see kernels/packed.py
  double g_step, curvature_step;
  int64_t n, features, g_channels, curvature_channels, width;

  void Add(const Patch patch) const {
    std::fill(patch.histogram + offset[patch.first_feature] * width, patch.histogram + offset[patch.end_feature] * width,
              Lanes{});
    if (g_channels + curvature_channels > 2) return ManyChannels(patch);
    if constexpr (sizeof(Bin) == 1) {
      if (words && patch.n_rows >= kFewestPacked) return PackedRows(patch);
    }
    OneOutput(patch);
  }

 private:
  static constexpr int64_t kRowsAhead = 16;
  static constexpr int64_t kFewestPacked = 1024;  // fewer do not pay for unpacking the bins
  static constexpr int64_t kMostPacked = 8192;    // more could overflow 64 bits

  // Without forced inlining GCC drops the call, as one that has no effect.
  __attribute__((always_inline)) void Prefetch(const Patch& patch, int64_t i) const {
    const int64_t row = patch.rows[std::min(i, patch.n_rows - 1)];
    __builtin_prefetch(bins + row * features + patch.first_feature, 0, 2);
    __builtin_prefetch(bins + row * features + patch.end_feature - 1, 0, 2);
    if (words) return __builtin_prefetch(words + row, 0, 2);
    __builtin_prefetch(g + row, 0, 2);
    __builtin_prefetch(curvature + row, 0, 2);
  }

  // Each field goes into the mantissa of 2⁵², which is then taken off. g's sign bit is flipped to that end.
  Lanes Unpacked(uint64_t word) const {
    typedef uint64_t Bits __attribute__((vector_size(sizeof(Lanes))));
    constexpr uint64_t k25 = (1 << 25) - 1;
    const Bits fields = (Bits{} + word) >> Bits{0, 39, 14, 0} & Bits{(1 << 14) - 1, k25, k25, 0};
    const Lanes::Vector zero{0x1p52, 0x1p52 + 0x1p24, 0x1p52, 0x1p52};
    return {(Lanes::Vector(fields ^ Bits(zero)) - zero) * Lanes::Vector{1, g_step, curvature_step, 0}};
  }

  // Adds the rows' words to a table of words, and then that table to the histogram.
  void PackedRows(const Patch patch) const {
    constexpr int64_t kBlock = 256, kPass = 16;  // a pass's bins fit in the nearest cache
    const Accumulator self = *this;
    const int64_t span = patch.end_feature - patch.first_feature, passes = CeilDiv(span, kPass);
    const bool scattered = span < features || patch.rows[patch.n_rows - 1] - patch.rows[0] > 1.2 * patch.n_rows;
    uint64_t table[kSpanFeatures][256], widened[kBlock];
    int32_t exact[kMostPacked];
    for (int64_t part = 0, parts = CeilDiv(patch.n_rows, kMostPacked); part < parts; ++part) {
      const int64_t end = patch.n_rows * (part + 1) / parts;
      int64_t n_exact = 0;
      std::memset(table, 0, span * sizeof(table[0]));
      for (int64_t first = patch.n_rows * part / parts; first < end; first += kBlock) {
        const int64_t size = std::min(kBlock, end - first);
        const int32_t *rows = patch.rows + first, *ahead = patch.rows + std::min(first + size, patch.n_rows - size);
        for (int64_t i = 0; i < size; ++i) {
          const int32_t word = self.words[rows[i]];
          widened[i] = Widened(word);
          if (__builtin_expect(!word, 0)) widened[i] = 0, exact[n_exact++] = rows[i];
        }
        for (int64_t pass = 0; pass < passes; ++pass) {
          const int64_t from = span * pass / passes;
          const Block block{bins + patch.first_feature + from, rows, scattered && !pass ? ahead : nullptr,
                            words, widened, size, features, span};
          WithSize<kPass>(span * (pass + 1) / passes - from, [&](auto k) { AddWords<k>(block, table + from); });
        }
      }
      for (int64_t f = 0; f < span; ++f) {
        const int32_t* cell = offset + patch.first_feature + f;
        for (int64_t bin = 0, size = std::min(256, cell[1] - cell[0]), at = cell[0]; bin < size; ++bin) {
          patch.histogram[at + bin] += self.Unpacked(table[f][bin]);
        }
      }
      OneOutput({exact, n_exact, patch.first_feature, patch.end_feature, patch.histogram});
    }
  }

  // Copies a block of rows side by side, then adds it to a few features at a time, whose bins fit in
  // the nearest cache. Meanwhile the next block's rows are fetched.
  void OneOutput(const Patch patch) const {
    constexpr int64_t kBlock = 2048;
    Lanes::Vector statistics[kBlock];
    Bin copies[kSpanFeatures / kGroup][kBlock + 8][kGroup];  // the 8 keeps the groups in different cache sets
    const Accumulator self = *this;
    const int64_t span = patch.end_feature - patch.first_feature, groups = span / kGroup;
    for (int64_t first = 0; first < patch.n_rows; first += kBlock) {
      const int64_t rows = std::min(kBlock, patch.n_rows - first);
      const bool scattered = patch.rows[first + rows - 1] - patch.rows[first] > 2 * rows;
      for (int64_t i = 0; i < rows; ++i) {
        if (scattered && first == 0) self.Prefetch(patch, i + kRowsAhead);
        const int64_t row = patch.rows[first + i];
        const Bin* bin = self.bins + row * self.features + patch.first_feature;
        statistics[i] = self.words && self.words[row] ? self.Unpacked(Widened(self.words[row])).v
                                                      : Lanes::Vector{1, self.g[row], self.curvature[row], 0};
        for (int64_t k = 0; k < groups; ++k) std::memcpy(copies[k][i], bin + k * kGroup, sizeof(copies[k][i]));
        for (int64_t f = groups * kGroup; f < span; ++f) copies[groups][i][f % kGroup] = bin[f];
      }
      for (int64_t k = 0, passes = CeilDiv(span, kGroup); k < passes; ++k) {
        WithSize<kGroup>(span - k * kGroup, [&](auto size) {
          constexpr int kSize = decltype(size)::value;
          Lanes* cells[kSize];
          for (int j = 0; j < kSize; ++j) cells[j] = patch.histogram + offset[patch.first_feature + k * kGroup + j];
          for (int64_t from = 0; from < rows; from += kGroup * passes) {
            if (scattered && first + kBlock < patch.n_rows) {
              for (int j = 0; j < kGroup; ++j) self.Prefetch(patch, first + kBlock + from + k * kGroup + j);
            }
            for (int64_t i = from; i < std::min(rows, from + kGroup * passes); ++i) {
              const Lanes row{statistics[i]};
              uint32_t bin[kSize];
              for (int j = 0; j < kSize; ++j) bin[j] = copies[k][i][j];
              for (int j = 0; j < kSize; ++j) cells[j][bin[j]] += row;
            }
          }
        });
      }
    }
  }

  void ManyChannels(const Patch patch) const {
    std::vector<double> channels(width * kLanes);
    channels[0] = 1;
    const auto* statistics = reinterpret_cast<const Lanes*>(channels.data());
    for (int64_t i = 0; i < patch.n_rows; ++i) {
      Prefetch(patch, i + kRowsAhead);
      const int64_t row = patch.rows[i];
      for (int64_t c = 0; c < g_channels; ++c) channels[1 + c] = g[c * n + row];
      for (int64_t c = 0; c < curvature_channels; ++c) channels[1 + g_channels + c] = curvature[c * n + row];
      for (int64_t f = patch.first_feature; f < patch.end_feature; ++f) {
        Lanes* cell = patch.histogram + (offset[f] + bins[row * features + f]) * width;
        for (int64_t v = 0; v < width; ++v) cell[v] += statistics[v];
      }
    }
  }
};

}  // namespace jaxboost
