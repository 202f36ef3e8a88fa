// Each row's leaf in one tree, for the predictor and as an XLA handler.
#include "traversal.h"

#include "threads.h"

namespace jaxboost::traversal {
namespace {

ffi::Error FindLeavesHandler(ffi::ThreadPool pool, Ints feature, Ints threshold, Flags missing_left,
                             Words subset, Ints parents, Ints n_splits, Any by_column,
                             ffi::Result<Ints> out) {
  constexpr int64_t kTaskRows = 8 * kBlockRows;
  const int64_t n = Dim(by_column, 1);
  const Rules rules{feature, threshold, missing_left, subset};
  WithBins(by_column, [&](auto* bins) {
    const Tree tree([&](int64_t s) { return rules[s]; }, parents.typed_data(),
                    *n_splits.typed_data(), Dim(subset, 1), sizeof(*bins));
    ParallelFor(pool, ThreadsFor(pool, n), CeilDiv(n, kTaskRows), [&](int64_t task) {
      const int64_t first = task * kTaskRows, rows = std::min(kTaskRows, n - first);
      FindLeaves(tree, bins + first, sizeof(*bins), n, rows, out->typed_data() + first);
    });
  });
  return ffi::Error::Success();
}

}  // namespace

// Not inlined, so that its many variants are compiled once.
__attribute__((noinline)) void FindLeaves(const Tree& tree, const void* by_column,
                                          int64_t bin_bytes, int64_t stride, int64_t n,
                                          int32_t* leaf) {
  WithBinType(bin_bytes, [&](auto* type) {
    const auto* bins = static_cast<const std::remove_pointer_t<decltype(type)>*>(by_column);
    Vectorised([&] {
      for (int64_t first = 0; first < n; first += kBlockRows) {
        tree.Leaves(bins + first, stride, std::min(kBlockRows, n - first), leaf + first);
      }
    });
  });
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_find_leaves, FindLeavesHandler,
                              ThreadedWithRules().Arg<Ints>().Arg<Ints>().Arg<Any>().Ret<Ints>());

}  // namespace jaxboost::traversal
