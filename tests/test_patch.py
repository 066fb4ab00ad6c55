"""Turning the patch on and off, and what it leaves alone."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from transformers import GenerationConfig, GenerationMixin

import adaroll

from .tiny import HashScorer, batch, build

pytestmark = [pytest.mark.unpatched, pytest.mark.addon]


def attributes():
    return dict(vars(GenerationConfig)), dict(vars(GenerationMixin))


def test_patch_is_idempotent_reaches_old_models_and_comes_off_whole():
    model = build("gpt2")
    generate = functools.partial(model.generate, **batch([[5]]), max_new_tokens=2)
    generate()
    before = attributes()
    adaroll.patch()
    once = attributes()
    adaroll.patch()
    assert before != once == attributes()
    assert generate(ada=0.01).shape == generate(roll_out_scorer=HashScorer()).shape == (1, 3)
    config = GenerationConfig()
    adaroll.unpatch()
    adaroll.unpatch()
    assert attributes() == before
    assert vars(config) == vars(GenerationConfig())
    with pytest.raises(ValueError, match="ada"):
        generate(ada=0.01)


def test_patched_leaves_things_as_it_found_them():
    before = attributes()
    with pytest.raises(KeyError), adaroll.patched():
        with adaroll.patched():
            pass
        assert attributes() != before
        raise KeyError
    assert attributes() == before


def test_a_missing_seam_leaves_nothing_half_patched(monkeypatch):
    monkeypatch.delattr(GenerationMixin, "_beam_search")
    before = attributes()
    with pytest.raises(RuntimeError, match=r"_beam_search.*4\.57"):
        adaroll.patch()
    assert attributes() == before


@pytest.mark.parametrize("we_are_first", [False, True])
@pytest.mark.parametrize("name", ["generate", "_prepare_generation_config", "_get_logits_processor", "_sample"])
def test_another_library_wraps_the_same_method(monkeypatch, name, we_are_first):
    model = build("gpt2")

    def generate(**options):
        return model.generate(**batch([[5]]), max_new_tokens=6, **options)

    def results():
        torch.manual_seed(0)
        return generate(ada=0.01).tolist(), generate(roll_out_scorer=HashScorer()).tolist()

    with adaroll.patched():
        expected = results()
    monkeypatch.setattr(GenerationMixin, name, getattr(GenerationMixin, name))
    if we_are_first:
        adaroll.patch()
    calls, inner = [], getattr(GenerationMixin, name)
    setattr(GenerationMixin, name, lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs))
    adaroll.patch()
    assert results() == expected and calls
    adaroll.unpatch()
    calls.clear()
    generate()
    assert calls
    with adaroll.patched():
        assert results() == expected


@pytest.mark.parametrize("from_model_config", [False, True])
def test_fields_are_saved_and_loaded(tmp_path, from_model_config):
    adaroll.patch()
    config, file = GenerationConfig(_from_model_config=from_model_config), tmp_path / "generation_config.json"
    config.update(ada=numpy.float32(0.25), branching_factor=7, rollout_length=0, temperature=0.5)
    config.save_pretrained(tmp_path)
    loaded = GenerationConfig.from_pretrained(tmp_path)
    assert (loaded.ada, loaded.branching_factor, loaded.rollout_length) == (0.25, 7, 0)
    loaded.update(ada=None, branching_factor=None, rollout_length=None, temperature=1.0)
    loaded.save_pretrained(tmp_path)
    assert json.loads(file.read_text()).keys() <= {"_from_model_config", "temperature", "transformers_version"}


def test_the_stored_format(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"ada": 0.0005, "branching_factor": 20, "rollout_length": 5}')
    with adaroll.patched():
        loaded = GenerationConfig.from_pretrained(tmp_path)
        assert (loaded.ada, loaded.branching_factor, loaded.rollout_length) == (0.0005, 20, 5)


SCRIPT = """
import sys, torch, transformers as hf
from neighbour import CALLS
assert ("adaroll" in sys.modules) == hasattr(hf.GenerationConfig, "ada") == (sys.argv[1] == "--patched")
torch.manual_seed(0)
model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=8, n_layer=1, n_head=1, bos_token_id=1, eos_token_id=2))
for options in CALLS:
    options.update(max_length=9, return_dict_in_generate=True, output_scores=True)
    output = model.generate(torch.tensor([[4, 5]]), **options)
    print(output.sequences, torch.stack(output.scores).tolist(), torch.rand(1), model.generation_config)
print(__name__, sys.argv[2:])
"""
CALLS = [
    {},
    {"do_sample": True},
    {"do_sample": True, "top_p": 0.9},
    {"num_beams": 3},
    {"num_beams": 2, "do_sample": True},
    {"temperature": 0.5},
]


def python(*args):
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True)


def test_an_unedited_script_gives_the_same_output_and_warnings_under_the_patch(tmp_path):
    (tmp_path / "neighbour.py").write_text(f"CALLS = {CALLS}")
    (script := tmp_path / "script.py").write_text(SCRIPT)
    plain, patched = python(script, "--plain", "--", "-h"), python("-m", "adaroll", script, "--patched", "--", "-h")
    assert plain.returncode == 0 and "temperature" in plain.stderr
    assert (patched.returncode, patched.stdout, patched.stderr) == (0, plain.stdout, plain.stderr)


def test_importing_changes_nothing():
    state = "[dict(vars(c)) for c in (hf.GenerationConfig, hf.GenerationMixin)]"
    assert python("-c", f"import transformers as hf; a = {state}; import adaroll; assert a == {state}").returncode == 0


def test_a_missing_script():
    result = python("-m", "adaroll", Path("nowhere.py"))
    assert result.returncode == 2 and "no such script" in result.stderr
