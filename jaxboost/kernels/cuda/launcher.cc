// The one XLA handler behind every CUDA kernel: it queues a named kernel on XLA's stream.
//
// It is built without CUDA. Python compiles and loads the kernels, and hands over the driver's
// entry point. It never waits, allocates device memory or reads any, so XLA may record it in a CUDA
// graph.
#include <climits>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jaxboost {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;

// cuLaunchKernel.
using LaunchKernel = int (*)(void* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z,
                             unsigned shared_bytes, void* stream, void** parameters, void** extra);

struct Kernel {
  LaunchKernel launch;
  void* handle;
};

// Programs name a kernel and do not hold its address, so that JAX's disk cache serves the next
// process.
std::map<std::string, Kernel, std::less<>> kernels;
std::mutex kernels_mutex;

std::optional<Kernel> Find(std::string_view name) {
  const std::lock_guard lock(kernels_mutex);
  const auto found = kernels.find(name);
  return found == kernels.end() ? std::nullopt : std::optional(found->second);
}

// `Array` in common.cuh.
struct Array {
  void* data;
  int shape[3];
  int itemsize;
};

std::optional<Array> Describe(const Any& buffer) {
  Array array{buffer.untyped_data(), {1, 1, 1}, int(ffi::ByteWidth(buffer.element_type()))};
  int axis = 0;
  for (const int64_t length : buffer.dimensions()) {
    // The kernels step past an axis's end by up to a grid's threads, in 32 bits.
    if (axis == 3 || length > INT_MAX - (1 << 24)) return std::nullopt;
    array.shape[axis++] = length;
  }
  return array;
}

// A kernel takes the first `reads` operands, then the results. Later operands are aliases of
// results.
ffi::Error Launch(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  std::string_view name, int32_t x, int32_t y, int32_t z, int32_t threads,
                  int32_t shared_bytes, int32_t reads) {
  const std::optional<Kernel> kernel = Find(name);
  if (!kernel)
    return ffi::Error::Internal("This process has not loaded the CUDA kernel " + std::string(name));

  std::vector<Array> arrays(reads + results.size());
  std::vector<void*> parameters(arrays.size() +
                                1);  // the null at the end lets an emulator count them
  for (int i = 0; i < int(arrays.size()); ++i) {
    const std::optional<Array> array =
        Describe(i < reads ? *operands.get<Any>(i) : **results.get<Any>(i - reads));
    if (!array)
      return ffi::Error::InvalidArgument("An array is too large for the CUDA kernel " +
                                         std::string(name));
    parameters[i] = &(arrays[i] = *array);
  }
  const int error = kernel->launch(kernel->handle, x, y, z, threads, 1, 1, shared_bytes, stream,
                                   parameters.data(), nullptr);
  if (!error) return ffi::Error::Success();
  return ffi::Error::Internal("CUDA error " + std::to_string(error) + " on launching " +
                              std::string(name));
}

}  // namespace

extern "C" void jaxboost_add_kernel(const char* name, LaunchKernel launch, void* handle) {
  const std::lock_guard lock(kernels_mutex);
  kernels[name] = {launch, handle};
}

// The trait goes in the handler's own metadata, because JAX's CUDA plugin refuses it at
// registration.
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_launch, Launch,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::PlatformStream<void*>>()
                                  .RemainingArgs()
                                  .RemainingRets()
                                  .Attr<std::string_view>("name")
                                  .Attr<int32_t>("x")
                                  .Attr<int32_t>("y")
                                  .Attr<int32_t>("z")
                                  .Attr<int32_t>("threads")
                                  .Attr<int32_t>("shared_bytes")
                                  .Attr<int32_t>("reads"),
                              {ffi::Traits::kCmdBufferCompatible});

}  // namespace jaxboost
