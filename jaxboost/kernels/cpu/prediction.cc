// Sums a forest's trees on raw feature values. Python calls this through ctypes, with no XLA.
//
// Every route adds coefficient · value to a row's score in the order of the trees, so the bits of
// a prediction depend neither on the other rows nor on the processor.
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <unordered_map>

#include "binning.h"
#include "lookup.h"
#include "sliced_column.h"

namespace jaxboost::prediction {
namespace {

using binning::Matrix;
using traversal::Bitmap;
using traversal::SlicedColumn;
using traversal::SlicedTree;
using traversal::Tree;

// See `BinnedTrees` in kernels/host.py, which owns these arrays.
struct Arrays {
  int64_t n_features, n_trees, n_outputs, width, words, bin_bytes;
  const int32_t *columns, *edge_offsets;
  const float* edges32;
  const double* edges64;
  const int32_t *feature, *threshold;
  const bool* missing_left;
  const uint32_t* subset;
  const int32_t *parent, *offsets, *output;
  const double* value;
};

constexpr int64_t kFewRows = 16;  // fewer than this walk down the trees, one row at a time
constexpr int64_t kManyTests = 6;  // of one feature, which repay a `SlicedColumn`

// Room in `storage` for n zeros that start on a cache line.
template <class T>
T* Aligned(std::vector<T>& storage, int64_t n) {
  constexpr uintptr_t kLine = 64;
  storage.resize(n + kLine / sizeof(T));
  return storage.data() + -reinterpret_cast<uintptr_t>(storage.data()) % kLine / sizeof(T);
}

class Forest {
 public:
  explicit Forest(const Arrays& arrays) : arrays_(arrays), tests_of_feature_(arrays.n_features) {
    std::vector<int64_t> order(arrays.n_trees);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t t : order) {
      const int64_t first = arrays.offsets[t];
      trees_.emplace_back([&](int64_t s) { return RuleOf(first + s); }, arrays.parent + first,
                          arrays.offsets[t + 1] - first, arrays.words, arrays.bin_bytes);
    }
    std::stable_sort(order.begin(), order.end(),
                     [&](int64_t a, int64_t b) { return arrays.output[a] < arrays.output[b]; });
    TestIndex index;
    for (int64_t t : order) terms_.push_back(MakeTerm(t, index));
  }

  const Tree& tree(int64_t t) const { return trees_[t]; }
  int64_t bin_bytes() const { return arrays_.bin_bytes; }

  // Writes Σ coefficient · tree as [n, outputs].
  template <class Bin>
  void Sum(const Matrix& x, int64_t n, const double* coefficients, double* out) const {
    binning::Edges edges{arrays_.edges64, arrays_.edge_offsets, arrays_.columns,
                         arrays_.n_features};
    if (x.value_bytes == sizeof(float)) edges.values = arrays_.edges32;
    const int64_t outputs = arrays_.n_outputs;
    if (n < kFewRows) {
      std::vector<Bin> bins(edges.features * n);
      binning::BinRows(x, edges, 0, n, sizeof(Bin), bins.data(), n);
      for (int64_t r = 0; r < n; ++r) SumRow(bins.data() + r, n, coefficients, out + r * outputs);
      return;
    }
    std::vector<Bin> bin_storage;  // in a short block, the rows past the last keep valid bins
    Bin* bins = Aligned(bin_storage, edges.features * kBlockRows);
    int64_t n_tests = 0;
    for (const Term& term : terms_) n_tests = coefficients[term.tree] ? term.n_tests : n_tests;
    const std::unique_ptr<Bitmap[]> tests(new Bitmap[n_tests]);
    std::vector<double> score_storage;
    double* scores = Aligned(score_storage, outputs * kBlockRows);
    for (int64_t first = 0; first < n; first += kBlockRows) {
      const int64_t rows = std::min(kBlockRows, n - first);
      binning::BinRows(x, edges, first, rows, sizeof(Bin), bins, kBlockRows);
      std::fill_n(scores, outputs * kBlockRows, 0.0);
      WideVectorised([&] { SumBlock(bins, rows, coefficients, tests.get(), n_tests, scores); });
      for (int64_t k = 0; k < outputs; ++k) {
        double* column = out + first * outputs + k;
        for (int64_t r = 0; r < rows; ++r) column[r * outputs] = scores[k * kBlockRows + r];
      }
    }
  }

