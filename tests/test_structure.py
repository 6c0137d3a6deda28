"""The rules of the source's layout that import-linter cannot state."""

import ast
import graphlib
import pathlib
import re

import grimp

SOURCE = pathlib.Path(__file__).parents[1] / "flowrl"
MODULES = {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes()) for path in SOURCE.rglob("*.py")}
MAX_FILES = 15
COMPAT = {"runtime/ray_compat.py": r"ray\.(.*\.)?_", "policies/jax_compat.py": r"jaxlib|jax\.(_src|extend|core)"}
STANDARD_LIBRARYS_OWN = {
    "_replace",
    "_asdict",
    "_fields",
    "_exit",
    "_actions",
    "_current_frames",
}  # The standard library's.


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def defined(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield node.id if isinstance(node, ast.Name) else node.attr


def test_no_import_circle_is_left_even_among_types():
    graph = grimp.build_graph("flowrl", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == graph.modules


def test_each_folder_can_be_taken_in_at_a_glance():
    folders = {(SOURCE / name).parent for name in MODULES}
    sizes = {folder: sum(path.is_file() for path in folder.iterdir()) for folder in folders}
    assert {folder: size for folder, size in sizes.items() if size > MAX_FILES} == {}


def test_no_module_reads_anothers_private_names():
    found = []
    for name, tree in MODULES.items():
        own = set(defined(tree)) | STANDARD_LIBRARYS_OWN
        names = [path.rpartition(".")[2] for path in imported(tree)]
        attributes = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr not in own)
        names += [node.attr for node in attributes if ast.unparse(node.value) not in ("self", "cls", "super()")]
        found += [f"{name}: {each}" for each in names if is_private(each) and name not in COMPAT]
    assert not found, "\n".join(found)


def test_private_ray_and_jax_are_imported_in_one_module_each():
    for home, pattern in COMPAT.items():
        users = {name for name, tree in MODULES.items() if any(re.match(pattern, path) for path in imported(tree))}
        assert users == {home}
