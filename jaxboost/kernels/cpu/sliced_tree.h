// Finds the leaves of 512 rows at once in a tree of depth at most 8, with one bit for each row.
//
// Each distinct test in a forest is evaluated once, into a bitmap of the rows that go right. A
// split is then an AND of that bitmap with the bitmap of the rows in its node. A row's turns spell
// a byte, its path: bit d is set if it went right at depth d.
#pragma once

#include "traversal.h"

namespace jaxboost::traversal {

constexpr int kMaxSlicedDepth = 8;

// Bit b of byte j stands for row 64 b + j. In this order, bytes and bits convert with no shuffles.
struct alignas(kBlockRows / 8) Bitmap {
  uint64_t words[kBlockRows / 64];
};

// A bitmap as whole vector registers. GCC would move a wider vector through memory.
template <int kBytes>
struct Registers {
  typedef uint64_t Vector __attribute__((vector_size(kBytes), may_alias));
  static constexpr int kCount = sizeof(Bitmap) / kBytes;

  static Vector* Of(Bitmap& bitmap) { return reinterpret_cast<Vector*>(&bitmap); }
  static const Vector* Of(const Bitmap& bitmap) { return reinterpret_cast<const Vector*>(&bitmap); }
};

// Calls `body` with the widest `Registers` that this processor has.
template <class Body>
void WithRegisters(const Body& body) {
#if defined(__x86_64__)
  HasAvx512() ? body(Registers<64>()) : body(Registers<32>());
#else
  body(Registers<16>());
#endif
}

// The rows of a block that a test sends right.
template <class Bin>
void TestBlock(const Rule rule, int64_t words, const Bin* column, Bitmap* out) {
  const auto pack = [&](const auto& goes_right) {
    uint8_t bytes[sizeof(Bitmap)];
#pragma GCC unroll 1
    for (size_t j = 0; j < sizeof(Bitmap); ++j) {
      uint8_t byte = 0;
#pragma GCC unroll 8
      for (int b = 0; b < 8; ++b) byte |= goes_right(b * sizeof(Bitmap) + j) ? 1 << b : 0;
      bytes[j] = byte;
    }
    std::memcpy(out, bytes, sizeof(Bitmap));
  };
  if (rule.categorical()) {
    uint8_t right[kBlockRows];
    for (int r = 0; r < kBlockRows; r += kStripRows) TestSubset(rule, words, column + r, right + r);
    pack([&](size_t r) { return right[r] != 0; });
  } else {
    pack([&](size_t r) { return rule.AboveThreshold(column[r]); });
  }
}

// Transposes 8 × 8 bits: bit b of each byte of `rows[d]` becomes bit d of that byte of `rows[b]`.
template <class R>
void TransposeBits(Bitmap* rows) {
  constexpr uint64_t kLowHalves[] = {0x5555555555555555, 0x3333333333333333, 0x0F0F0F0F0F0F0F0F};
  for (int v = 0; v < R::kCount; ++v) {
#pragma GCC unroll 3
    for (int stage = 0; stage < 3; ++stage) {
      const int step = 1 << stage;
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        if (i & step) continue;
        typename R::Vector &low = R::Of(rows[i])[v], &high = R::Of(rows[i + step])[v];
        const typename R::Vector swapped = ((low >> step) ^ high) & kLowHalves[stage];
        high ^= swapped;
        low ^= swapped << step;
      }
    }
  }
}

class SlicedTree {
 public:
  static bool Suits(const Tree& tree) {
    if (!tree.sweeps()) return false;
    std::vector<int> depth(tree.splits().size() + 1);  // of each leaf so far
    for (size_t s = 0; s < tree.splits().size(); ++s) {
      depth[s + 1] = ++depth[tree.splits()[s].parent];
      if (depth[s + 1] > kMaxSlicedDepth) return false;
    }
    return true;
  }

  // `test_of(rule)` is where a test's bitmap lies among those that `Paths` gets.
  template <class TestOf>
  SlicedTree(const Tree& tree, const TestOf& test_of) : path_of_leaf_(tree.splits().size() + 1) {
    std::vector<int> depth(path_of_leaf_.size());
    std::vector<Step> levels[kMaxSlicedDepth];
    for (size_t s = 0; s < tree.splits().size(); ++s) {
      const Tree::Split& split = tree.splits()[s];
      const int level = depth[split.parent];
      levels[level].push_back({test_of(split.rule), uint8_t(split.parent), uint8_t(s + 1)});
      path_of_leaf_[s + 1] = path_of_leaf_[split.parent] | 1 << level;
      depth[s + 1] = depth[split.parent] = level + 1;
      depth_ = std::max(depth_, level + 1);
    }
    for (int level = 0; level < kMaxSlicedDepth; ++level) {
      steps_.insert(steps_.end(), levels[level].begin(), levels[level].end());
      level_end_[level] = steps_.size();
    }
  }

  int64_t n_paths() const { return 1 << depth_; }
  uint8_t path_of_leaf(int64_t leaf) const { return path_of_leaf_[leaf]; }

  // Writes the path of each row of a block.
  void Paths(const Bitmap* tests, uint8_t* paths) const {
    WithRegisters([&](auto registers) { PathsIn<decltype(registers)>(tests, paths); });
  }

 private:
  struct Step {
    int32_t test;
    uint8_t from, to;
  };

  template <class R>
  void PathsIn(const Bitmap* tests, uint8_t* paths) const {
    using Vector = typename R::Vector;
    Bitmap in_leaf[1 << kMaxSlicedDepth], went_right[kMaxSlicedDepth];
    std::memset(in_leaf, 0xFF, sizeof(Bitmap));
    const Step* next = steps_.data();
    for (int level = 0; level < kMaxSlicedDepth; ++level) {
      const Step* end = steps_.data() + level_end_[level];
      const bool last = level + 1 >= depth_;  // no later split needs the last level's children
      Vector any[R::kCount] = {};
      for (; next < end; ++next) {
        const Step step = *next;
#pragma GCC unroll 4
        for (int v = 0; v < R::kCount; ++v) {
          const Vector rows = R::Of(in_leaf[step.from])[v];
          const Vector right = rows & R::Of(tests[step.test])[v];
          any[v] |= right;
          if (last) continue;
          R::Of(in_leaf[step.from])[v] = rows ^ right;
          R::Of(in_leaf[step.to])[v] = right;
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < R::kCount; ++v) R::Of(went_right[level])[v] = any[v];
    }
    TransposeBits<R>(went_right);
    for (int b = 0; b < 8; ++b) {
      std::memcpy(paths + b * sizeof(Bitmap), went_right + b, sizeof(Bitmap));
    }
  }

  std::vector<Step> steps_;  // level by level
  std::vector<uint8_t> path_of_leaf_;
  int depth_ = 0, level_end_[kMaxSlicedDepth];
};

}  // namespace jaxboost::traversal
