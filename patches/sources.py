"""Reads the package's source, for reuse elsewhere."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE, TEMPLATES = ROOT / "src/adaroll", ROOT / "patches/templates"

# The modules of the search, each after those that it imports.
SEARCH = ["scorers/generator", "scorers/contract"] + [
    f"rollout/{name}"
    for name in "kernels rows node constraints forked shared lookahead beams judge output checks search".split()
]
SCORERS = [f"scorers/{name}" for name in "text keywords chat encoding checkpoint text_model models".split()]


def read(path):
    return Path(path).read_text(encoding="utf-8")


def definitions(source):
    """The text of each top-level function and class, by name."""
    nodes = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    return {node.name: ast.get_source_segment(source, node) for node in nodes}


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
