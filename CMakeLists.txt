cmake_minimum_required(VERSION 3.19)
project(jaxboost LANGUAGES NONE)

# The kernels use GCC and Clang vector extensions. Without either, the package still installs. It
# then trains in pure JAX and predicts in NumPy.
include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "No GCC or Clang found: jaxboost will run on its slower pure JAX kernels.")
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

option(JAXBOOST_ASAN "Build the kernels with AddressSanitizer" OFF)

file(GLOB SOURCES CONFIGURE_DEPENDS jaxboost/kernels/cpu/*.cc)
add_library(_cpu MODULE ${SOURCES})
# Plain C++ that needs nothing of CUDA: the CUDA kernels themselves are compiled at run time.
add_library(_launcher MODULE jaxboost/kernels/cuda/launcher.cc)

foreach(module _cpu _launcher)
  target_compile_features(${module} PRIVATE cxx_std_17)
  target_include_directories(${module} SYSTEM PRIVATE "${JAXLIB}/include")
  # Fused multiply-adds would round differently from one processor to the next.
  target_compile_options(${module} PRIVATE -Wall -Wno-psabi -ffp-contract=off)
  if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
    # Code that is not inlined into `Vectorised` in runtime.h loses AVX2.
    target_compile_options(${module} PRIVATE "SHELL:-mllvm -inline-threshold=5000")
  endif()
  set_target_properties(${module} PROPERTIES PREFIX "" UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  if(JAXBOOST_ASAN)
    target_compile_options(${module} PRIVATE -fsanitize=address -fno-omit-frame-pointer -g1 -O2)
    target_link_options(${module} PRIVATE -fsanitize=address)
  endif()
  if(WIN32)
    set_target_properties(${module} PROPERTIES SUFFIX ".pyd")
  endif()
  install(TARGETS ${module} DESTINATION jaxboost/kernels)
endforeach()
