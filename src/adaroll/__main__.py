"""`python -m adaroll` runs a program as Python would, with the patch on in it and in every Python that it starts."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import entry_points
from pathlib import Path
from typing import NoReturn

USAGE = "usage: python -m adaroll (SCRIPT | COMMAND | -m MODULE | -c CODE) [ARGS ...]"


def _fail(message: str) -> NoReturn:
    print(f"{USAGE}\nerror: {message}", file=sys.stderr)
    sys.exit(2)


def _located(program: str) -> str:
    """The program as the interpreter takes it. An installed command is a script too."""
    if program.startswith("-") or Path(program).is_file() or Path(program, "__main__.py").is_file():
        return program
    command = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program)
    return command or _fail(f"no such script or command: {program}")


def _interpreter_options() -> list[str]:
    """What stood before `-m adaroll`, such as the `-u` that torchrun adds."""
    *options, module = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    # `-m` may end a group of letters, and may be joined to the module: `-Om adaroll`, `-Omadaroll`.
    group = module.partition("m")[0] if module.startswith("-") else options.pop().removesuffix("m")
    return options if group == "-" else [*options, group]


def main() -> None:
    if len(sys.argv) < 2:
        _fail("name the program to run")
    if sys.argv[1] in ("-h", "--help"):
        print(f"{USAGE}\n\n{__doc__}")
        return
    if "autowrapt" not in sys.modules or not entry_points(group="adaroll"):
        _fail("the patch would not reach the program. Install adaroll and its dependencies into this environment")

    # autowrapt runs as each interpreter starts, and registers the post-import hooks of the groups named here.
    groups = os.environ.get("AUTOWRAPT_BOOTSTRAP", "").split(",")
    os.environ["AUTOWRAPT_BOOTSTRAP"] = ",".join(dict.fromkeys(filter(None, [*groups, "adaroll"])))
    command = [sys.executable, *_interpreter_options(), _located(sys.argv[1]), *sys.argv[2:]]
    if os.name == "nt":  # where exec does not keep the process
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


if __name__ == "__main__":
    main()
