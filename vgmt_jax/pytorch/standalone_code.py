"""Copies a PyTorch class's source code into files that need neither JAX nor this package.

Only the top-level statements that the class depends on are copied, without the registration.
Imports of `vgmt_jax.pytorch.modules` and of the plugin's other files become relative imports of
further copies, which is the form that Transformers follows under `trust_remote_code`.
"""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import operator
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType

from vgmt_jax.errors import UserError
from vgmt_jax.pytorch import modules
from vgmt_jax.registry import TORCH_MODELS

_UNAVAILABLE_PACKAGES = {"vgmt_jax", "jax", "jaxlib", "flax", "optax", "orbax", "clu"}


def copy_class_source(cls: type) -> dict[str, str]:
    """Returns source code by module name. The first module defines `cls`.

    Raises:
        UserError: If `cls` has no source file, or depends on JAX or on the rest of this package.
    """
    module = sys.modules[cls.__module__]
    if not hasattr(module, "__file__") or "." in cls.__qualname__:
        raise UserError(
            f"cannot copy {cls.__qualname__} into an export, since it is not defined at the top "
            "level of a file; move the port to its own file, modeling_<architecture>.py"
        )
    copier = _SourceCopier()
    copier.copy_names(module, {cls.__name__})
    return copier.sources


def write_sources(sources: Mapping[str, str], directory: Path) -> None:
    """Writes the result of `copy_class_source` as `.py` files."""
    for module_name, source in sources.items():
        (directory / f"{module_name}.py").write_text(source, encoding="utf-8")


@contextlib.contextmanager
def import_sources(sources: Mapping[str, str]) -> Iterator[ModuleType]:
    """Yields the first module of `sources`, imported from a temporary package."""
    with tempfile.TemporaryDirectory(prefix="vgmt_export_") as directory:
        write_sources(sources, Path(directory))
        package = ModuleType(Path(directory).name)
        package.__path__ = [directory]
        sys.modules[package.__name__] = package
        try:
            yield importlib.import_module(f"{package.__name__}.{next(iter(sources))}")
        finally:
            del sys.modules[package.__name__]
            for module_name in sources:
                sys.modules.pop(f"{package.__name__}.{module_name}", None)


class _SourceCopier:
    """Copies definitions, and recursively those that they import from files that can be copied."""

    def __init__(self) -> None:
        self.sources: dict[str, str] = {}
        self._copy_names: dict[ModuleType, str] = {}
        self._required_names: dict[ModuleType, set[str]] = {}

    def copy_names(self, module: ModuleType, names: set[str]) -> str:
        """Adds the definitions of `names` to the copy of `module`, and returns the copy's name."""
        if module not in self._copy_names:
            copy_name = re.sub(r"\W", "_", module.__name__.rpartition(".")[2]).strip("_")
            while copy_name in self.sources:
                copy_name += "_"
            self._copy_names[module], self._required_names[module] = copy_name, set()
            self.sources[copy_name] = ""
        if not names <= self._required_names[module]:
            required_names = self._required_names[module] = self._required_names[module] | names
            source = self._copy_module(module)
            if self._required_names[module] == required_names:  # else a cyclic import copied more
                self.sources[self._copy_names[module]] = source
        return self._copy_names[module]

    def _copy_module(self, module: ModuleType) -> str:
        source = importlib.util.decode_source(Path(inspect.getfile(module)).read_bytes())
        lines, statements = source.split("\n"), ast.parse(source).body
        edited: dict[int, str] = dict(enumerate(lines, start=1))

        def replace(node: ast.stmt | ast.expr, first_line: int, text: str = "") -> None:
            for line_number in range(first_line, _get_last_line(node) + 1):
                edited.pop(line_number, None)
            if text:
                edited[first_line] = text

        for decorator in _pop_registrations(statements, module):
            replace(decorator, decorator.lineno)
        names = _find_dependencies(statements, self._required_names[module])
        first_line = 1  # the blank lines and comments above a statement belong to it
        for statement in statements:
            if _is_required(statement, names):
                if isinstance(statement, ast.Import | ast.ImportFrom):
                    statement.names = _select_aliases(statement, names)
                for node in ast.walk(statement):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        text = " " * node.col_offset + self._rewrite_import(node, module)
                        replace(node, node.lineno, text)
            else:
                replace(statement, first_line)
            first_line = _get_last_line(statement) + 1
        return "\n".join(edited[line_number] for line_number in sorted(edited)).strip() + "\n"

    def _rewrite_import(self, node: ast.Import | ast.ImportFrom, module: ModuleType) -> str:
        location = f"{module.__file__}, line {node.lineno}"
        if isinstance(node, ast.Import):
            module_names = [alias.name for alias in node.names]
        else:
            relative_name = "." * node.level + (node.module or "")
            module_names = [importlib.util.resolve_name(relative_name, module.__package__)]
        for module_name in module_names:
            if _is_copied(module_name, module):
                imported = importlib.import_module(module_name)
                if isinstance(node, ast.Import) or any(
                    inspect.ismodule(getattr(imported, alias.name, None)) for alias in node.names
                ):
                    raise UserError(
                        f"{location}: cannot copy `{ast.unparse(node)}` into an export; import "
                        "the names themselves, as in `from module import name`"
                    )
                names = {alias.name for alias in node.names}
                if "*" in names:
                    names = {name for name in vars(imported) if not name.startswith("_")}
                node.module, node.level = self.copy_names(imported, names), 1
            elif module_name.partition(".")[0] in _UNAVAILABLE_PACKAGES:
                raise UserError(
                    f"{location}: the PyTorch port depends on `{ast.unparse(node)}`, but an export "
                    "runs without JAX and vgmt_jax; move the port to its own file, "
                    "modeling_<architecture>.py, and read its options from config.options"
                )
        return ast.unparse(node)