 private:
  // A tree, prepared for blocks of rows. A row's key is its path in a sliced tree, else its leaf.
  struct Term {
    int64_t tree, n_keys, n_tests;  // it and the terms before it need the first `n_tests` tests
    std::optional<SlicedTree> sliced;
    std::vector<double> values;  // [width, keys]
  };

  // Terms that add to the same outputs, with each row's key in each.
  struct Group {
    const Term* terms[kGroup];
    int size = 0;
    alignas(64) Keys keys = {};
    alignas(64) Tables tables = {};  // coefficient · value, by key
  };

  // The distinct tests of the sliced trees are numbered in order of first use.
  struct Test {
    Rule rule;
    int32_t number;
  };

  using TestIndex = std::unordered_map<std::string, int32_t>;

  Rule RuleOf(int64_t split) const {
    return {arrays_.feature[split], arrays_.threshold[split], arrays_.missing_left[split],
            arrays_.subset + split * arrays_.words};
  }

  const double* LeafValues(int64_t t, int64_t leaf) const {
    return arrays_.value + (arrays_.offsets[t] + t + leaf) * arrays_.width;
  }

  int32_t FindOrAddTest(const Rule& rule, TestIndex& index) {
    const int32_t fields[] = {rule.feature, rule.threshold, rule.missing_left};
    std::string key(reinterpret_cast<const char*>(fields), sizeof(fields));
    if (rule.categorical()) {
      key.append(reinterpret_cast<const char*>(rule.subset), arrays_.words * sizeof(uint32_t));
    }
    const auto [entry, added] = index.try_emplace(std::move(key), n_tests_);
    if (added) tests_of_feature_[rule.feature].push_back({rule, n_tests_++});
    return entry->second;
  }

  Term MakeTerm(int64_t t, TestIndex& index) {
    const int64_t n_leaves = trees_[t].splits().size() + 1;
    Term term{t, n_leaves, 0, std::nullopt, {}};
    if (SlicedTree::Suits(trees_[t])) {
      term.sliced.emplace(trees_[t], [&](const Rule& rule) { return FindOrAddTest(rule, index); });
      term.n_keys = term.sliced->n_paths();
    }
    term.n_tests = n_tests_;
    term.values.resize(arrays_.width * term.n_keys);
    for (int64_t leaf = 0; leaf < n_leaves; ++leaf) {
      const int64_t key = term.sliced ? term.sliced->path_of_leaf(leaf) : leaf;
      for (int64_t k = 0; k < arrays_.width; ++k) {
        term.values[k * term.n_keys + key] = LeafValues(t, leaf)[k];
      }
    }
    return term;
  }

  // Walks down a group of trees in step, so that their loads overlap.
  template <class Bin>
  void SumRow(const Bin* bins, int64_t stride, const double* coefficients, double* scores) const {
    std::fill_n(scores, arrays_.n_outputs, 0.0);
    for (int64_t first = 0; first < arrays_.n_trees; first += kGroup) {
      const int size = std::min<int64_t>(kGroup, arrays_.n_trees - first);
      int32_t at[kGroup];
      for (int j = 0; j < size; ++j) at[j] = coefficients[first + j] ? tree(first + j).root() : ~0;
      for (bool walking = true; walking;) {
        walking = false;
        for (int j = 0; j < size; ++j) {
          if (at[j] >= 0) at[j] = tree(first + j).Descend(at[j], bins, stride);
          walking |= at[j] >= 0;
        }
      }
      for (int j = 0; j < size; ++j) {
        const int64_t t = first + j;
        const double* value = LeafValues(t, ~at[j]);
        double* score = scores + arrays_.output[t];
        for (int64_t k = 0; k < arrays_.width; ++k) score[k] += coefficients[t] * value[k];
      }
    }
  }

  // Adds to `scores` [outputs, kBlockRows]. `tests` is room for a bitmap of each test in use.
  template <class Bin>
  void SumBlock(const Bin* bins, int64_t rows, const double* coefficients, Bitmap* tests,
                int64_t n_tests, double* scores) const {
    for (int64_t feature = 0; feature < arrays_.n_features; ++feature) {
      TestColumn(tests_of_feature_[feature], n_tests, bins + feature * kBlockRows, tests);
    }

    Group group;
    for (const Term& term : terms_) {
      if (coefficients[term.tree] == 0) continue;
      if (group.size && !Joins(term, group)) AddGroup(group, rows, coefficients, scores);
      if (term.sliced) {
        term.sliced->Paths(tests, group.keys[group.size]);
        group.terms[group.size++] = &term;
        continue;
      }
      int32_t leaves[kBlockRows];
      FindLeaves(tree(term.tree), bins, sizeof(Bin), kBlockRows, rows, leaves);
      if (term.n_keys <= kMaxKeys) {
        std::copy_n(leaves, rows, group.keys[group.size]);
        group.terms[group.size++] = &term;
      } else {
        AddTerm(term, leaves, rows, coefficients[term.tree], scores);
      }
    }
    if (group.size) AddGroup(group, rows, coefficients, scores);
  }

