"""Plugins as pip leaves them: a module, and beside it the metadata that names its entry point."""

import os
import subprocess
import sys
import textwrap

TEMPLATE = """
from dataclasses import dataclass
from crosswind.backend import Backend, Family, Unusable, hookimpl, option

class Device(Backend):
    name = {name!r}
    contract_version = 1
    automatic = False

    def probe(self):
        return None

    def executor(self, setup):
        from crosswind.runtime import TorchExecutor
        return TorchExecutor(setup, "cpu")

@hookimpl
def crosswind_backends():
    return [Device()]
"""


def install(folder, name, then=""):
    """A sound plugin for the device `name`, whose module goes on with the code `then`."""
    (folder / f"plugin_{name}.py").write_text(TEMPLATE.format(name=name) + textwrap.dedent(then))
    metadata = folder / f"acme_{name}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: acme-{name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[crosswind]\n{name} = plugin_{name}\n")


def crosswind(folder, *arguments, then=""):
    """Run the command in a new process that sees the plugins in `folder`."""
    script = f"import sys\nfrom crosswind.entrypoints.cli import main\nstatus = main()\n{then}\nsys.exit(status)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}
    return subprocess.run([sys.executable, "-c", script, *arguments], env=environment, capture_output=True, text=True)
