"""New virtual environments, as a user would have."""

import subprocess
import sys
from pathlib import Path

from support import environment, pretend_to_install

ROOT = Path(__file__).parents[2]


class Environment:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        self.python = folder / "bin" / "python"
        (self.packages,) = folder.glob("lib/python*/site-packages")

    def run(self, *arguments, **settings):
        """From another folder than the repository's."""
        variables = environment() | settings
        command = [self.python, *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)

    def pip(self, *arguments, **settings):
        command = [sys.executable, "-m", "pip", "--python", self.python, *arguments]
        return subprocess.run(command, env=environment() | settings, capture_output=True, text=True)

    def install(self, *arguments, **settings):
        done = self.pip("install", "--no-compile", *arguments, **settings)
        assert done.returncode == 0, done.stdout + done.stderr

    def pretend_to_have_torch(self, version, *, has_headers=True):
        headers = ["torch/include/ATen/core/Tensor.h"] if has_headers else []
        pretend_to_install(self.packages, "torch", version, "torch/__init__.py", *headers)
        (self.packages / "torch/__init__.py").write_text(f"__version__ = {version!r}\n")
