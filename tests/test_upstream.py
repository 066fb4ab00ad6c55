"""The patch series and the Hub folder, which are built from src/."""

import re

import pytest
import torch
import transformers

import adaroll
from patches import hub, series
from patches.sources import read

from .test_kept import KEPT
from .test_trace import TRACED, Streamer
from .tiny import (
    DEVICE,
    DISTILGPT2,
    HashScorer,
    assert_matches_oracle,
    assert_refused,
    batch,
    build,
    random_prompts,
    real,
)

pytestmark = pytest.mark.unpatched


def test_the_committed_series_is_current(tmp_path):
    series.write(tmp_path)
    fresh, committed = (
        {path.name: read(path) for path in folder.glob("*.patch")} for folder in (tmp_path, series.HERE)
    )
    assert fresh == committed, "run `make patches`"
    assert len(fresh) == 2 and not any(re.search(r"^\+.*adaroll", text, re.M) for text in fresh.values())


def test_what_is_sent_speaks_from_inside_and_for_one_release(tmp_path):
    hub.build(tmp_path)
    first, second = ("\n".join(re.findall(r"^\+.*", read(path), re.M)) for path in sorted(series.HERE.glob("*.patch")))
    assert not re.search(r"numpy|\bnp\.", first)
    for code in first, second, read(tmp_path / "custom_generate/generate.py"):
        assert not re.findall(r"(?i)upstream|release|add-on|_chosen", code)


@pytest.fixture(scope="module")
def remote(tmp_path_factory):
    hub.build(folder := tmp_path_factory.mktemp("hub"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        modules = tmp_path_factory.mktemp("modules")
        monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(modules))
        yield {"custom_generate": str(folder), "trust_remote_code": True}


@pytest.mark.parametrize("model_type", ["gpt2", "bloom", "t5"])
def test_the_hub_folder_equals_the_oracle(remote, model_type):
    model = build(model_type)
    model.generation_config.do_sample = True
    assert_matches_oracle(model, random_prompts(5, 2), **remote)


def test_the_hub_folder_honours_stop_strings(remote):
    model, tokenizer = real(DISTILGPT2)
    options = {"roll_out_scorer": HashScorer(0.1), "max_new_tokens": 6, "stop_strings": ["the most"]}
    options.update(tokenizer("One of", return_tensors="pt").to(DEVICE), tokenizer=tokenizer)
    output = model.generate(**options, **remote)
    assert tokenizer.decode(output[0]) == "One of the most"
    with adaroll.patched():
        assert torch.equal(model.generate(**options), output)


def test_the_hub_folder_keeps_rollouts_as_the_patch_does(remote):
    model, options = build("gpt2"), {**batch(random_prompts(4, 2)), **KEPT, "roll_out_scorer": HashScorer()}
    torch.manual_seed(0)
    output = model.generate(**options, max_new_tokens=6, num_return_sequences=3, **remote)
    with adaroll.patched():
        torch.manual_seed(0)
        assert torch.equal(model.generate(**options, max_new_tokens=6, num_return_sequences=3), output)


@pytest.mark.parametrize("keep_rollouts", [False, True])
def test_the_hub_folder_streams_and_traces(remote, keep_rollouts):
    options = {**TRACED, "keep_rollouts": keep_rollouts, "roll_out_scorer": HashScorer(), "streamer": Streamer()}
    output = build("gpt2").generate(**batch(random_prompts(4)), **options, **remote)
    assert options["streamer"] == [*output.sequences[0].tolist(), "end"]
    assert output.trace.stop_reasons == ["length"]


def test_the_hub_folder_refuses_bad_input(remote):
    assert_refused(build("gpt2"), "roll_out_scorer", **remote)
    assert_refused(build("gpt2"), "rollout_length", roll_out_scorer=HashScorer(), rollout_length=-1, **remote)


def test_the_hub_folders_readme(remote):
    (code,) = re.findall(r"```python\n(.*?)```", read(f"{remote['custom_generate']}/README.md"), re.S)
    exec(code, names := {"REPOSITORY": remote["custom_generate"]})
    assert names["scorer"].classifier.get_scores(names["tokenizer"].batch_decode(names["output"]))[0] > 0.9
