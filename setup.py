"""Builds the kernels with CMake and Ninja. Everything else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def run(self):
        root = Path(__file__).parent.resolve()
        configure = [
            "--fresh",  # a cached path into an earlier isolated build environment is gone
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(["cmake", "-S", root, "-B", self.build_temp, *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)
        # Into the source folder too: it shadows the installed package for a Python started there.
        for base in (Path(self.build_lib).resolve(), root):
            install = ["--install", self.build_temp, "--prefix", base / "unitfast", "--strip"]
            subprocess.run(["cmake", *install], check=True)


setup(
    ext_modules=[Extension("unitfast.kernels.cpu._baseline", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
