"""`python -m patches.hub FOLDER` builds a `custom_generate` repository that runs the search on plain transformers."""

import argparse
import ast
import re
import symtable
import textwrap
from collections import Counter
from pathlib import Path

from .sources import BASE, ROOT, SCORERS, TEMPLATES, modules_of, read, search_modules, tidy


def top_level_names(source):
    symbols = symtable.symtable(source, "module", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned() and not symbol.get_name().startswith("__")}


def build(folder):
    """The modules become one file, which loads from a folder as it does from the Hub."""
    sources = *search_modules().values(), *modules_of(SCORERS).values(), read(TEMPLATES / "generate.py")
    imports, bodies = set(), []
    for source in sources:
        nodes = [node for node in ast.parse(source).body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports |= {line for line in map(ast.unparse, nodes) if not line.startswith(("from .", "from adaroll"))}
        body = "\n".join(source.split("\n")[nodes[-1].end_lineno :])
        bodies.append(
            textwrap.indent(ast.get_docstring(ast.parse(source)), "# ") + "\n" + re.sub(r"\bcalls\.(?=\w)", "", body)
        )

    names = Counter(name for source in sources for name in top_level_names(source))
    if twice := [name for name, count in names.items() if count > 1]:
        raise SystemExit(f"In one file, these names of different modules would clash: {twice}")

    code = folder / "custom_generate"
    code.mkdir(parents=True, exist_ok=True)
    header = '"""Beam search with scored rollouts. Generated from the source of adaroll."""'
    (code / "generate.py").write_text("\n\n".join([header, "\n".join(sorted(imports)), *bodies]), encoding="utf-8")
    (code / "requirements.txt").write_text(f"transformers>={BASE}\n", encoding="utf-8")
    (folder / "README.md").write_text(read(TEMPLATES / "README.md"), encoding="utf-8")
    (folder / "LICENSE").write_text(read(ROOT / "LICENSE"), encoding="utf-8")
    tidy(code, ["generate.py"], "--isolated", "--target-version=py311", "--line-length=119")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    build(parser.parse_args().folder)
