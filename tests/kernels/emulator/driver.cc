// A CUDA driver for a GPU that is not there. Blocks run in turn, and each thread is a fiber.
//
// A thread runs until it must wait, and a warp until it reaches a block's barrier. That is as far
// apart as CUDA lets threads drift, so a missing barrier gives a wrong answer here.
#include <dlfcn.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "device.h"
#include "xla/ffi/api/c_api.h"

constexpr int kMaxThreads = 1024, kSharedBytes = 163 << 10, kDefaultSharedBytes = 48 << 10,
              kGuardBytes = 4096;
constexpr int kInvalidValue = 1, kNotFound = 500, kLaunchFailed = 719;

emulator::Dim3 threadIdx, blockIdx, blockDim, gridDim;
thread_local double shared_memory[(kSharedBytes + kGuardBytes) / sizeof(double)];

// For the tests to set and read.
bool backwards = false;   // the order of blocks, warps and lanes
bool recordable = false;  // whether the handler has told XLA that it may go in a CUDA graph
int current_device = 0;   // of two
XLA_FFI_Handler* real_handler = nullptr;

namespace emulator {
namespace {

struct Kernel {
  void (*run)(void** parameters);
  int max_shared_bytes[2] = {kDefaultSharedBytes, kDefaultSharedBytes};  // on each device
};

enum State { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Fiber {
  jmp_buf resume;  // swapcontext would make a system call at every switch
  State state;
  int gathers;
  char stack[64 << 10];
} fibers[kMaxThreads];

jmp_buf scheduler;
const Kernel* kernel;
void** parameters;
const char* failure;

void Pause(State state) {
  fibers[threadIdx.x].state = state;
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void Resume(int thread) {
  threadIdx = {unsigned(thread), 0, 0};
  if (!_setjmp(scheduler)) _longjmp(fibers[thread].resume, 1);
}

void Serve() {
  while (true) {
    Pause(kDone);
    kernel->run(parameters);
  }
}

void StartFibers() {
  for (threadIdx.x = 0; threadIdx.x < kMaxThreads; ++threadIdx.x) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = fibers[threadIdx.x].stack, .ss_size = sizeof(Fiber::stack)};
    makecontext(&context, Serve, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

unsigned InOrder(unsigned i, unsigned n) { return backwards ? n - 1 - i : i; }

State CommonState(int first, int end) {
  for (int thread = first; thread < end && !failure; ++thread) {
    if (fibers[thread].state != fibers[first].state)
      failure = "a barrier that only some threads reach";
  }
  return failure ? kDone : fibers[first].state;
}

void RunBlock() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].gathers = 0;
  do {
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) {
      const int first = 32 * InOrder(warp, blockDim.x / 32);
      do {
        for (int lane = 0; lane < 32 && !failure; ++lane) Resume(first + InOrder(lane, 32));
      } while (CommonState(first, first + 32) == kAtWarpBarrier);
    }
  } while (CommonState(0, blockDim.x) == kAtBlockBarrier);
}

void RunGrid(unsigned shared_bytes) {
  const auto* guard = reinterpret_cast<unsigned char*>(shared_memory) + shared_bytes;
  const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
  for (unsigned i = 0; i < blocks && !failure; ++i) {
    const unsigned block = InOrder(i, blocks);
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    std::memset(shared_memory, 0xff,
                shared_bytes + kGuardBytes);  // NaN, to whoever reads before writing
    RunBlock();
    if (guard[0] != 0xff || std::memcmp(guard, guard + 1, kGuardBytes - 1))
      failure = "a write past shared memory";
  }
}

}  // namespace

void SyncBlock() { Pause(kAtBlockBarrier); }

const unsigned long long* Gather(unsigned mask, unsigned long long own) {
  static unsigned long long
      boards[2][32];  // a lane may fill the next while others still read this one
  if (mask != ~0u) Fail("a partial warp, which is not emulated");
  unsigned long long* board = boards[fibers[threadIdx.x].gathers++ % 2];
  board[threadIdx.x % 32] = own;
  Pause(kAtWarpBarrier);
  return board;
}

void Fail(const char* why) {
  failure = why;
  _longjmp(scheduler, 1);
}

extern "C" {

int cuInit(unsigned) { return StartFibers(), 0; }
int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }

// The limits of `Emulator` in __init__.py.
int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 1:
      return *value = kMaxThreads, 0;
    case 16:
      return *value = 3, 0;
    case 39:
      return *value = 2 * kMaxThreads, 0;
    case 75:
      return *value = 7, 0;
    case 76:
      return *value = 5, 0;
    case 97:
      return *value = kSharedBytes, 0;
    default:
      return kInvalidValue;
  }
}

// The code is the path of a shared library.
int cuLibraryLoadData(void** library, const char* code, void*, void*, unsigned, void*, void*,
                      unsigned) {
  return (*library = dlopen(code, RTLD_NOW)) ? 0 : kNotFound;
}

int cuLibraryGetKernel(Kernel** found, void* library, const char* name) {
  char symbol[128];
  std::snprintf(symbol, sizeof(symbol), "run_%s", name);
  *found = new Kernel{reinterpret_cast<void (*)(void**)>(dlsym(library, symbol))};
  return (*found)->run ? 0 : kNotFound;
}

int cuKernelSetAttribute(int attribute, int value, Kernel* which, int device) {
  if (attribute != 8 || value > kSharedBytes) return kInvalidValue;
  return which->max_shared_bytes[device % 2] = value, 0;
}

int cuLaunchKernel(const Kernel* which, unsigned x, unsigned y, unsigned z, unsigned threads,
                   unsigned, unsigned, unsigned shared_bytes, void*, void** given, void**) {
  const bool fits = y < 65536 && z < 65536 && threads <= kMaxThreads &&
                    int(shared_bytes) <= which->max_shared_bytes[current_device];
  if (!fits || !x || !y || !z || !threads || threads % 32) return kInvalidValue;
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  kernel = which, parameters = given, gridDim = {x, y, z}, blockDim = {threads, 1, 1},
  failure = nullptr;
  RunGrid(shared_bytes);
  if (!failure) return 0;
  std::fprintf(stderr, "The emulated GPU met %s.\n", failure);
  StartFibers();
  return kLaunchFailed;
}

// How NVIDIA's bindings find every function.
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* status) {
  Dl_info self;
  dladdr(&current_device, &self);
  *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
  if (!std::strcmp(name, "cuGetProcAddress"))
    *function = reinterpret_cast<void*>(cuGetProcAddress_v2);
  if (status) *status = !*function;
  return 0;
}

// The real handler, for XLA on a CPU, which has no stream to give it.
XLA_FFI_Error* handler_without_a_stream(XLA_FFI_CallFrame* given) {
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args*) -> XLA_FFI_Error* { return nullptr; };
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  XLA_FFI_Error* error = real_handler(&frame);
  if (frame.extension_start && frame.extension_start->type == XLA_FFI_Extension_Metadata) {
    const XLA_FFI_Metadata* answer =
        reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
    recordable = answer->traits & XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
  }
  return error;
}

}  // extern "C"
}  // namespace emulator
