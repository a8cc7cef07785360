"""Compiles the Triton kernels for a GPU that need not be present, through Triton's own cache.

As a script it prints each kernel's resources, and fails on a compile error or too much shared memory:

    python tests/gpu_compiler.py                  # the full matrix
    python tests/gpu_compiler.py --arch 90 --dtype bfloat16 --sizes 32,9
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import unitfast
from unitfast import kernels, ops
from unitfast.kernels.triton import TritonBackend

# The most for one block on sm_86 and sm_89, the smallest of the architectures from sm_80 on.
SHARED_MEMORY_LIMIT = 99 * 1024


class AbsentGpu:
    def __init__(self, arch):
        self.arch = arch

    def get_current_device(self):
        return self.arch  # Triton keeps one cache for each device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)


@contextmanager
def compiling(arch):
    """Calls on CPU tensors compile their kernels and run none. Yields the list of launches."""
    launches = []

    class Compiler(TritonBackend):
        def launch(self, function, grid, *arguments, **constants):
            launches.append(function.run(*arguments, grid=grid, warmup=True, **constants))

    with (
        mock.patch.object(triton.runtime.driver, "_active", AbsentGpu(arch)),
        mock.patch.object(kernels, "backend_for", Compiler),
    ):
        yield launches


class Resources(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_cores: bool


@cache
def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        report = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return Resources(
        compiled.name,
        registers,
        stack,
        compiled.metadata.shared,
        "mma." in compiled.asm["ptx"] or "mma_async" in compiled.asm["ptx"],
    )


def module_for(dtype, channels=32, size=9, **settings):
    return unitfast.UnitModule((channels, channels), (size, size), check_range=False, **settings).to(dtype)


def infer(module, image):
    with torch.no_grad():
        module(image)


def train(module, image):
    module.zero_grad()
    enhanced, losses = module.loss(image)
    torch.autograd.backward([enhanced, sum(losses.values())], [torch.empty_like(enhanced), None])


def run_operators(dtype, height, width, channels=32, size=9):
    maps = [torch.empty(2, 3, height, width, dtype=dtype, requires_grad=True) for _ in range(4)]
    ops.koschmieder_inverse(*maps[:2]).sum().backward()
    sum(ops.unit_losses(maps[0], enhanced2=maps[1], t=maps[2], t2=maps[3]).values()).backward()
    weight = torch.empty(channels, 1, size, size, dtype=dtype, requires_grad=True)
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.empty(2, channels, height, width, dtype=dtype, memory_format=layout, requires_grad=True)
        ops.depthwise_conv(x, weight).sum().backward()


def every_kernel(arch, dtype, channels=32, size=9):
    """Inference, training with letterbox bars and the image's gradient, and the operators."""
    image = torch.empty(1, 3, 24, 24, dtype=dtype)
    with compiling(arch) as launches:
        infer(module_for(dtype, channels, size), image)
        train(module_for(dtype, channels, size, pad_value=114 / 255), image.requires_grad_())
        run_operators(dtype, 8, 8, channels, size)
    return sorted(set(map(resources, launches)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 87, 90])
    parser.add_argument("--dtype", nargs="+", default=["tf32", "float32", "float16", "bfloat16", "float64"])
    sizes = ["32,9", "16,3", "16,5", "32,7", "64,11", "64,13"]
    parser.add_argument("--sizes", nargs="+", default=sizes, metavar="CHANNELS,KERNEL")
    arguments = parser.parse_args()
    too_large = False
    for arch, dtype, sizes in itertools.product(arguments.arch, arguments.dtype, arguments.sizes):
        torch.backends.cudnn.conv.fp32_precision = "tf32" if dtype == "tf32" else "ieee"
        print(f"sm_{arch} {dtype} {sizes}: registers, spilled bytes, shared bytes")
        for found in every_kernel(
            arch, getattr(torch, dtype.replace("tf32", "float32")), *map(int, sizes.split(","))
        ):
            print(
                "  {:24}{:4}{:6}{:7}".format(*found),
                flush=True,
            )
            too_large |= found.shared_bytes > SHARED_MEMORY_LIMIT
    return int(too_large)


if __name__ == "__main__":
    raise SystemExit(main())
