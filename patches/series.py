"""`python -m patches.series write [FOLDER]` generates the series; `apply FOLDER` builds the patched release."""

import argparse
import inspect
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from .edits import SERIES, Tree
from .sources import BASE, ROOT, RUFF, read, ruff, tidy

HERE = ROOT / "patches"

# A fixed identity and date, and none of the user's settings, so that the same source gives the same files.
_IDENTITY = {"NAME": "adaroll", "EMAIL": "adaroll@example.invalid", "DATE": "2027-01-01T00:00:00Z"}
_GIT_ENVIRONMENT = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in _IDENTITY.items()}
_GIT_ENVIRONMENT |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}


def git(folder, *arguments):
    command = ["git", "-c", "gc.auto=0", *map(str, arguments)]
    return subprocess.check_output(command, cwd=folder, env=os.environ | _GIT_ENVIRONMENT, text=True)


def unpack(folder):
    """Put the base release's source archive from PyPI into a new `folder`, as a repository with one commit."""
    if folder.exists():
        raise SystemExit(f"{folder} exists. Move or delete it first.")
    archive = ROOT / f"build/transformers-{BASE}.tar.gz"
    if not archive.exists():
        download = ["download", "-q", "--no-deps", "--no-binary", "transformers", "-d", archive.parent]
        subprocess.run([sys.executable, "-m", "pip", *download, f"transformers=={BASE}"], check=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive) as tar, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        tar.extractall(scratch, filter="data")
        Path(scratch, f"transformers-{BASE}").rename(folder)
    if f'"ruff=={RUFF}"' not in read(folder / "setup.py"):
        raise SystemExit(f"transformers {BASE} pins another ruff than {RUFF}. Set RUFF in patches/sources.py to it.")
    git(folder, "init", "-q", "-b", "main")
    git(folder, "add", "-A")
    git(folder, "commit", "-qm", f"transformers {BASE}")


def write(destination):
    with tempfile.TemporaryDirectory() as scratch:
        unpack(folder := Path(scratch, "transformers"))
        for edit in SERIES:
            edit(tree := Tree(folder))
            tidy(folder, sorted(tree.changed))
            git(folder, "add", *tree.changed)
            git(folder, "commit", "-qm", inspect.getdoc(edit))
        for stale in destination.glob("*.patch"):
            stale.unlink()
        options = "--zero-commit", "--no-signature", "--full-index"
        git(folder, "format-patch", f"-{len(SERIES)}", *options, "-o", destination.resolve())


def apply(folder):
    """Apply the committed series one patch at a time, holding each to upstream's linter settings."""
    unpack(folder)
    for patch in sorted(HERE.glob("*.patch")):
        git(folder, "am", "-q", patch)
        changed = git(folder, "diff", "--name-only", "HEAD~").split()
        ruff(folder, "check", *changed)
        ruff(folder, "format", "--check", *changed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["write", "apply"])
    parser.add_argument("folder", type=Path, nargs="?", default=HERE)
    args = parser.parse_args()
    {"write": write, "apply": apply}[args.action](args.folder)
