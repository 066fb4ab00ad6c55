"""Reads the package's source, for reuse elsewhere."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE, TEMPLATES = ROOT / "src/adaroll", ROOT / "patches/templates"
BASE = (ROOT / "patches/BASE").read_text().strip()  # the release that the series and the Hub folder are for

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


def without_add_on_code(source):
    """Without each statement whose first line ends in "# add-on only", such as those for older releases."""
    lines, dropped = source.split("\n"), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.stmt) and lines[node.lineno - 1].endswith("# add-on only"):
            dropped.update(range(node.lineno - 1, node.end_lineno))
    return "\n".join(line for number, line in enumerate(lines) if number not in dropped)


def modules_of(names):
    """The source of each module by its own name. What is left of `_compat` is called `calls`."""
    sources = {Path(name).name: without_add_on_code(read(PACKAGE / f"{name}.py")) for name in names}
    return {name: re.sub(r"\b_compat\b", "calls", source) for name, source in sources.items()}


def search_modules():
    """The modules of the search. Contrastive search is left out."""
    modules = modules_of(["_compat", *SEARCH])
    calls = modules.pop("_compat")
    modules = {"calls": replaced(calls, calls.split('"""')[1], "Calls into `generate` and the models."), **modules}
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
