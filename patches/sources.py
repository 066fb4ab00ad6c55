"""Reads the package's source, for reuse elsewhere."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE, TEMPLATES = ROOT / "src/adaroll", ROOT / "patches/templates"

# The modules of the search and of the built-in scorers, each after those that it imports.
SEARCH = (
    "scorers/generator scorers/contract search/tree search/devices search/sampling search/rules search/runners/rows "
    "search/runners/positions search/runners/protocol search/runners/masks search/runners/slots search/runners/shared "
    "search/runners/forked search/runners/choose search/settings search/recent "
    "search/extend search/draw search/judge search/trace search/output "
    "search/strategies/ranking search/strategies/greedy_rollouts "
    "search/strategies/kept_rollouts search/generate"
).split()
SCORERS = [f"scorers/{name}" for name in "text keywords chat encoding checkpoint prefixes text_model models".split()]


def read(path):
    return Path(path).read_text(encoding="utf-8")


def definitions(source):
    """The text of each top-level function and class, by name."""
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


def search_modules():
    """The source of each module of the search, by its own name. Contrastive search is left out."""
    modules = {Path(name).name: read(PACKAGE / f"{name}.py") for name in SEARCH}
    for module, name in ("generate", "contrastive_search"), ("settings", "check_contrastive"):
        modules[module] = replaced(modules[module], definitions(modules[module])[name], "")
    return modules


def replaced(text, old, new):
    if text.count(old) != 1:
        raise SystemExit(f"Expected this text once, but found it {text.count(old)} times:\n{old}")
    return text.replace(old, new)


def ruff(folder, *arguments):
    subprocess.run(
        [sys.executable, "-m", "ruff", *map(str, arguments), "--quiet", "--no-cache"], cwd=folder, check=True
    )


def tidy(folder, files):
    """Sort imports, drop unused ones, and format, under the settings that hold in `folder`."""
    ruff(folder, "check", "--select", "I,F401,F811", "--fix-only", "--no-respect-gitignore", *files)
    ruff(folder, "format", *files)
