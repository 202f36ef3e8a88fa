// Sorts a few thousand numbers with their indices. A comparison sort would mispredict half its branches.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace jaxboost {

// Reorders index[0…n) by key[0…n), keeping the order of equal keys. No key may be NaN.
inline void SortByKey(const double* key, int32_t* index, int64_t n) {
  constexpr int64_t kMaxCounted = 96;
  thread_local std::vector<int32_t> unsorted;
  unsorted.assign(index, index + n);
  const int32_t* given = unsorted.data();
  if (n <= kMaxCounted) {  // an item's place is the number that come before it
    for (int64_t i = 0; i < n; ++i) {
      int64_t place = 0;
      for (int64_t j = 0; j < n; ++j) place += (key[j] < key[i]) | ((key[j] == key[i]) & (j < i));
      index[place] = given[i];
    }
    return;
  }

  // A radix sort on the keys' top 32 bits, which are made to rise as the keys do. The low 32 bits
  // of an item are its position in `key`.
  thread_local std::vector<uint64_t> storage;
  storage.resize(std::max<size_t>(storage.size(), 2 * n));
  uint64_t *items = storage.data(), *spare = items + n;
  uint32_t starts[4][257] = {};
  for (int64_t i = 0; i < n; ++i) {
    const double unsigned_zero = key[i] + 0.0;
    int64_t bits;
    std::memcpy(&bits, &unsigned_zero, sizeof(bits));
    items[i] = uint64_t(bits ^ ((bits >> 63) | INT64_MIN)) >> 32 << 32 | i;
    for (int digit = 0; digit < 4; ++digit) ++starts[digit][1 + uint8_t(items[i] >> (32 + 8 * digit))];
  }
  for (int digit = 0; digit < 4; ++digit, std::swap(items, spare)) {
    uint32_t* start = starts[digit];
    for (int value = 0; value < 255; ++value) start[value + 1] += start[value];
    for (int64_t i = 0; i < n; ++i) spare[start[uint8_t(items[i] >> (32 + 8 * digit))]++] = items[i];
  }
  const auto less = [key](uint64_t a, uint64_t b) { return key[uint32_t(a)] < key[uint32_t(b)]; };
  for (int64_t first = 0, end; first < n; first = end) {
    for (end = first + 1; end < n && items[end] >> 32 == items[first] >> 32;) ++end;
    if (!std::is_sorted(items + first, items + end, less)) std::stable_sort(items + first, items + end, less);
  }
  for (int64_t i = 0; i < n; ++i) index[i] = given[uint32_t(items[i])];
}

}  // namespace jaxboost
