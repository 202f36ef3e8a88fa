// Finds each row's leaf in one tree. All rows start in leaf 0, and split s moves those of leaf
// `parent[s]` that go right into the new leaf s + 1.
#pragma once

#include <cstring>
#include <vector>

#include "rule.h"

namespace jaxboost::traversal {

constexpr int64_t kBlockRows = 512;  // the most rows that `Tree::Leaves` takes
constexpr int64_t kStripRows = 256;  // as many leaves, a byte each, as stay in vector registers

typedef uint8_t Bytes __attribute__((vector_size(32)));

inline Bytes LookUp(Bytes table, Bytes index) {
#if defined(__clang__)
  for (size_t i = 0; i < sizeof(Bytes); ++i) index[i] = table[index[i]];
  return index;
#else
  return __builtin_shuffle(table, index);
#endif
}

// For a categorical split and a strip of rows, sets `right` to 255 or 0.
template <class Bin>
void TestSubset(const Rule& rule, int64_t words, const Bin* bins, uint8_t* __restrict right) {
  if constexpr (sizeof(Bin) == 1) {
    Bytes subset = {};
    std::memcpy(&subset, rule.subset, std::min(sizeof(subset), words * sizeof(uint32_t)));
    const Bytes bit = {1, 2, 4, 8, 16, 32, 64, 128};
    for (int64_t r = 0; r < kStripRows; r += sizeof(Bytes)) {
      Bytes bin;
      std::memcpy(&bin, bins + r, sizeof(bin));
      const Bytes outside = Bytes((LookUp(subset, bin >> 3) & LookUp(bit, bin & 7)) == 0);
      std::memcpy(right + r, &outside, sizeof(outside));
    }
  } else {
    for (int64_t r = 0; r < kStripRows; ++r) right[r] = -rule.OutsideSubset(bins[r]);
  }
}

class Tree {
 public:
  // A child is a split's index, or the complement of a leaf's.
  struct Split {
    Rule rule;
    int32_t parent, child[2];
  };

  // `rules(s)` is the test of split s, whose subset has that many `words`.
  template <class Rules>
  Tree(const Rules& rules, const int32_t* parents, int64_t n_splits, int64_t words,
       int64_t bin_bytes)
      : splits_(n_splits), words_(words) {
    std::vector<int32_t> top(n_splits + 1);  // the first node below which each leaf's rows lie
    for (int64_t leaf = 0; leaf <= n_splits; ++leaf) top[leaf] = ~leaf;
    int64_t cost = n_splits;
    for (int64_t s = n_splits - 1; s >= 0; --s) {
      splits_[s] = {rules(s), parents[s], {top[parents[s]], top[s + 1]}};
      top[parents[s]] = s;
      if (splits_[s].rule.categorical() && bin_bytes > 1) cost += 16;
    }
    // A sweep tests every split on every row, which is cheap unless it looks up wide bins in a
    // subset. A walk tests only the splits on a row's path, but one row at a time.
    sweeps_ = cost < 256;
  }

  const std::vector<Split>& splits() const { return splits_; }
  bool sweeps() const { return sweeps_; }
  int32_t root() const { return splits_.empty() ? ~0 : 0; }

  // The child of split `at` that a row goes to, whose bins are `stride` apart.
  template <class Bin>
  int32_t Descend(int32_t at, const Bin* bins, int64_t stride) const {
    const Split& split = splits_[at];
    return split.child[split.rule.GoesRight(bins[split.rule.feature * stride])];
  }

  // Writes the leaves of n rows, whose columns are `stride` apart.
  template <class Bin>
  void Leaves(const Bin* bins, int64_t stride, int64_t n, int32_t* leaf) const {
    int64_t done = 0;
#if defined(__x86_64__)
    if constexpr (sizeof(Bin) == 1) {
      if (sweeps_ && n == kBlockRows && HasAvx512()) return SweepWithMasks(bins, stride, leaf);
    }
#endif
    for (; sweeps_ && done + kStripRows <= n; done += kStripRows) {
      Sweep(bins + done, stride, leaf + done);
    }
    Walk(bins + done, stride, n - done, leaf + done);
  }

