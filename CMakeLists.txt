cmake_minimum_required(VERSION 3.24)
project(unitfast LANGUAGES CXX)

option(UNITFAST_SANITIZE "Build with ASan and UBSan, and add the 16-lane source compiled for AVX2" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# One module per instruction set, all from the same source.
function(add_cpu_kernels name vector_bytes)
  pybind11_add_module(_${name} NO_EXTRAS csrc/cpu_bindings.cpp)
  target_compile_definitions(_${name} PRIVATE UNITFAST_MODULE=_${name} UNITFAST_VECTOR_BYTES=${vector_bytes})
  target_compile_options(_${name} PRIVATE -Wall -Wno-psabi -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(_${name} PRIVATE OpenMP::OpenMP_CXX)
  if(UNITFAST_SANITIZE)
    target_compile_options(_${name} PRIVATE -O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_link_options(_${name} PRIVATE -fsanitize=address,undefined)
  endif()
  install(TARGETS _${name} DESTINATION kernels/cpu)
endfunction()

add_cpu_kernels(baseline 16) # SSE2 on x86-64, NEON on AArch64
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # GCC before 11 splits unaligned 32-byte accesses unless tuned for a newer core.
  add_cpu_kernels(avx2 32 -mavx2 -mfma -mtune=skylake)
  add_cpu_kernels(avx512 64 -mavx512f -mavx512dq -mavx512vl -mavx512bw -mfma -mtune=skylake-avx512)
  if(UNITFAST_SANITIZE)
    add_cpu_kernels(avx512_on_avx2 64 -mavx2 -mfma)
  endif()
endif()

add_subdirectory(csrc/cuda)
