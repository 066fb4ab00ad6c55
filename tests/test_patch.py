"""Turning the patch on and off, and what it leaves alone."""

import functools
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from transformers import GenerationConfig, GenerationMixin, Pipeline

import adaroll

from .tiny import HashScorer, batch, build

pytestmark = [pytest.mark.unpatched, pytest.mark.addon]


def attributes():
    return dict(vars(GenerationConfig)), dict(vars(GenerationMixin)), dict(vars(Pipeline))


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
    with pytest.raises(RuntimeError, match=r"_beam_search.*5\.27\.1"):
        adaroll.patch()
    assert attributes() == before


@pytest.mark.parametrize("release", ["4.57.6", "5.9.0", "5.27.0"])
def test_an_older_transformers_is_told_which_release_it_needs(monkeypatch, release):
    monkeypatch.setattr(adaroll._patch.switch.transformers, "__version__", release)
    before = attributes()
    with pytest.raises(RuntimeError, match=rf"{release} is too old.*5\.27\.1"):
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
    assert loaded.do_sample  # upstream would keep unknown fields too, but would not add this
    loaded.update(ada=None, branching_factor=None, rollout_length=None, temperature=1.0)
    loaded.save_pretrained(tmp_path)
    assert json.loads(file.read_text()).keys() <= {
        "_from_model_config",
        "do_sample",
        "temperature",
        "transformers_version",
    }


@pytest.mark.parametrize("from_model_config", [False, True])
def test_the_stored_format(tmp_path, from_model_config):
    """Format 1, which may have sampling options and no `do_sample`."""
    fields = {"ada": 0.01, "branching_factor": 7, "rollout_length": 2, "num_return_sequences": 2}
    stored = {**fields, "_from_model_config": from_model_config, "transformers_version": "5.27.1"}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="num_return_sequences"):
        GenerationConfig.from_pretrained(tmp_path)
    with adaroll.patched():
        loaded = GenerationConfig.from_pretrained(tmp_path)
        assert {name: getattr(loaded, name) for name in fields} == fields
        assert len(build("gpt2").generate(**batch([[5]] * 4), generation_config=loaded).unique(dim=0)) > 2


@pytest.mark.parametrize("options", [{}, {"num_return_sequences": 2}, {"temperature": 0.7}], ids=str)
def test_a_saved_ada_loads_and_samples_without_the_patch(tmp_path, options):
    with adaroll.patched():
        config = GenerationConfig(ada=1e-3, **options)
        config.save_pretrained(tmp_path)
        assert not config.do_sample
    loaded = GenerationConfig.from_pretrained(tmp_path)
    assert loaded.get_generation_mode() == "sample" and loaded.ada == 1e-3


def test_threads_that_each_open_their_own_block():
    model, before = build("gpt2"), attributes()

    def rows_scored(_):
        with adaroll.patched():
            model.generate(**batch([[5]]), roll_out_scorer=(scorer := HashScorer()), max_new_tokens=1)
        return scorer.rows

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rows_scored, range(300))) == {20}
    assert attributes() == before


def in_another_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_a_block_outlasts_another_threads_unpatch_and_keeps_its_patch():
    before = attributes()
    with adaroll.patched():
        in_another_thread(adaroll.unpatch)
        assert attributes() != before
    assert attributes() == before
    with adaroll.patched():
        in_another_thread(adaroll.patch)
    assert attributes() != before


@pytest.mark.parametrize("comes_back", [False, True])
@pytest.mark.parametrize("option", ["roll_out_scorer", "ada", "generation_config", None])
def test_a_call_that_loses_the_patch_at_any_point_uses_its_option_or_raises(option, comes_back):
    model = build("gpt2")
    adaroll.patch()
    options = {"roll_out_scorer": HashScorer(30), "ada": 0.01, "generation_config": GenerationConfig(ada=0.01)}
    options = {option: options[option]} if option else {}

    def run(moment):
        """The patch comes off when `generate` has made this many calls. Returns the outcome and the call count."""
        calls = []

        def profile(frame, event, _):
            if event == "return" and frame.f_back.f_code.co_name == "generate":
                calls.append(1)
                if len(calls) == moment:
                    adaroll.unpatch()
                if len(calls) == moment + 3 and comes_back:
                    adaroll.patch()

        adaroll.patch()
        torch.manual_seed(0)
        sys.setprofile(profile)
        try:
            return model.generate(**batch([[5]]), max_new_tokens=6, **options).tolist(), len(calls)
        except (RuntimeError, ValueError) as error:
            assert "unpatch()" in str(error) or "not used by the model" in str(error)
            return "raised", len(calls)
        finally:
            sys.setprofile(None)

    expected, count = run(-9)
    outcomes = [run(moment)[0] for moment in range(1, count + 1)]
    if option == "generation_config":  # a call that has yet to read its config is one without the patch
        outcomes = outcomes[outcomes.index("raised") :]
    assert all(outcome in (expected, "raised") for outcome in outcomes)
    assert ("raised" in outcomes) == (option is not None)


def test_importing_changes_nothing():
    state = "[dict(vars(c)) for c in (hf.GenerationConfig, hf.GenerationMixin)]"
    code = f"import transformers as hf; a = {state}; import adaroll; assert a == {state}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


POOL = """
import multiprocessing, sys, torch, transformers as hf, adaroll

if sys.argv[1] == "top level":
    adaroll.patch()

def write(ada):
    model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=1, n_head=1))
    return model.generate(torch.tensor([[5]]), ada=ada, max_new_tokens=2).shape[1]

if __name__ == "__main__":
    adaroll.patch()
    initializer = adaroll.patch if sys.argv[1] == "initializer" else None
    with multiprocessing.get_context("forkserver").Pool(1, initializer) as pool:
        print(pool.map(write, [0.01]))
"""


@pytest.mark.parametrize("place", ["top level", "initializer", "main block only"])
def test_where_patch_has_to_be_called_to_reach_a_pools_workers(tmp_path, place):
    (script := tmp_path / "script.py").write_text(POOL)
    result = subprocess.run([sys.executable, script, place], capture_output=True, text=True)
    if place == "main block only":
        assert "not used by the model: ['ada']" in result.stderr
    else:
        assert result.stdout == "[3]\n"
