// Finds the leaf of each row, in one tree or in a forest. Split s of a tree moves the rows of leaf
// `parent[s]` that go right into the new leaf s + 1.
#include <cstring>
#include <vector>

#include "rule.h"
#include "threads.h"

namespace jaxboost {
namespace {

constexpr int64_t kBlockRows = 1024, kStrip = 256;

typedef uint8_t Bytes __attribute__((vector_size(32)));
typedef int8_t SignedBytes __attribute__((vector_size(32)));

Bytes LookUp(Bytes table, Bytes index) {
#if defined(__clang__)
  for (size_t i = 0; i < sizeof(Bytes); ++i) index[i] = table[index[i]];
  return index;
#else
  return __builtin_shuffle(table, index);
#endif
}

class Tree {
 public:
  Tree(const Rules& rules, const int32_t* parents, int64_t first, int64_t splits, const Any& bins)
      : subset_bytes_(sizeof(uint32_t) * Dim(rules.subset, 1)) {
    int64_t subsets = 0;
    nodes_.reserve(splits);
    for (int64_t s = 0; s < splits; ++s) {
      nodes_.push_back({rules[first + s], parents[first + s], {}});
      subsets += nodes_[s].rule.categorical();
    }
    // A sweep pays for every split, but little unless it looks up wide bins. A walk pays more, for each level.
    sweeps_ = Dim(bins, 1) >= 32 && splits + (bins.element_type() == ffi::U8 ? 0 : 16 * subsets) < 256;
    if (sweeps_) return;
    std::vector<int32_t> top(splits + 1);
    for (int64_t leaf = 0; leaf <= splits; ++leaf) top[leaf] = ~leaf;
    for (int64_t s = splits - 1; s >= 0; --s) {
      Node& node = nodes_[s];
      node.child[0] = top[node.parent], node.child[1] = top[s + 1], top[node.parent] = s;
    }
  }

  // Calls `use` with the leaves of a block of `n` rows, whose columns are `stride` apart.
  template <class Bin, class Use>
  void Leaves(const Bin* bins, int64_t stride, int64_t n, const Use& use) const {
    if (sweeps_) {
      uint8_t leaf[kBlockRows];
      Sweep(bins, stride, n, leaf);
      return use(leaf);
    }
    int32_t leaf[kBlockRows];
    Walk(bins, stride, n, leaf);
    use(leaf);
  }

 private:
  struct Node {
    Rule rule;
    int32_t parent, child[2];  // a child is a split, or the complement of a leaf
  };

  template <class Bin>
  void Sweep(const Bin* bins, int64_t stride, int64_t n, uint8_t* __restrict leaf) const {
    int64_t done = 0;
    if constexpr (sizeof(Bin) == 1) {
      for (; done + kStrip <= n; done += kStrip) SweepInRegisters(bins + done, stride, leaf + done);
    }
    std::fill(leaf + done, leaf + n, 0);
    for (size_t s = 0; s < nodes_.size() && done < n; ++s) {
      const Rule rule = nodes_[s].rule;
      const uint8_t from = nodes_[s].parent, move = s + 1 - from;
      const Bin* __restrict column = bins + rule.feature * stride;
      if (rule.categorical()) {
        for (int64_t r = done; r < n; ++r) leaf[r] += -uint8_t((leaf[r] == from) & rule.OutsideSubset(column[r])) & move;
      } else {
        for (int64_t r = done; r < n; ++r) leaf[r] += (leaf[r] == from) & rule.AboveThreshold(column[r]) ? move : 0;
      }
    }
  }

  void SweepInRegisters(const uint8_t* bins, int64_t stride, uint8_t* out) const {
    Bytes leaf[kStrip / sizeof(Bytes)] = {}, to = {};
    for (const Node& node : nodes_) {
      const Rule& rule = node.rule;
      const uint8_t *column = bins + rule.feature * stride, from = node.parent;
      to += 1;
      const auto move = [&](const auto goes_right) {
#pragma GCC unroll 8
        for (size_t v = 0; v < kStrip / sizeof(Bytes); ++v) {
          Bytes bin;
          std::memcpy(&bin, column + v * sizeof(bin), sizeof(bin));
          const Bytes moved = Bytes(goes_right(bin) & (leaf[v] == from)) & to;
          leaf[v] = moved > leaf[v] ? moved : leaf[v];
        }
      };
      if (rule.categorical()) {
        Bytes subset = {};
        std::memcpy(&subset, rule.subset, std::min(sizeof(subset), subset_bytes_));
        const Bytes bit = {1, 2, 4, 8, 16, 32, 64, 128};
        move([&](Bytes bin) { return (LookUp(subset, bin >> 3) & LookUp(bit, bin & 7)) == 0; });
      } else {  // vectors compare with a sign, so bins and threshold both move down by 128
        const uint8_t shift = 128 + !rule.missing_left;
        const int8_t threshold = rule.threshold - shift;
        move([&](Bytes bin) { return SignedBytes(bin - shift) > threshold; });
      }
    }
    std::memcpy(out, leaf, kStrip);
  }

