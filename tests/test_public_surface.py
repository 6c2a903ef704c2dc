import difflib

import pytest

from tests.support.public_surface import FILE, render

ADVICE = """\
What is public differs from docs/public.txt. Removing or changing a line there (-) breaks a promise to users or to the
authors of plugins: keep the old name, order and default working. A new line (+) is a new promise, so give an internal
a leading underscore. If you mean the change, run `python -m tests.support.public_surface` and commit the file.
"""


@pytest.mark.slow
def test_what_is_public_is_what_was_promised():
    promised, found = FILE.read_text(encoding="utf-8").splitlines(), render().splitlines()
    if changes := list(difflib.unified_diff(promised, found, "promised", "found", n=0, lineterm="")):
        pytest.fail("\n".join([ADVICE, *changes]), pytrace=False)
