"""Compiles the request path while pip installs, where it can. Otherwise Python interprets it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def can_compile() -> bool:
    if os.environ.get("GATEWAY_NATIVE") == "0" or sys.implementation.name != "cpython":
        return False
    compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
    return bool(shutil.which(compiler)) and Path(sysconfig.get_path("include"), "Python.h").exists()


class CompileHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        # Only the version that the tests have run with, since it writes the code that runs.
        return ["mypy==2.5.0", "setuptools>=75"] if can_compile() else []

    def initialize(self, version: str, build_data: dict) -> None:
        if not can_compile():
            return
        command = [sys.executable, "-m", "gateway.native.build"]
        built = subprocess.run(command, cwd=self.root, capture_output=True, text=True)
        if built.returncode:
            said = (built.stdout + built.stderr)[-2000:]
            self.app.display_warning(f"{said}\nThe request path could not be compiled.")
        elif version != "editable":
            folder = Path(built.stdout.splitlines()[-1])
            build_data["force_include"][str(folder)] = f"gateway/native/builds/{folder.name}"
            build_data.update(pure_python=False, infer_tag=True)
