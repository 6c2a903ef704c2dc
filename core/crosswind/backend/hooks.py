"""The hooks of the entry-point group `crosswind`. They run once, to register things; none runs in a step."""

from collections.abc import Iterable

import pluggy

from crosswind.backend.contract import Backend
from crosswind.backend.model import Family

GROUP = "crosswind"

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def crosswind_backends() -> Iterable[Backend]:
    """The devices that this plugin adds."""
    return ()


@hookspec
def crosswind_families() -> Iterable[Family]:
    """The kinds of checkpoint that this plugin can describe."""
    return ()
