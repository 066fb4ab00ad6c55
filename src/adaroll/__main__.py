"""`python -m adaroll script.py ARGS` runs an unedited script with the patch on."""

import argparse
import runpy
import sys
from pathlib import Path

from . import patch


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m adaroll", description="Run a script with adaroll's patch on.")
    parser.add_argument("script", type=Path)
    parser.add_argument("args", nargs="*", help="passed to the script")
    script = parser.parse_args(sys.argv[1:2]).script
    if not script.is_file():
        parser.error(f"no such script: {script}")
    del sys.argv[0]
    sys.path.insert(0, str(script.resolve().parent))
    patch()
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