  template <class Bin>
  void Walk(const Bin* bins, int64_t stride, int64_t n, int32_t* at) const {
    int32_t walking[kBlockRows];
    for (int32_t r = 0; r < n; ++r) walking[r] = r, at[r] = nodes_.empty() ? ~0 : 0;
    for (int64_t left = nodes_.empty() ? 0 : n; left;) {
      for (int64_t i = 0; i < left; ++i) {
        const int32_t r = walking[i];
        const Node& node = nodes_[at[r]];
        at[r] = node.child[node.rule.GoesRight(bins[node.rule.feature * stride + r])];
      }
      int64_t still = 0;
      for (int64_t i = 0; i < left; ++i) {
        const int32_t r = walking[i];
        walking[still] = r, still += at[r] >= 0;
      }
      left = still;
    }
    for (int64_t r = 0; r < n; ++r) at[r] = ~at[r];
  }

  std::vector<Node> nodes_;
  size_t subset_bytes_;
  bool sweeps_;
};

ffi::Error FindLeaves(ffi::ThreadPool pool, Ints feature, Ints threshold, Flags missing_left, Words subset,
                      Ints parents, Ints splits, Any by_column, ffi::Result<Ints> out) {
  const int64_t n = Dim(by_column, 1);
  const Tree tree({feature, threshold, missing_left, subset}, parents.typed_data(), 0, *splits.typed_data(),
                  by_column);
  WithBins(by_column, [&](auto* bins) {
    ParallelFor(pool, ThreadsFor(pool, 2 * n), CeilDiv(n, kBlockRows), [&](int64_t block) {
      const int64_t first = block * kBlockRows, rows = std::min(kBlockRows, n - first);
      tree.Leaves(bins + first, n, rows, [&](auto* leaf) { std::copy_n(leaf, rows, out->typed_data() + first); });
    });
  });
  return ffi::Error::Success();
}

ffi::Error SumTrees(ffi::ThreadPool pool, Ints feature, Ints threshold, Flags missing_left, Words subset,
                    Ints parents, Ints offsets, Ints outputs, Doubles values, Doubles coefficients, Any by_column,
                    ffi::Result<Doubles> out) {
  const int64_t n = Dim(by_column, 1), n_outputs = Dim(*out, 0), width = Dim(values, 1);
  const int32_t* offset = offsets.typed_data();
  const Rules rules{feature, threshold, missing_left, subset};
  std::vector<std::pair<int64_t, Tree>> trees;
  for (int64_t t = 0; t < Dim(outputs, 0); ++t) {
    if (coefficients.typed_data()[t] == 0) continue;
    trees.emplace_back(t, Tree(rules, parents.typed_data(), offset[t], offset[t + 1] - offset[t], by_column));
  }
  WithBins(by_column, [&](auto* bins) {
    ParallelFor(pool, ThreadsFor(pool, 4 * n * trees.size()), CeilDiv(n, kBlockRows), [&](int64_t block) {
      const int64_t first = block * kBlockRows, rows = std::min(kBlockRows, n - first);
      for (int64_t k = 0; k < n_outputs; ++k) std::fill_n(out->typed_data() + k * n + first, rows, 0.0);
      for (const auto& entry : trees) {
        const int64_t t = entry.first;
        const double coefficient = coefficients.typed_data()[t];
        entry.second.Leaves(bins + first, n, rows, [&](auto* leaf) {
          for (int64_t k = 0; k < width; ++k) {
            const double* __restrict value = values.typed_data() + (offset[t] + t) * width + k;
            double* __restrict score = out->typed_data() + (outputs.typed_data()[t] + k) * n + first;
            if (width == 1) {
#pragma GCC unroll 2
              for (int64_t r = 0; r < rows; ++r) score[r] += coefficient * value[leaf[r]];
            } else {
              for (int64_t r = 0; r < rows; ++r) score[r] += coefficient * value[leaf[r] * width];
            }
          }
        });
      }
    });
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_find_leaves, FindLeaves,
                              ThreadedWithRules().Arg<Ints>().Arg<Ints>().Arg<Any>().Ret<Ints>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_sum_trees, SumTrees,
                              ThreadedWithRules().Arg<Ints>().Arg<Ints>().Arg<Ints>().Arg<Doubles>().Arg<Doubles>()
                                  .Arg<Any>().Ret<Doubles>());

}  // namespace jaxboost
