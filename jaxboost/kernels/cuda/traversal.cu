// Walks each row down a linked tree. A node is a split's index, or the complement of a leaf's.
#include "common.cuh"

extern "C" __global__ void find_leaves(Ints feature, Ints threshold, Flags missing_left,
                                       Words subset, Ints children, Ints root, Bins by_column,
                                       Array<int> leaf) {
  const SplitConditions conditions{feature, threshold, missing_left, subset};
  const int row = FirstItem();
  if (row >= leaf.shape[0]) return;
  int node = root[0];
  while (node >= 0) {
    node = children(node, conditions.GoesRight(node, by_column(feature[node], row)));
  }
  leaf[row] = ~node;
}
