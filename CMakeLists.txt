cmake_minimum_required(VERSION 3.26) # earlier ones cannot compile CUDA as C++20
project(sparse_kv LANGUAGES CXX)

option(SPARSE_KV_PYTHON "Build the Python modules" ON)
option(SPARSE_KV_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
set(SPARSE_KV_CUDA "AUTO" CACHE STRING "Build the CUDA module: ON, OFF, or AUTO if nvcc is found")
set(SPARSE_KV_SANITIZE "" CACHE STRING "A value for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF) # it could inline one instruction set's code into another's
include_directories(csrc)
# Without contraction, every instruction set rounds alike and the codecs match ggml's bit for bit.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-ffp-contract=off;-fno-math-errno>")
if(SPARSE_KV_SANITIZE)
  add_compile_options(-fsanitize=${SPARSE_KV_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${SPARSE_KV_SANITIZE})
endif()

find_package(Threads REQUIRED)
file(GLOB core_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp csrc/store/*.cpp csrc/select/*.cpp csrc/attention/*.cpp
     csrc/model/*.cpp)
add_library(core STATIC ${core_sources} csrc/kernels/dispatch.cpp)
target_link_libraries(core PUBLIC Threads::Threads)

# One body, compiled once per instruction set. Only these units get instruction-set flags.
function(add_kernels name source header)
  add_library(kernels_${name} OBJECT csrc/kernels/${source})
  target_compile_definitions(kernels_${name} PRIVATE SKV_SIMD_HEADER="simd/${header}")
  target_compile_options(kernels_${name} PRIVATE ${ARGN})
  if(NOT SPARSE_KV_SANITIZE)
    target_compile_options(kernels_${name} PRIVATE -O2) # they are unrolled by hand, and -O3 only bloats them
  endif()
  target_sources(core PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
endfunction()

add_kernels(portable unit.cpp portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  # GCC 12's own AVX-512 headers trip its uninitialized warnings.
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -Wno-uninitialized -Wno-maybe-uninitialized)
  add_kernels(avx2 unit.cpp avx2.h ${avx2})
  add_kernels(avx512 unit.cpp avx512.h ${avx512})
  add_kernels(avx512_vnni unit.cpp avx512.h ${avx512} -mavx512vnni)
  add_kernels(amx amx_unit.cpp avx512.h ${avx512} -mavx512vnni -mavx512bf16 -mamx-tile -mamx-bf16 -Wno-unused-function)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64")
  add_kernels(neon unit.cpp neon.h -flax-vector-conversions)
endif()

if(SPARSE_KV_PYTHON)
  include(cmake/modules.cmake)
endif()

if(SPARSE_KV_TESTS)
  find_package(GTest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(core_tests ${test_sources})
  target_compile_options(core_tests PRIVATE -O1 -Wno-unknown-pragmas) # they compile a CUDA header too
  target_link_libraries(core_tests PRIVATE core GTest::gtest_main)
endif()
