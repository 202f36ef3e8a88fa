// What CUDA C++ adds to C++, for a host compiler. It is included ahead of each unchanged .cu file.
#pragma once

namespace emulator {

struct Dim3 {
  unsigned x, y, z;
};

// Each returns once every thread of the block, or every lane of the warp, has called it.
void SyncBlock();
const unsigned long long* Gather(unsigned mask, unsigned long long own);  // gives each lane's `own`

// Ends the launch with an error.
[[noreturn]] void Fail(const char* why);

template <class T>
T FromLane(unsigned mask, T value, int lane) {
  unsigned long long bits = 0;
  __builtin_memcpy(&bits, &value, sizeof(T));
  __builtin_memcpy(&value, Gather(mask, bits) + lane, sizeof(T));
  return value;
}

inline unsigned LanesWith(unsigned mask, unsigned long long own, unsigned long long wanted) {
  const unsigned long long* all = Gather(mask, own);
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(all[lane] == wanted) << lane;
  return lanes;
}

template <class Array>
Array Next(void**& parameters) {
  if (!*parameters) Fail("too few arrays");
  const Array array = *static_cast<Array*>(*parameters++);
  if (array.itemsize != sizeof(*array.data)) Fail("an array of the wrong type");
  return array;
}

template <class... Arrays>
void Call(void (*kernel)(Arrays...), void** parameters) {
  struct InOrder {  // braces evaluate arguments from left to right
    InOrder(void (*kernel)(Arrays...), Arrays... arrays) { kernel(arrays...); }
  };
  InOrder{kernel, Next<Arrays>(parameters)...};
  if (*parameters) Fail("too many arrays");
}

}  // namespace emulator

extern emulator::Dim3 threadIdx, blockIdx, blockDim, gridDim;

#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ thread_local  // static within a function, and still allowed after `extern`
#define CHECK_INDEX(index, size) \
  if ((index) < 0 || (index) >= (size)) emulator::Fail("an index out of bounds")
#define EXPORT(kernel) \
  extern "C" void run_##kernel(void** parameters) { emulator::Call(kernel, parameters); }

inline void __syncthreads() { emulator::SyncBlock(); }
inline void __syncwarp() { emulator::Gather(~0u, 0); }
inline unsigned __ballot_sync(unsigned mask, bool yes) {
  return emulator::LanesWith(mask, yes, true);
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::FromLane(mask, value, lane % 32);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int reach) {
  const int lane = threadIdx.x % 32;
  return emulator::FromLane(mask, value, lane < reach ? lane : lane - reach);
}

template <class T>
T atomicAdd(T* address, T value) {
  const T before = *address;
  *address += value;
  return before;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> shift % 32;
}
inline double __longlong_as_double(long long bits) { return __builtin_bit_cast(double, bits); }
inline long long __double2ll_rn(double value) { return __builtin_llrint(value); }
extern "C" double nan(const char*) noexcept;
