// Has the headers of launch.cu: a host compiler that is too new for nvcc fails in them.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "../depthwise.h"

__global__ void kernel(const __grid_constant__ unitfast::cuda::Problem problem) {}

int main() { kernel<<<1, 1>>>({}); }
