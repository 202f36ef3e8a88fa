// What every kernel shares: the choice of instruction set, and dispatch on element type.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <type_traits>
#include <vector>

#include "xla/ffi/api/ffi.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace jaxboost {

namespace ffi = xla::ffi;

using Any = ffi::AnyBuffer;
using Ints = ffi::Buffer<ffi::S32>;
using Flags = ffi::Buffer<ffi::PRED>;
using Words = ffi::Buffer<ffi::U32>;
using Doubles = ffi::Buffer<ffi::F64>;

// Four channels of one histogram bin, added in one instruction where the processor can.
constexpr int kLanes = 4;
struct __attribute__((packed, aligned(8), may_alias)) Lanes {
  typedef double Vector __attribute__((vector_size(8 * kLanes)));
  Vector v;

  void operator+=(const Lanes& other) { v = v + other.v; }
};

// Room for `n` lanes in `storage`, none of which straddles two cache lines.
inline Lanes* AlignedLanes(std::vector<double>& storage, int64_t n) {
  storage.resize(std::max<size_t>(storage.size(), (n + 1) * kLanes));
  const uintptr_t address = reinterpret_cast<uintptr_t>(storage.data());
  return reinterpret_cast<Lanes*>(storage.data() + -address % sizeof(Lanes) / sizeof(double));
}

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Buffer>
int64_t Dim(const Buffer& buffer, int axis) {
  return buffer.dimensions()[axis];
}

// `Vectorised` runs `body` compiled for AVX2 if this processor has it. `flatten` inlines all that
// the body calls, so that the callees are compiled for AVX2 too. Clang applies it to one level of
// calls only, so CMakeLists.txt raises Clang's limit for inlining.
//
// `WideVectorised` also tries AVX-512, for loops that gain from it. Asking for VBMI leaves out the
// early processors that slow their clock for 512-bit instructions. To test or time the AVX2 code
// on a processor that has both, set JAXBOOST_NO_AVX512.
#if defined(__x86_64__)
template <class Body>
__attribute__((target("avx2,bmi2"), flatten)) void WithAvx2(const Body& body) {
  body();
}

template <class Body>
__attribute__((target("avx2,bmi2,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi"), flatten))
void WithAvx512(const Body& body) {
  body();
}

template <class Body>
void Vectorised(const Body& body) {
  static const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  avx2 ? WithAvx2(body) : body();
}

inline bool HasAvx512() {
  static const bool avx512 = __builtin_cpu_supports("avx512vbmi") && !getenv("JAXBOOST_NO_AVX512");
  return avx512;
}

template <class Body>
void WideVectorised(const Body& body) {
  HasAvx512() ? WithAvx512(body) : Vectorised(body);
}
#else
template <class Body>
void Vectorised(const Body& body) {
  body();
}

template <class Body>
void WideVectorised(const Body& body) {
  body();
}
#endif

// Calls `body` with a null pointer to the bin type of that many bytes.
template <class Body>
void WithBinType(int64_t bytes, const Body& body) {
  if (bytes == 1) return body(static_cast<uint8_t*>(nullptr));
  if (bytes == 2) return body(static_cast<uint16_t*>(nullptr));
  body(static_cast<uint32_t*>(nullptr));
}

// Calls `body` with the buffer's data as a pointer to its own element type.
template <class Body>
void WithFloats(const Any& buffer, const Body& body) {
  if (buffer.element_type() == ffi::F32) return body(static_cast<float*>(buffer.untyped_data()));
  body(static_cast<double*>(buffer.untyped_data()));
}

template <class Body>
void WithBins(const Any& buffer, const Body& body) {
  if (buffer.element_type() == ffi::U8) return body(static_cast<uint8_t*>(buffer.untyped_data()));
  if (buffer.element_type() == ffi::U16) return body(static_cast<uint16_t*>(buffer.untyped_data()));
  body(static_cast<uint32_t*>(buffer.untyped_data()));
}

inline auto Threaded() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

}  // namespace jaxboost
