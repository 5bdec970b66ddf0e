"""New virtual environments, as a user would have."""

import subprocess
import sys
from pathlib import Path

from support import environment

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
        metadata = self.packages / f"torch-{version}.dist-info" / "METADATA"
        files = [metadata, self.packages / "torch/__init__.py"]
        for path in files + [self.packages / "torch/include/ATen/core/Tensor.h"] * has_headers:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        metadata.write_text(f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        (self.packages / "torch/__init__.py").write_text(f"__version__ = {version!r}\n")
