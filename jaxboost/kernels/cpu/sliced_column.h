// Compares a block's one-byte bins with many thresholds, at three operations on bitmaps for each.
//
// A bin is above a threshold if its high four bits are greater, or no less and its low four are
// greater. Those comparisons have only 16 outcomes each, which are tabulated once.
#pragma once

#include "sliced_tree.h"

namespace jaxboost::traversal {

template <class R>
class SlicedColumn {
 public:
  explicit SlicedColumn(const uint8_t* bins) {
    Bitmap bits[8];
    std::memcpy(bits, bins, sizeof(bits));
    TransposeBits<R>(bits);
    Tabulate(bits, low_at_least_);
    Tabulate(bits + 4, high_at_least_);
    for (int v = 0; v < R::kCount; ++v) {
      R::Of(missing_right_[false])[v] = ~(R::Of(high_at_least_[1])[v] | R::Of(low_at_least_[1])[v]);
    }
  }

  // The rows that a numeric test sends right.
  void Test(const Rule& rule, Bitmap& out) const {
    const unsigned threshold = rule.threshold;
    const Bitmap *high = high_at_least_ + threshold / 16, &low = low_at_least_[threshold % 16 + 1];
    const Bitmap& missing = missing_right_[rule.missing_left];
#pragma GCC unroll 4
    for (int v = 0; v < R::kCount; ++v) {
      R::Of(out)[v] = R::Of(high[1])[v] | (R::Of(high[0])[v] & R::Of(low)[v]) | R::Of(missing)[v];
    }
  }

 private:
  using Vector = typename R::Vector;

  // at_least[k] gets the rows whose four `bits` spell k or more. Each bit doubles the table.
  static void Tabulate(const Bitmap* bits, Bitmap* at_least) {
    for (int v = 0; v < R::kCount; ++v) {
      R::Of(at_least[0])[v] = ~Vector{};
      R::Of(at_least[1])[v] = Vector{};
#pragma GCC unroll 4
      for (int d = 0; d < 4; ++d) {
        const Vector bit = R::Of(bits[d])[v];
        for (int k = 1; k <= 1 << d; ++k) {
          R::Of(at_least[k + (1 << d)])[v] = R::Of(at_least[k])[v] & bit;
          R::Of(at_least[k])[v] |= bit;
        }
      }
    }
  }

  Bitmap low_at_least_[17], high_at_least_[17];
  Bitmap missing_right_[2] = {};  // by `Rule::missing_left`
};

}  // namespace jaxboost::traversal