  // Evaluates those of one feature's tests that are among the first `n_tests`.
  template <class Bin>
  void TestColumn(const std::vector<Test>& own, int64_t n_tests, const Bin* column,
                  Bitmap* bitmaps) const {
    const Test* first = own.data();
    const Test* end = std::partition_point(
        first, first + own.size(), [&](const Test& test) { return test.number < n_tests; });
    if constexpr (sizeof(Bin) == 1) {
      traversal::WithRegisters([&](auto registers) {
        if (end - first < kManyTests) return;
        const SlicedColumn<decltype(registers)> sliced(column);
        for (; first < end && !first->rule.categorical(); ++first) {
          sliced.Test(first->rule, bitmaps[first->number]);
        }
      });
    }
    for (; first < end; ++first) {
      TestBlock(first->rule, arrays_.words, column, bitmaps + first->number);
    }
  }

  bool Joins(const Term& term, const Group& group) const {
    return group.size < kGroup && term.n_keys <= kMaxKeys &&
           arrays_.output[term.tree] == arrays_.output[group.terms[0]->tree];
  }

  // For a tree with too many leaves to join a group.
  void AddTerm(const Term& term, const int32_t* leaves, int64_t rows, double coefficient,
               double* scores) const {
    for (int64_t k = 0; k < arrays_.width; ++k) {
      const double* values = term.values.data() + k * term.n_keys;
      double* __restrict score = scores + (arrays_.output[term.tree] + k) * kBlockRows;
      for (int64_t r = 0; r < rows; ++r) score[r] += coefficient * values[leaves[r]];
    }
  }

  // Adds the group's terms, and empties it.
  void AddGroup(Group& group, int64_t rows, const double* coefficients, double* scores) const {
    for (int64_t k = 0; k < arrays_.width; ++k) {
      int64_t n_keys = 0;
      for (int j = 0; j < group.size; ++j) {
        const Term& term = *group.terms[j];
        const double coefficient = coefficients[term.tree];
        const double* __restrict values = term.values.data() + k * term.n_keys;
        for (int64_t i = 0; i < term.n_keys; ++i) group.tables[j][i] = coefficient * values[i];
        n_keys = std::max(n_keys, term.n_keys);
      }
      double* score = scores + (arrays_.output[group.terms[0]->tree] + k) * kBlockRows;
      AddEntries(group.tables, group.keys, group.size, n_keys, rows, score);
    }
    group.size = 0;
  }

  Arrays arrays_;
  std::vector<Tree> trees_;
  std::vector<Term> terms_;  // by output, and then in the trees' order
  std::vector<std::vector<Test>> tests_of_feature_;  // by number
  int32_t n_tests_ = 0;
};

}  // namespace

// `arrays` points to an `Arrays`. Returns null if memory runs out.
extern "C" void* jaxboost_forest_new(const void* arrays) try {
  return new Forest(*static_cast<const Arrays*>(arrays));
} catch (const std::bad_alloc&) {
  return nullptr;
}

extern "C" void jaxboost_forest_delete(void* forest) { delete static_cast<Forest*>(forest); }

// Returns false if memory runs out.
extern "C" bool jaxboost_forest_sum(const void* handle, const char* data, int64_t value_bytes,
                                    int64_t row_stride, int64_t column_stride, int64_t n,
                                    const double* coefficients, double* out) try {
  const Forest& forest = *static_cast<const Forest*>(handle);
  const Matrix x{data, value_bytes, row_stride, column_stride};
  WithBinType(forest.bin_bytes(), [&](auto* type) {
    forest.Sum<std::remove_pointer_t<decltype(type)>>(x, n, coefficients, out);
  });
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// The leaves in one tree of bins [features, n].
extern "C" void jaxboost_forest_leaves(const void* handle, int64_t tree, const void* by_column,
                                       int64_t n, int32_t* out) {
  const Forest& forest = *static_cast<const Forest*>(handle);
  FindLeaves(forest.tree(tree), by_column, forest.bin_bytes(), n, n, out);
}

}  // namespace jaxboost::prediction
