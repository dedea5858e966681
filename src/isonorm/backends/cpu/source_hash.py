"""Hashes a module's source together with the sources that it imports, transitively, from its own package."""

import ast
import contextlib
import functools
import hashlib
import re
from collections.abc import Iterator
from importlib import resources
from importlib.util import resolve_name
from typing import NamedTuple

# Parsing only the import statements is much faster than parsing the module.
_IMPORT_STATEMENT = re.compile(rb"\n[ \t]*((?:from [\w.]+ )?import (?:\((?:#.*\n|[^)#])*\)|(?:\\\r?\n|.)+))")


class Source(NamedTuple):
    content: bytes
    package: str  # the anchor of its relative imports


@functools.cache
def compute_source_hash(module_name: str) -> str | None:
    """Return a hex digest, or None if the module has no source file."""
    sources = collect_sources(module_name)
    digests = sorted((name, hashlib.sha256(source.content).digest()) for name, source in sources.items())
    return hashlib.sha256(repr(digests).encode()).hexdigest() if digests else None


def collect_sources(module_name: str) -> dict[str, Source]:
    """Return the sources of the module and its transitive imports, by module name."""
    sources, pending = {}, [module_name]
    while pending:
        name = pending.pop()
        if name not in sources and (source := _read_source(name)):
            sources[name] = source
            pending += _find_imports(source)
    return sources


@functools.cache
def _read_source(module_name: str) -> Source | None:
    root, *parts = module_name.split(".")
    directory = resources.files(root)
    candidates = [("/".join([*parts, "__init__.py"]), module_name)]
    if parts:
        candidates.append(("/".join(parts) + ".py", module_name.rpartition(".")[0]))
    for path, package in candidates:
        if (file := directory / path).is_file():
            return Source(file.read_bytes(), package)
    return None


@functools.cache
def _find_imports(source: Source) -> list[str]:
    """Return the modules of the same top-level package that `source` imports, at any indentation.

    `from package import submodule` does not count as an import of `package`, whose `__init__` may import everything.
    """
    root, names = source.package.partition(".")[0], []
    for statement in _parse_imports(source.content, root):
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names if alias.name.partition(".")[0] == root]
        elif isinstance(statement, ast.ImportFrom):
            parent = resolve_name("." * statement.level + (statement.module or ""), source.package)
            if parent.partition(".")[0] == root:
                is_package = (parent_source := _read_source(parent)) is None or parent_source.package == parent
                children = (f"{parent}.{alias.name}" for alias in statement.names)
                names += [child if is_package and _read_source(child) else parent for child in children]
    return names


def _parse_imports(content: bytes, root: str) -> Iterator[ast.stmt]:
    for text in _IMPORT_STATEMENT.findall(b"\n" + content):
        if root.encode() in text or text.startswith(b"from ."):
            with contextlib.suppress(SyntaxError):  # a line of a docstring
                yield from ast.parse(text).body
