"""Imports point one way, as docs/architecture.md lists the layers."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jemap").rglob("*.py")
}


def imports(module):
    """jemap's modules that this one imports anywhere, even in a function or for types alone."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            found |= {
                name if (name := f"{node.module}.{alias.name}") in MODULES else node.module
                for alias in node.names
            }
        elif isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
    return found


def own(module):
    return imports(module) & MODULES.keys() - {"jemap"}  # which loads its names on first use


def layers():
    """The row of each module or folder in the page's table."""
    rows = re.findall(
        r"^\| \d+ \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE
    )
    return {name: row for row, cell in enumerate(rows) for name in re.findall(r"`(\w+)(?:/|\.py)`", cell)}


def test_no_module_imports_from_a_later_layer():
    layer = layers()
    assert layer.keys() == {module.split(".")[1] for module in MODULES if "." in module} - {"__main__"}
    upward = [
        (module, other)
        for module in MODULES.keys() - {"jemap", "jemap.__main__"}
        for other in own(module)
        if layer[other.split(".")[1]] > layer[module.split(".")[1]]
    ]
    assert upward == []


def test_there_is_no_cycle():
    order = graphlib.TopologicalSorter({module: own(module) for module in MODULES}).static_order()
    assert set(order) == MODULES.keys()


def test_no_private_module_of_another_library_is_imported():
    assert [name for module in MODULES for name in imports(module) if "._" in name] == []


def test_tables_and_files_know_nothing_of_jax():
    plain = [module for module in MODULES if module.startswith(("jemap.tables", "jemap.io"))]
    assert [module for module in plain if any(name.split(".")[0] == "jax" for name in imports(module))] == []
