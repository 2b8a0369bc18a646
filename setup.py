"""Builds the shm provider's core, and puts csrc/ inside the package, where NVRTC reads it."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class BuildWithHeaders(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("csrc", str(Path(self.build_lib, "commkit", "csrc")))


SHM = Extension(
    "commkit._shm",
    ["csrc/shm/module.cpp"],
    depends=[str(path) for path in Path("csrc/shm").glob("*.h")],
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    # No contraction: the contract rounds each product. Without traps, selects vectorise.
    extra_compile_args=[
        "-std=c++17",
        "-O3",
        "-ffp-contract=off",
        "-fno-trapping-math",
        "-fopenmp-simd",
    ],
    py_limited_api=True,
    optional=True,  # without a compiler, gloo serves CPU tensors
)

setup(
    cmdclass={"build_py": BuildWithHeaders},
    ext_modules=[SHM],
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
