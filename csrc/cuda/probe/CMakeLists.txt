cmake_minimum_required(VERSION 3.24)
project(probe LANGUAGES CUDA)

if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 11.8)
  message(FATAL_ERROR "nvcc ${CMAKE_CUDA_COMPILER_VERSION} is too old")
endif()
set(CMAKE_CUDA_STANDARD 17)
# The real source, for one virtual architecture to save time. `project` has tried the others.
add_library(probe SHARED ../launch.cu)
set_target_properties(probe PROPERTIES CUDA_ARCHITECTURES 90-virtual)
