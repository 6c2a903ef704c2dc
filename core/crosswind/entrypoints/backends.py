"""List every installed backend, its package, and whether it can be used on this machine."""

import argparse

from crosswind.backend.registry import installed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes no flags."""


def run(args: argparse.Namespace) -> int:
    registry = installed()
    rows = [("DEVICE", "PACKAGE", "USABLE")]
    for name, backend in registry.backends.items():
        usable = "yes" if backend.automatic else f"yes, with --device {name}"
        unusable = registry.probe(name)
        rows.append((name, registry.packages[name], f"no. {unusable.reason}" if unusable else usable))
    device_width, package_width = (max(len(row[column]) for row in rows) for column in (0, 1))
    for device, package, usable in rows:
        print(f"{device:{device_width}}  {package:{package_width}}  {usable}")
    for rejected in registry.rejected:
        print(f"\nThe plugin {rejected.plugin!r} of {rejected.package} is left out: {rejected.reason}")
    return 0
