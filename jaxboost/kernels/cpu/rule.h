// The test that a split applies to a row's bin; see `Rule` in kernels/layout.py.
#pragma once

#include "runtime.h"

namespace jaxboost {

struct Rule {
  int32_t feature, threshold;
  bool missing_left;
  const uint32_t* subset;

  bool categorical() const { return threshold < 0; }

  bool OutsideSubset(uint32_t bin) const { return !(subset[bin / 32] >> bin % 32 & 1); }

  // Missing is bin 0. To send it right, subtract one and let it wrap around to the largest bin.
  // Both sides also move by half the range, since AVX2 compares only with a sign.
  template <class Bin>
  bool AboveThreshold(Bin bin) const {
    using Signed = std::make_signed_t<Bin>;
    const Bin shift = (Bin(1) << (8 * sizeof(Bin) - 1)) + !missing_left;
    return Signed(bin - shift) > Signed(threshold - shift);
  }

  template <class Bin>
  bool GoesRight(Bin bin) const {
    return categorical() ? OutsideSubset(bin) : AboveThreshold(bin);
  }
};

struct Rules {
  Ints feature, threshold;
  Flags missing_left;
  Words subset;

  Rule operator[](int64_t i) const {
    return {feature.typed_data()[i], threshold.typed_data()[i], missing_left.typed_data()[i],
            subset.typed_data() + i * Dim(subset, 1)};
  }
};

inline auto ThreadedWithRules() {
  return Threaded().Arg<Ints>().Arg<Ints>().Arg<Flags>().Arg<Words>();
}

}  // namespace jaxboost
