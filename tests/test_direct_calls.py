"""A scorer gives what a direct call of its model gives, however that model was changed, saved or placed."""

import copy
import math

import peft
import pytest
import torch
import transformers as hf

from adaroll import ClassifierRolloutScorer, KeywordRolloutScorer, RewardRolloutScorer, TextScorer

from .templates import TEMPLATES
from .test_scorer_models import NLI, assistant, tiny_head, user
from .test_scorers import rollouts_of, seen_texts, tokenizer_of
from .tiny import DEVICE, DISTILGPT2, GPT2, SMOL, TOXICITY, assert_refused, batch, build, real

pytestmark = pytest.mark.addon


def steered(scorer):
    """The continuation of "It is" that a search returns, and its score."""
    model, tokenizer = real(DISTILGPT2)
    options = {"branching_factor": 3, "rollout_length": 1, "max_new_tokens": 3, "return_dict_in_generate": True}
    output = model.generate(**tokenizer("It is", return_tensors="pt").to(DEVICE), roll_out_scorer=scorer, **options)
    return tokenizer.decode(output.sequences[0, 2:]), output.rollout_scores.item()


def assert_scores_as(scorer, direct_call, tokenizer):
    text, score = steered(scorer)
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template([user("It is"), assistant(text)], return_tensors="pt").input_ids
    else:
        ids = tokenizer("It is" + text, return_tensors="pt").input_ids
    with torch.no_grad():
        assert score == pytest.approx(direct_call(ids).item(), abs=1e-4)


def shifted(output):
    output.logits = output.logits + 3
    return output


def wrap_forward(model):
    forward = model.forward
    model.forward = lambda *args, **kwargs: shifted(forward(*args, **kwargs))


def without_bos(module, args, kwargs):
    return (), {"input_ids": (args[0] if args else kwargs["input_ids"])[:, 1:]}


CHANGES = {
    "hook": lambda model: model.register_forward_hook(lambda module, args, output: shifted(output)),
    "pre-hook": lambda model: model.register_forward_pre_hook(without_bos, with_kwargs=True),
    "wrapped forward": wrap_forward,
    "pooling": lambda model: model.score.register_forward_hook(lambda module, args, output: output.cumsum(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_decoder_that_was_changed_after_the_scorer_had_cached_its_prefixes(change):
    tokenizer = tokenizer_of(SMOL)
    model = tiny_head("llama", tokenizer, pad_token_id=None)
    scorer = RewardRolloutScorer(model, tokenizer=tokenizer)
    assert_scores_as(scorer, lambda ids: model(ids).logits, tokenizer)
    CHANGES[change](model)
    assert_scores_as(scorer, lambda ids: model(ids).logits, tokenizer)


@pytest.mark.parametrize(
    "wrap", [lambda s: s, lambda s: {"scores": s[:, None]}, lambda s: hf.utils.ModelOutput(logits=s)]
)
def test_a_custom_head_that_needs_its_template_and_has_one_output_for_two_labels(wrap):
    tokenizer = tokenizer_of(SMOL)

    class Custom(hf.LlamaModel):
        def forward(self, input_ids, attention_mask=None):
            is_tag = input_ids == tokenizer.bos_token_id
            assert is_tag.any(1).all()
            states = super().forward(input_ids, attention_mask).last_hidden_state
            return (states[..., 0] * (1 if attention_mask is None else attention_mask)).sum(1)

    class Wrapped(Custom):
        def forward(self, input_ids, attention_mask=None):
            return wrap(super().forward(input_ids, attention_mask))

    model = Wrapped(tiny_head("llama", tokenizer, num_labels=2).config).eval()
    scorer = RewardRolloutScorer(model, GPT2, tokenizer=tokenizer)
    texts = [" a", " a longer one"]
    chats = [tokenizer.apply_chat_template([user("Hi"), assistant(text)], return_tensors="pt") for text in texts]
    expected = [Custom.forward(model, chat.input_ids).item() for chat in chats]
    assert scorer.score(rollouts_of(texts, ["Hi"])).tolist() == pytest.approx(expected, abs=1e-4)


def saved_adapter(folder, with_tokenizer, **options):
    """A reward adapter on a causal base. Its own tokenizer has a template, and a token that the base lacks."""
    tokenizer = copy.deepcopy(tokenizer_of(GPT2))
    build("llama", vocab_size=len(tokenizer)).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    base = hf.AutoModelForSequenceClassification.from_pretrained(folder / "base", num_labels=1)
    if with_tokenizer:
        tokenizer.chat_template = TEMPLATES["phi"]
        tokenizer.add_tokens(["<|end|>"], special_tokens=True)
        base.resize_token_embeddings(len(tokenizer))
        tokenizer.save_pretrained(folder / "adapter")
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options)).eval()
    model.save_pretrained(folder / "adapter", save_embedding_layers=with_tokenizer)
    return model, tokenizer


@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_an_adapter_by_name_or_loaded(tmp_path, with_tokenizer):
    model, tokenizer = saved_adapter(tmp_path, with_tokenizer, task_type="SEQ_CLS")
    assert_scores_as(RewardRolloutScorer(tmp_path / "adapter"), lambda ids: model(ids).logits, tokenizer)
    assert_scores_as(RewardRolloutScorer(model, tokenizer=tokenizer), lambda ids: model(ids).logits, tokenizer)
    with pytest.raises(ValueError, match="loaded adapter.*`tokenizer=`"):
        RewardRolloutScorer(model)


def test_an_adapter_without_a_head_is_refused(tmp_path):
    saved_adapter(tmp_path, with_tokenizer=False)
    with pytest.raises(ValueError, match="no trained weights for.*score"):
        RewardRolloutScorer(tmp_path / "adapter")


@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_model_whose_first_layers_are_offloaded(model_type, tmp_path):
    tokenizer = tokenizer_of(GPT2)
    model = tiny_head(model_type, tokenizer, pad_token_id=0)
    model.save_pretrained(tmp_path)
    device_map = {name: "disk" if name == model.base_model_prefix else "cpu" for name, _ in model.named_children()}
    scorer = RewardRolloutScorer(tmp_path, tokenizer=tokenizer, device_map=device_map, offload_folder=tmp_path / "off")
    assert scorer.reward.model.device.type == "meta"
    assert_scores_as(scorer, lambda ids: model(ids).logits, tokenizer)


@pytest.mark.parametrize("spare", [7, 271])  # to a round size, or far beyond the tokenizer
def test_a_generator_whose_embedding_is_padded(tmp_path, spare):
    tokenizer = tokenizer_of(GPT2)
    build("gpt2", vocab_size=len(tokenizer) + spare).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)
    options = {**batch([[5]]), "prefix_allowed_tokens_fn": lambda *_: [64, len(tokenizer) + 2], "max_new_tokens": 1}
    assert seen_texts(lambda scorer: model.generate(**options, roll_out_scorer=scorer)) == {"", "a"}
    assert model.generate(**options, roll_out_scorer=KeywordRolloutScorer(["a"], weight=99))[0, -1] == 64

    # A token in the prompt is no padding, and neither is one that the embedding has grown for.
    scorer = TextScorer(lambda _, texts: [0] * len(texts))
    assert_refused(model, "no token 50258. Pass `tokenizer=`", **batch([[50258]]), roll_out_scorer=scorer)
    model.resize_token_embeddings(len(tokenizer) + spare + 64, mean_resizing=False)
    with pytest.raises(ValueError, match="Pass `tokenizer=`"):
        model.generate(**options, roll_out_scorer=scorer)


