"""Puts csrc/ inside the package, where NVRTC reads it at run time."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithHeaders(build_py):
    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            self.copy_tree("csrc", str(Path(self.build_lib, "commkit", "csrc")))


setup(cmdclass={"build_py": BuildWithHeaders})
