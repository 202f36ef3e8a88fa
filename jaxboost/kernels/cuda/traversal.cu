// Walks each row down linked trees. A node is a split's index, or the complement of a leaf's.
#include "common.cuh"

__device__ inline int LeafOf(const Rules& rules, const Ints& children, int node, const Bins& by_column, int row) {
  while (node >= 0) node = children(node, rules.GoesRight(node, by_column, row));
  return ~node;
}

extern "C" __global__ void find_leaves(Ints feature, Ints threshold, Flags missing_left, Words subset, Ints children,
                                       Ints roots, Bins by_column, Array<int> leaf) {
  const Rules rules{feature, threshold, missing_left, subset};
  for (i64 row = FirstItem(); row < leaf.shape[0]; row += ItemStride()) {
    leaf[row] = LeafOf(rules, children, roots[0], by_column, row);
  }
}

extern "C" __global__ void sum_trees(Ints feature, Ints threshold, Flags missing_left, Words subset, Ints children,
                                     Ints roots, Bins by_column, Ints output, Doubles value, Doubles coefficients,
                                     Array<double> scores) {
  const Rules rules{feature, threshold, missing_left, subset};
  for (i64 row = FirstItem(); row < scores.shape[1]; row += ItemStride()) {
    for (int k = 0; k < scores.shape[0]; ++k) scores(k, row) = 0;
    for (int tree = 0; tree < roots.shape[0]; ++tree) {
      if (coefficients[tree] == 0) continue;
      const int leaf = LeafOf(rules, children, roots[tree], by_column, row);
      for (int k = 0; k < value.shape[1]; ++k) scores(output[tree] + k, row) += coefficients[tree] * value(leaf, k);
    }
  }
}
