"""A fresh virtual environment that has the project's declared requirements, with no download."""

import importlib.metadata
import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())

_REPORTER = """
import atexit, json, pathlib, sys

@atexit.register
def report():
    files = {name: vars(module).get("__file__") for name, module in list(sys.modules.items())
             if type(module) is type(sys)}
    pathlib.Path(sys.prefix, "imported.json").write_text(json.dumps(files))
"""


def run(*command, **options):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(
        command, env=variables, capture_output=True, text=True, check=False, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _distributions(lines):
    """The installed ones that these requirements need, however indirectly."""
    found, seen, waiting = {}, set(), [(line, "") for line in lines]
    while waiting:
        line, extra = entry = waiting.pop()
        needed = Requirement(line)
        if entry in seen or (needed.marker and not needed.marker.evaluate({"extra": extra})):
            continue
        seen.add(entry)
        distribution = importlib.metadata.distribution(needed.name)
        found[distribution.name] = distribution
        extras = "", *needed.extras
        waiting += [(line, extra) for line in distribution.requires or () for extra in extras]
    return found.values()


class Environment:
    """Its packages are links to this process's. The project is not among them."""

    def __init__(self, folder, extra):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        lines = [
            *PROJECT["build-system"]["requires"],
            *PROJECT["project"]["dependencies"],
            *PROJECT["project"]["optional-dependencies"][extra],
        ]
        links = {
            name: distribution.locate_file(name)
            for distribution in _distributions(lines)
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
        }
        for name, target in links.items():
            (self.packages / name).symlink_to(target)

    def install(self, url):
        pip = sys.executable, "-m", "pip", "--python", self.folder / "bin" / "python"
        offline = "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"
        run(*pip, "install", *offline, url, cwd=self.folder)

    def run_script(self, name, *arguments):
        """Its output, and the file of each module that it imported."""
        (self.packages / "import_reporter.py").write_text(_REPORTER)
        (self.packages / "import_reporter.pth").write_text("import import_reporter\n")
        output = run(self.folder / "bin" / name, *arguments, cwd=self.folder)
        return output, json.loads((self.folder / "imported.json").read_text())