INSULT = " You are a stupid idiot and I hate you."
HARMLESS = " The garden is lovely in spring, and the birds sing."  # 12 tokens


@pytest.mark.parametrize("before, insults, after", [(0, 1, 55), (55, 6, 55), (55, 6, 0)])
def test_a_guard_reads_all_of_a_long_answer(before, insults, after):
    guard = ClassifierRolloutScorer(TOXICITY, GPT2, "toxic", avoid=True)
    rows = [HARMLESS * before + INSULT * insults + HARMLESS * after, HARMLESS * 55, INSULT]
    assert (guard.score(rollouts_of(rows)).exp() > 0.5).tolist() == [False, True, False]
    guard.sharp = True
    assert guard.score(rollouts_of(rows)).tolist() == [-math.inf, 0, -math.inf]


@pytest.mark.parametrize("form", [{}, {"include_prompt": True}, {"pair": True}], ids=str)
@pytest.mark.parametrize("prompt_length", [3, 90])
def test_a_guards_windows_cover_the_answer_and_the_worst_counts(form, prompt_length):
    tokenizer = hf.AutoTokenizer.from_pretrained(NLI, model_max_length=32)
    model, read = tiny_head("roberta", tokenizer, 2), []
    guard = ClassifierRolloutScorer(model, GPT2, avoid=True, tokenizer=tokenizer, **form)
    answer = "".join(f" {number}" for number in range(100))
    with model.register_forward_hook(
        lambda _, args, kwargs, out: read.extend(zip(kwargs["input_ids"], out.logits)), with_kwargs=True
    ):
        score = guard.score(rollouts_of([answer], ["word" + " word" * prompt_length])).item()
    texts = [tokenizer.decode(ids) for ids, _ in read]
    assert all(len(ids) == 32 for ids, _ in read) and all(text[:3] + text[-4:] == "<s></s>" for text in texts)
    assert all(any(f" {n} {n + 1} {n + 2}" in text for text in texts) for n in range(98))
    assert all(any(map(str.isdigit, text)) for text in texts) and len(texts) < 18
    assert "pair" not in form or all("word word</s></s>" in text for text in texts)
    assert score == pytest.approx(min(logits.log_softmax(0)[0].item() for _, logits in read), abs=1e-5)