def _is_copied(module_name: str, importer: ModuleType) -> bool:
    """Returns whether a module is part of a port, as opposed to a library."""
    package = module_name.partition(".")[0]
    if package in _UNAVAILABLE_PACKAGES:
        return module_name.startswith(modules.__name__)
    if package == importer.__name__.partition(".")[0]:
        return True
    directory = Path(inspect.getfile(importer)).parent
    if directory == Path(sysconfig.get_path("purelib")):  # its other files are libraries
        return package.startswith("modeling_")
    return (directory / f"{package}.py").is_file()


def _pop_registrations(statements: list[ast.stmt], module: ModuleType) -> Iterator[ast.expr]:
    """Removes each `@register_torch_model(...)` from the syntax tree, and yields it."""
    for statement in statements:
        if not isinstance(statement, ast.ClassDef):
            continue
        for decorator in list(statement.decorator_list):
            if not isinstance(decorator, ast.Call):
                continue
            with contextlib.suppress(AttributeError):
                function = operator.attrgetter(ast.unparse(decorator.func))(module)
                if function == TORCH_MODELS.register:
                    statement.decorator_list.remove(decorator)
                    yield decorator


def _find_dependencies(statements: list[ast.stmt], names: set[str]) -> set[str]:
    """Returns `names` and all names that their definitions use, transitively."""
    while True:
        used_names = {
            node.id
            for statement in statements
            if _is_required(statement, names)
            for node in ast.walk(statement)
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
        }
        if used_names <= names:
            return names
        names = names | used_names


def _is_required(node: ast.AST, names: set[str]) -> bool:
    """Returns whether a statement is a docstring, or defines or modifies one of `names`."""
    match node:
        case ast.Expr(value=ast.Constant()):
            return True
        case ast.Import() | ast.ImportFrom():
            return bool(_select_aliases(node, names))
        case ast.ClassDef() | ast.FunctionDef():
            return node.name in names
        case ast.Name(ctx=ast.Store()):
            return node.id in names
        case (
            ast.Attribute(ctx=ast.Store(), value=ast.Name(id=name))
            | ast.Subscript(ctx=ast.Store(), value=ast.Name(id=name))
            | ast.Expr(value=ast.Call(func=ast.Attribute(value=ast.Name(id=name))))
        ):
            return name in names
        case ast.If(test=ast.Compare(left=ast.Name(id="__name__"))) | ast.comprehension():
            return False  # a script's main block, and a comprehension's own variables
    return any(_is_required(child, names) for child in ast.iter_child_nodes(node))


def _select_aliases(node: ast.Import | ast.ImportFrom, names: set[str]) -> list[ast.alias]:
    if getattr(node, "module", None) == "__future__":
        return node.names
    return [
        alias
        for alias in node.names
        if alias.name == "*" or (alias.asname or alias.name).partition(".")[0] in names
    ]


def _get_last_line(node: ast.stmt | ast.expr) -> int:
    assert node.end_lineno is not None
    return node.end_lineno
