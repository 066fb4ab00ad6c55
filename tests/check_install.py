"""`make check-install`: from a wheel and from a git URL, outside the checkout, adaroll runs the README's example.

It also runs an unedited script.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SCRIPT = """
import pathlib, sys, transformers
package = pathlib.Path(sys.modules["adaroll"].__file__).parent
assert package.parent == pathlib.Path(sys.argv[1]) and (package / "py.typed").exists(), package
print(transformers.pipeline("text-generation", "distilbert/distilgpt2")("Hello", ada=5e-4, max_new_tokens=8))
"""
(EXAMPLE,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.S)


def python(*arguments, **options):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, **options)


with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder).resolve()
    (scratch / "script.py").write_text(SCRIPT)
    (scratch / "example.py").write_text(EXAMPLE)
    python("build", "--outdir", scratch, ROOT, stdout=subprocess.DEVNULL)
    for name, source in ("wheel", next(scratch.glob("*.whl"))), ("git", f"git+{ROOT.as_uri()}"):
        python("pip", "install", "-q", "--no-deps", "--target", scratch / name, source)
        outside = {"cwd": scratch, "env": os.environ | {"PYTHONPATH": str(scratch / name)}}
        python("adaroll", "script.py", scratch / name, **outside)
        python("example", **outside)
        print(f"Installed from {name}: ok")
