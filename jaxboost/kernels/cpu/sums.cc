// Sums over rows, in double precision. Rows are added in blocks of a fixed size and the blocks in
// order, so the bits depend neither on the threads nor on zeros that pad the end.
#include <vector>

#include "threads.h"

namespace jaxboost {
namespace {

constexpr int64_t kSumRows = 16'384;

template <class Term>
double BlockTotal(int64_t n, const Term& term) {
  constexpr int kChains = 16;
  double chain[kChains] = {}, total = 0;
  int64_t r = 0;
  for (; r + kChains <= n; r += kChains) {
    for (int j = 0; j < kChains; ++j) chain[j] += term(r + j);
  }
  for (int j = 0; r + j < n; ++j) chain[j] += term(r + j);
  for (const double part : chain) total += part;
  return total;
}

// `weights` has no channel, one for all, or one for each.
ffi::Error Total(ffi::ThreadPool pool, Any values, Any weights, ffi::Result<Doubles> out) {
  const int64_t channels = Dim(values, 0), n = Dim(values, 1), blocks = CeilDiv(n, kSumRows);
  std::vector<double> parts(channels * blocks);
  WithFloats(values, [&](auto* data) {
    ParallelFor(pool, ThreadsFor(pool, channels * n / 8), parts.size(), [&](int64_t i) {
      const int64_t channel = i / blocks, first = i % blocks * kSumRows, rows = std::min(kSumRows, n - first);
      const auto* value = data + channel * n + first;
      if (!Dim(weights, 0)) {
        parts[i] = BlockTotal(rows, [=](int64_t r) { return double(value[r]); });
        return;
      }
      const auto* weight = static_cast<decltype(data)>(weights.untyped_data()) + channel % Dim(weights, 0) * n + first;
      parts[i] = BlockTotal(rows, [=](int64_t r) { return double(value[r]) * weight[r]; });
    });
  });
  std::fill_n(out->typed_data(), channels, 0.0);
  for (size_t i = 0; i < parts.size(); ++i) out->typed_data()[i / blocks] += parts[i];
  return ffi::Error::Success();
}

// Neighbouring rows go to different copies of the table, so that a large leaf is not one long chain
// of additions. A row outside the sample goes to a last, unread entry.
constexpr int kCopies = 4;

// Adds kWidth channels, as one vector, to a table [leaves + 1, kCopies, kWidth].
template <int kWidth, class Value>
void AddByLeaf(const int32_t* leaf, const uint8_t* sampled, const Value* const* channel, int64_t first, int64_t end,
               uint32_t leaves, double* table) {
  typedef double Vector __attribute__((vector_size(8 * kWidth), aligned(8), may_alias));
  constexpr int64_t kBlock = 64;
  uint32_t cell[kBlock];
  double values[kBlock][kWidth];
  for (; first < end; first += kBlock) {
    const int64_t n = std::min(kBlock, end - first);
    for (uint32_t i = 0; i < n; ++i) {
      cell[i] = std::min<uint32_t>(leaf[first + i] | (sampled[first + i] - 1), leaves) * kCopies + i % kCopies;
    }
    for (int64_t i = 0; i < n; ++i) {
      for (int c = 0; c < kWidth; ++c) values[i][c] = channel[c][first + i];
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < n; ++i) reinterpret_cast<Vector*>(table)[cell[i]] += *reinterpret_cast<Vector*>(values[i]);
  }
}

// Under `vmap` every buffer has a first axis over the trees, of length 1 if they all share it.
ffi::Error LeafSums(ffi::ThreadPool pool, Ints leaf, Flags sampled, ffi::RemainingArgs arrays,
                    ffi::Result<Doubles> out) {
  const int tree_axes = out->dimensions().size() - 2;
  if (tree_axes > 1) return ffi::Error::InvalidArgument("sums by leaf cannot be under two levels of vmap");
  const int64_t trees = tree_axes ? Dim(*out, 0) : 1, n = Dim(leaf, tree_axes);
  const int64_t channels = Dim(*out, tree_axes), leaves = Dim(*out, tree_axes + 1);
  const int64_t block_rows = std::max(kSumRows, 64 * leaves), blocks = CeilDiv(n, block_rows);
  const int64_t width = channels < 3 ? channels : kLanes, groups = CeilDiv(channels, width);
  const auto start_of = [=](const auto& buffer, int64_t tree) -> int64_t {
    return tree_axes && Dim(buffer, 0) > 1 ? buffer.element_count() / trees * tree : 0;
  };
  std::vector<double> parts(trees * groups * blocks * leaves * width);
  WithFloats(*arrays.get<Any>(0), [&](auto* first_array) {
    std::vector<decltype(first_array)> channel;
    for (int64_t tree = 0; tree < trees; ++tree) {
      for (size_t a = 0; a < arrays.size(); ++a) {
        const Any array = *arrays.get<Any>(a);
        const auto own = static_cast<decltype(first_array)>(array.untyped_data()) + start_of(array, tree);
        for (int64_t c = 0; c < Dim(array, tree_axes); ++c) channel.push_back(own + c * n);
      }
      channel.resize((tree + 1) * groups * width, channel.back());
    }
    ParallelFor(pool, ThreadsFor(pool, 2 * n * groups * trees), trees * groups * blocks, [&](int64_t i) {
      thread_local std::vector<double> storage;
      double* table = reinterpret_cast<double*>(AlignedLanes(storage, (leaves + 1) * kCopies));
      std::fill_n(table, (leaves + 1) * kCopies * width, 0.0);
      const int64_t first = i % blocks * block_rows, tree = i / blocks / groups;
      const auto* flags = reinterpret_cast<const uint8_t*>(sampled.typed_data()) + start_of(sampled, tree);
      const auto add = [&](auto constant) {
        constexpr int kWidth = constant;
        AddByLeaf<kWidth>(leaf.typed_data() + start_of(leaf, tree), flags, &channel[i / blocks * width], first,
                          std::min(n, first + block_rows), leaves, table);
        double* part = parts.data() + i * leaves * kWidth;
        for (int64_t l = 0; l < leaves; ++l) {
          for (int j = 0; j < kCopies * kWidth; ++j) part[l * kWidth + j % kWidth] += table[l * kCopies * kWidth + j];
        }
      };
      if (width == 1) return add(std::integral_constant<int, 1>());
      width == 2 ? add(std::integral_constant<int, 2>()) : add(std::integral_constant<int, kLanes>());
    });
  });
  std::fill_n(out->typed_data(), trees * channels * leaves, 0.0);
  for (int64_t i = 0; i < trees * channels; ++i) {
    const int64_t c = i % channels, group = i / channels * groups + c / width;
    for (int64_t block = 0; block < blocks; ++block) {
      const double* part = parts.data() + (group * blocks + block) * leaves * width + c % width;
      for (int64_t l = 0; l < leaves; ++l) out->typed_data()[i * leaves + l] += part[l * width];
    }
  }
  return ffi::Error::Success();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_total, Total, Threaded().Arg<Any>().Arg<Any>().Ret<Doubles>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_leaf_sums, LeafSums,
                              Threaded().Arg<Ints>().Arg<Flags>().RemainingArgs().Ret<Doubles>());

}  // namespace jaxboost
