cmake_minimum_required(VERSION 3.24)
project(probe LANGUAGES CUDA)

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(FATAL_ERROR "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is too old")
endif()
set(CMAKE_CUDA_STANDARD 17)
add_executable(probe probe.cu)
