// Feature values to bins: 0 for NaN, and otherwise 1 + the number of edges below the value.
#pragma once

#include "runtime.h"

namespace jaxboost::binning {

// A matrix of float32 or float64 in any layout. The strides are in bytes.
struct Matrix {
  const char* data;
  int64_t value_bytes, row_stride, column_stride;

  const char* at(int64_t row, int64_t column) const {
    return data + row * row_stride + column * column_stride;
  }
};

// Feature f is column `columns[f]` of the matrix, or column f if `columns` is null. Its sorted
// edges, which have the matrix's type, run from `offsets[f]` to `offsets[f + 1]`.
struct Edges {
  const void* values;
  const int32_t *offsets, *columns;
  int64_t features;
};

// Bins `rows` rows from `first` on. Feature f's bins start at `by_column + f * stride`.
void BinRows(const Matrix& x, const Edges& edges, int64_t first, int64_t rows, int64_t bin_bytes,
             void* by_column, int64_t stride);

}  // namespace jaxboost::binning