 private:
  template <class Bin>
  void Sweep(const Bin* bins, int64_t stride, int32_t* out) const {
    alignas(64) uint8_t leaf[kStripRows] = {}, right[kStripRows];
    uint8_t to = 0;
    for (const Split& split : splits_) {
      const Rule rule = split.rule;
      const Bin* column = bins + rule.feature * stride;
      const uint8_t from = split.parent;
      ++to;
      // The new leaf has the highest number so far, so a maximum moves rows to it.
      const auto move = [&](const auto& goes_right) {
        for (int r = 0; r < kStripRows; ++r) {
          leaf[r] = std::max<uint8_t>(leaf[r], (leaf[r] == from) & goes_right(r) ? to : 0);
        }
      };
      if (rule.categorical()) {
        TestSubset(rule, words_, column, right);
        move([&](int r) { return right[r] != 0; });
      } else {
        move([&](int r) { return rule.AboveThreshold(column[r]); });
      }
    }
    std::copy_n(leaf, kStripRows, out);
  }

#if defined(__x86_64__)
  // `Sweep` for a whole block of one-byte bins. With AVX-512's masks, a split takes four
  // instructions for 64 rows, and the leaves stay in registers.
  __attribute__((target("avx512f,avx512bw,avx512vbmi")))
  void SweepWithMasks(const uint8_t* bins, int64_t stride, int32_t* out) const {
    constexpr int kVectors = kBlockRows / 64;
    const __mmask64 subset_bytes = (uint64_t(1) << 4 * std::min<int64_t>(words_, 8)) - 1;
    const __m512i bits = _mm512_set1_epi64(0x8040201008040201);
    __m512i leaf[kVectors] = {}, to = {};
    for (const Split& split : splits_) {
      const Rule& rule = split.rule;
      const uint8_t* column = bins + rule.feature * stride;
      const __m512i from = _mm512_set1_epi8(split.parent);
      to = _mm512_add_epi8(to, _mm512_set1_epi8(1));
      if (rule.categorical()) {
        const __m512i subset = _mm512_maskz_loadu_epi8(subset_bytes, rule.subset);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const __m512i bin = _mm512_loadu_si512(column + 64 * v);
          const __mmask64 here = _mm512_cmpeq_epi8_mask(leaf[v], from);
          const __m512i index = _mm512_srli_epi16(bin, 3) & _mm512_set1_epi8(31);
          const __m512i byte = _mm512_maskz_permutexvar_epi8(here, index, subset);
          const __m512i bit = _mm512_maskz_permutexvar_epi8(here, bin, bits);
          leaf[v] = _mm512_mask_mov_epi8(leaf[v], _mm512_mask_testn_epi8_mask(here, byte, bit), to);
        }
      } else {  // as in `Rule::AboveThreshold`, but with no sign
        const __m512i shift = _mm512_set1_epi8(!rule.missing_left);
        const __m512i threshold = _mm512_set1_epi8(rule.threshold - !rule.missing_left);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          const __m512i bin = _mm512_sub_epi8(_mm512_loadu_si512(column + 64 * v), shift);
          const __mmask64 here = _mm512_cmpeq_epi8_mask(leaf[v], from);
          const __mmask64 right = _mm512_mask_cmpgt_epu8_mask(here, bin, threshold);
          leaf[v] = _mm512_mask_mov_epi8(leaf[v], right, to);
        }
      }
    }
    uint8_t bytes[kBlockRows];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) _mm512_storeu_si512(bytes + 64 * v, leaf[v]);
    std::copy_n(bytes, kBlockRows, out);
  }
#endif

  // Takes all the rows down a level at a time, so that their loads overlap.
  template <class Bin>
  void Walk(const Bin* bins, int64_t stride, int64_t n, int32_t* leaf) const {
    int32_t at[kBlockRows], walking[kBlockRows];
    for (int32_t r = 0; r < n; ++r) {
      walking[r] = r;
      at[r] = root();
    }
    for (int64_t n_walking = splits_.empty() ? 0 : n; n_walking;) {
      for (int64_t i = 0; i < n_walking; ++i) {
        const int32_t r = walking[i];
        at[r] = Descend(at[r], bins + r, stride);
      }
      int64_t kept = 0;
      for (int64_t i = 0; i < n_walking; ++i) {
        const int32_t r = walking[i];
        walking[kept] = r;
        kept += at[r] >= 0;
      }
      n_walking = kept;
    }
    for (int64_t r = 0; r < n; ++r) leaf[r] = ~at[r];
  }

  std::vector<Split> splits_;
  int64_t words_;
  bool sweeps_;
};

// Writes the leaves of any number of rows.
void FindLeaves(const Tree& tree, const void* by_column, int64_t bin_bytes, int64_t stride,
                int64_t n, int32_t* leaf);

}  // namespace jaxboost::traversal
