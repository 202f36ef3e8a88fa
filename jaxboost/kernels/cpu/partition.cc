// Keeps each node's rows together, and in their first order, as a tree grows.
#include <cstring>
#include <vector>

#include "rule.h"
#include "threads.h"

namespace jaxboost {
namespace {

ffi::Error SelectRows(Flags chosen, ffi::Result<Ints> order, ffi::Result<Ints> count) {
  const int64_t n = Dim(chosen, 0);
  const bool* flag = chosen.typed_data();
  int32_t *rows = order->typed_data(), found = 0;
  Vectorised([&] {
    const auto* gap = static_cast<const bool*>(std::memchr(flag, 0, n));
    const int32_t leading = gap ? gap - flag : n;
    for (int32_t row = 0; row < leading; ++row) rows[row] = row;
    int32_t next = leading;
    for (int32_t row = leading; row < n; ++row) rows[next] = row, next += flag[row];
    found = next;
  });
  std::fill(rows + found, rows + n, 0);
  *count->typed_data() = found;
  return ffi::Error::Success();
}

struct Stretch {
  int64_t node, first, size, lefts, left_to, right_to;
};

// Writes the left rows up from the start of `sorted`, and the right rows down from its end.
template <class Bin, class GoesRight>
int64_t Separate(const int32_t* rows, int64_t n, const Bin* column, int32_t* sorted, const GoesRight goes_right) {
  constexpr int kTogether = 8;
  int32_t *left = sorted, *right = sorted + n - 1;
  const auto put = [&](int32_t row, int64_t side) { *left = *right = row, left += 1 - side, right -= side; };
  int64_t i = 0;
  for (; i + kTogether <= n; i += kTogether) {
    uint32_t sides = 0;
#pragma GCC unroll 8
    for (int j = 0; j < kTogether; ++j) sides |= uint32_t(goes_right(column[rows[i + j]])) << j;
#pragma GCC unroll 8
    for (int j = 0; j < kTogether; ++j) put(rows[i + j], sides >> j & 1);
  }
  for (; i < n; ++i) put(rows[i], goes_right(column[rows[i]]));
  return left - sorted;
}

ffi::Error Partition(ffi::ThreadPool pool, Ints feature, Ints threshold, Flags missing_left, Words subset,
                     Any by_column, Ints, Ints starts, Ints counts, ffi::Result<Ints> order,
                     ffi::Result<Ints> left_counts, ffi::Result<Ints> scratch) {
  constexpr int64_t kStretch = 8192;
  const Rules rules{feature, threshold, missing_left, subset};
  const int64_t nodes = Dim(starts, 0), n = Dim(by_column, 1);
  int32_t *rows = order->typed_data(), *sorted = scratch->typed_data(), *lefts = left_counts->typed_data();

  std::vector<Stretch> stretches;
  int64_t total = 0;
  for (int64_t node = 0; node < nodes; ++node) {
    const int64_t start = starts.typed_data()[node], count = counts.typed_data()[node];
    for (int64_t i = 0; i < count; i += kStretch) stretches.push_back({node, start + i, std::min(kStretch, count - i)});
    total += count;
  }
  WithBins(by_column, [&](auto* bins) {
    ParallelFor(pool, ThreadsFor(pool, 3 * total), stretches.size(), [&](int64_t i) {
      Stretch& s = stretches[i];
      const Rule rule = rules[s.node];
      const auto separate = [&](auto test) {
        return Separate(rows + s.first, s.size, bins + rule.feature * n, sorted + s.first, test);
      };
      s.lefts = rule.categorical() ? separate([rule](auto bin) { return rule.OutsideSubset(bin); })
                                   : separate([rule](auto bin) { return rule.AboveThreshold(bin); });
    });
  });

  std::fill_n(lefts, nodes, 0);
  for (Stretch& s : stretches) s.left_to = starts.typed_data()[s.node] + lefts[s.node], lefts[s.node] += s.lefts;
  for (Stretch& s : stretches) s.right_to = starts.typed_data()[s.node] + lefts[s.node] + s.first - s.left_to;
  ParallelFor(pool, ThreadsFor(pool, total / 2), stretches.size(), [&](int64_t i) {
    const Stretch& s = stretches[i];
    std::copy_n(sorted + s.first, s.lefts, rows + s.left_to);
    std::reverse_copy(sorted + s.first + s.lefts, sorted + s.first + s.size, rows + s.right_to);
  });
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_select_rows, SelectRows, ffi::Ffi::Bind().Arg<Flags>().Ret<Ints>().Ret<Ints>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxboost_partition, Partition,
    ThreadedWithRules().Arg<Any>().Arg<Ints>().Arg<Ints>().Arg<Ints>().Ret<Ints>().Ret<Ints>().Ret<Ints>());

}  // namespace jaxboost
