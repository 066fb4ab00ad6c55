"""`python -m adaroll`, beside plain Python."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from importlib.metadata import entry_points

import psutil
import pytest
import torch
import transformers as hf

from .tiny import SMOL, build

is_installed = "autowrapt" in sys.modules and entry_points(group="adaroll")
needs_installation = pytest.mark.skipif(not is_installed, reason="adaroll runs from a checkout")
pytestmark = [pytest.mark.unpatched, pytest.mark.addon, needs_installation]

LAUNCHER = ["-m", "adaroll"]


def python(*args, **options):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, **options)


GENERATES = """
import sys, torch, transformers as hf
from neighbour import CALLS
assert hasattr(hf.GenerationConfig, "ada") == (sys.argv[1] == "--patched")
torch.manual_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=2))
for options in CALLS:
    options.update(max_length=9, return_dict_in_generate=True, output_scores=True)
    output = model.generate(torch.tensor([[4, 5]]), **options)
    print(output.sequences, torch.stack(output.scores).tolist(), torch.rand(1), model.generation_config)
"""
CALLS = [
    {},
    {"do_sample": True},
    {"do_sample": True, "top_p": 0.9},
    {"num_beams": 3},
    {"num_beams": 2, "do_sample": True},
    {"temperature": 0.5},
]


def test_an_unedited_script_gives_the_same_output_and_warnings_under_the_patch(tmp_path):
    (tmp_path / "neighbour.py").write_text(f"CALLS = {CALLS}")
    (script := tmp_path / "script.py").write_text(GENERATES)
    plain, patched = python(script, "--plain"), python(*LAUNCHER, script, "--patched")
    assert plain.returncode == 0 and "temperature" in plain.stderr
    assert (patched.returncode, patched.stdout, patched.stderr) == (0, plain.stdout, plain.stderr)


REPORTS = """
import sys
print(__name__, sys.argv, sys.path, sys.flags.optimize, input(), {"torch", "transformers"} & sys.modules.keys())
sys.exit(3)
"""


@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"], ["folder"], ["-c", REPORTS]], ids=lambda p: p[0])
def test_a_program_starts_as_under_plain_python(tmp_path, program):
    (tmp_path / "folder").mkdir()
    for file in "script.py", "folder/__main__.py":
        (tmp_path / file).write_text(REPORTS)
    plain, patched = (
        python("-O", *launcher, *program, "--", "-h", cwd=tmp_path, input="typed") for launcher in ([], LAUNCHER)
    )
    assert (patched.returncode, patched.stdout, patched.stderr) == (3, plain.stdout, "")


@pytest.mark.parametrize(
    "launch, options",
    [
        ("-Om adaroll", "-O"),
        ("-Im adaroll", "-I"),
        ("-madaroll", ""),
        ("-b -OOmadaroll", "-b -OO"),
        ("-W ignore:m -X utf8 -Pm adaroll", "-W ignore:m -X utf8 -P"),
    ],
)
def test_the_interpreters_options_hold_however_they_are_written(launch, options):
    code = "import sys; print(sys.flags, sys.warnoptions, sys.argv, 'wrapt' in sys.modules)"
    plain, patched = (python(*words.split(), "-c", code, "x").stdout for words in (options, launch))
    assert patched == plain.replace("False\n", "True\n") != plain


CHILDREN = """
import multiprocessing, os, subprocess, sys
os.environ["HF_HOME"] = sys.argv[-1]

def report():
    from adaroll.scorers.text import TextScorer
    import huggingface_hub, transformers
    print(huggingface_hub.constants.HF_HOME, hasattr(transformers.GenerationConfig, "ada"), flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    code = "from transformers.generation.utils import GenerationConfig as c; print(hasattr(c, 'ada'))"
    subprocess.run([sys.executable, "-c", code])
"""


def test_children_are_patched_and_the_scripts_environment_counts(tmp_path):
    (script := tmp_path / "script.py").write_text(CHILDREN)
    assert python(*LAUNCHER, script, tmp_path).stdout.split() == [str(tmp_path), "True", "True"]


@pytest.mark.parametrize("args, cause", [([], "name the program"), (["nowhere.py"], "no such script or command")])
def test_a_missing_program(args, cause):
    result = python(*LAUNCHER, *args)
    assert result.returncode == 2 and cause in result.stderr


@contextlib.contextmanager
def serving(folder):
    """Runs `transformers serve` on loopback, and yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, *LAUNCHER, "transformers", "serve", folder, "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    try:
        for _ in range(600):
            assert server.poll() is None
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        for process in psutil.Process(server.pid).children(recursive=True) if server.poll() is None else ():
            process.kill()
        server.kill()
        server.wait()


def test_transformers_serve_applies_a_stored_ada(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL)
    model = build("llama", vocab_size=len(tokenizer))
    model.generation_config.do_sample, model.generation_config.ada = True, 0.9  # which leaves only the top token
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    messages = [{"role": "user", "content": "Hello"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    greedy = model.generate(**inputs.to(model.device), do_sample=False, max_new_tokens=8)[0, -8:]
    assert not torch.equal(model.generate(**inputs, max_new_tokens=8)[0, -8:], greedy)

    def answer(address, **more):
        body = json.dumps({"model": str(tmp_path), "messages": messages, "max_tokens": 8, "stream": False, **more})
        request = urllib.request.Request(
            f"{address}/v1/chat/completions", body.encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)["choices"][0]["message"]["content"].strip()

    with serving(str(tmp_path)) as address:
        assert answer(address) == tokenizer.decode(greedy).strip()
        assert answer(address, generation_config='{"ada": 0, "do_sample": true}') != tokenizer.decode(greedy).strip()
