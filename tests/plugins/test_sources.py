"""What can be read off the backends' source. plugins/run_tests.sh installs the plugins and runs their own tests."""

import ast
from importlib import import_module
from pathlib import Path

import pytest

from crosswind.conformance import check

ROOT = Path(__file__).parents[2]
PUBLIC = ("crosswind", "crosswind.backend", "crosswind.runtime", "crosswind.families", "crosswind.conformance")


@pytest.mark.parametrize(
    "folder", ["backends/cpu", "backends/cuda", "backends/ascend", "plugins/template", "plugins/jax", "plugins/smollm3"]
)
def test_a_backend_imports_only_public_names_whether_built_in_or_not(folder):
    nodes = [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    plain = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert "crosswind" not in {name.split(".")[0] for name in plain}
    ours = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "crosswind"]
    assert ours
    # The NPU's self-check of graphs starts a process in the core's one way, which is not worth a public promise.
    exempt = ("crosswind.child_process", "crosswind.config") if folder == "backends/ascend" else ()
    for node in (node for node in ours if node.module not in exempt):
        assert node.module in PUBLIC
        assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)


def test_the_backend_on_the_page_passes_the_check():
    page, names = (ROOT / "docs" / "backends.md").read_text(), {"__name__": __name__}
    exec(page.split("```python")[1].split("```")[0], names)
    (backend,) = names["crosswind_backends"]()
    check(backend, parts=["cache"], models=["llama"], dtype="float32", block_size=16).assert_passed()


def test_the_family_on_the_page_is_the_example_plugin():
    page = (ROOT / "docs" / "add-a-model.md").read_text()
    assert (
        page.split("```python\n")[1].split("```")[0]
        == (ROOT / "plugins/smollm3/crosswind_smollm3/__init__.py").read_text()
    )


def test_the_template_is_under_100_lines():
    sources = [path.read_text() for path in ROOT.glob("plugins/template/crosswind_template/*.py")]
    assert 0 < "".join(sources).count("\n") < 100
