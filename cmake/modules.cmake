# The two Python modules. Neither links torch, and the CPU one needs nothing from CUDA.
include(CheckLanguage)
include(CheckLinkerFlag)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m pybind11 --cmakedir
                OUTPUT_VARIABLE pybind11_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(pybind11 CONFIG REQUIRED)

# A private copy of the C++ library, since a conda Python may have loaded an older one first.
check_linker_flag(CXX -static-libstdc++ has_static_library)

function(add_module name)
  pybind11_add_module(${name} NO_EXTRAS ${ARGN})
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O1>") # the bindings only pass arguments on
  if(has_static_library AND NOT SPARSE_KV_SANITIZE)
    target_link_options(${name} PRIVATE -static-libstdc++ -Wl,--exclude-libs,ALL)
  endif()
  install(TARGETS ${name} LIBRARY DESTINATION sparse_kv)
endfunction()

add_module(_cpu csrc/bindings/cpu_module.cpp csrc/bindings/cache.cpp csrc/bindings/pool.cpp csrc/bindings/probes.cpp csrc/bindings/saved.cpp
           csrc/bindings/layers.cpp csrc/bindings/task.cpp)
target_link_libraries(_cpu PRIVATE core)
set_target_properties(_cpu PROPERTIES UNITY_BUILD ON) # most of a binding file's compile time is pybind11's headers

if(SPARSE_KV_CUDA STREQUAL "AUTO")
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    message(STATUS "No nvcc: building for the CPU only")
    return()
  endif()
elseif(NOT SPARSE_KV_CUDA)
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(default_architectures ON)
endif()
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.0 AND SPARSE_KV_CUDA STREQUAL "AUTO")
  message(WARNING "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is older than 12.0: building for the CPU only")
  return()
endif()
if(default_architectures)
  # Code for sm_80 also runs on sm_86 and sm_89. The PTX serves whatever else is newer.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
add_module(_cuda csrc/bindings/cuda_module.cpp ${cuda_sources})
set_target_properties(_cuda PROPERTIES CUDA_STANDARD 20 CUDA_RUNTIME_LIBRARY Static CUDA_VISIBILITY_PRESET hidden)
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
