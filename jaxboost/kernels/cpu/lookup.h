// Adds to each row's score one entry from each of several small tables.
#pragma once

#include "traversal.h"

namespace jaxboost::prediction {

using traversal::kBlockRows;

constexpr int kGroup = 8;          // trees that are handled together
constexpr int64_t kMaxKeys = 256;  // leaves or paths that a byte can tell apart

using Keys = uint8_t[kGroup][kBlockRows];
using Tables = double[kGroup][kMaxKeys];

#if defined(__x86_64__)
// For keys below 64. A table then fits in eight registers, where permutes look up eight rows.
__attribute__((target("avx512f"))) inline void AddFromRegisters(const double* table,
                                                                const uint8_t* keys, int64_t rows,
                                                                double* scores) {
  __m512d part[8];
  for (int i = 0; i < 8; ++i) part[i] = _mm512_loadu_pd(table + 8 * i);
  for (int64_t r = 0; r < rows; r += 8) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(keys + r));
    const __m512i key = _mm512_maskz_cvtepu8_epi64(0xFF, bytes);
    const __mmask8 bit4 = _mm512_test_epi64_mask(key, _mm512_set1_epi64(16));
    const __mmask8 bit5 = _mm512_test_epi64_mask(key, _mm512_set1_epi64(32));
    __m512d entry[4];
    for (int i = 0; i < 4; ++i) {
      entry[i] = _mm512_permutex2var_pd(part[2 * i], key, part[2 * i + 1]);
    }
    const __m512d low = _mm512_mask_blend_pd(bit4, entry[0], entry[1]);
    const __m512d high = _mm512_mask_blend_pd(bit4, entry[2], entry[3]);
    const __m512d value = _mm512_mask_blend_pd(bit5, low, high);
    _mm512_storeu_pd(scores + r, _mm512_add_pd(_mm512_loadu_pd(scores + r), value));
  }
}
#endif

// scores[r] += tables[j][keys[j][r]] for j = 0 … size − 1 in turn. Every key is below `n_keys`.
// Scores past `rows`, up to the block's end, may change too.
inline void AddEntries(const Tables& tables, const Keys& keys, int size, int64_t n_keys,
                       int64_t rows, double* __restrict scores) {
#if defined(__x86_64__)
  if (n_keys <= 64 && HasAvx512()) {
    for (int j = 0; j < size; ++j) AddFromRegisters(tables[j], keys[j], rows, scores);
    return;
  }
#endif
  if (size < kGroup) {
    for (int j = 0; j < size; ++j) {
      for (int64_t r = 0; r < rows; ++r) scores[r] += tables[j][keys[j][r]];
    }
    return;
  }
  for (int64_t r = 0; r < rows; ++r) {
    double sum = scores[r];
#pragma GCC unroll 8
    for (int j = 0; j < kGroup; ++j) sum += tables[j][keys[j][r]];
    scores[r] = sum;
    asm volatile("");  // keeps the loop scalar, since vector gathers are slower
  }
}

}  // namespace jaxboost::prediction
