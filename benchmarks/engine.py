"""What a search costs beside upstream's own sampling of as many rows, as workloads for `targets.run`."""

import functools
import itertools

import torch
import transformers as hf

import adaroll

from . import common
from .baselines import SAMPLE, Counted, same_sampling_kernel
from .common import DEVICE, SMOL
from .meter import Meter

KEPT = {"keep_rollouts": True, "num_beams": 4, "branching_factor": 4, "rollout_length": 5}
VOCABULARY = 1000
# So deep and narrow that dispatch decides the time, as it does on a GPU.
_DECODER = {"num_hidden_layers": 32, "hidden_size": 16, "intermediate_size": 32, "head_dim": 8}
_DECODER |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 8192}
_LINEAR = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
NARROW = {
    "Llama": ("llama", _DECODER),
    "a sliding window": ("gemma2", _DECODER | {"sliding_window": 16}),
    "a hybrid": ("qwen3_5_text", _DECODER | _LINEAR),
    "T5": ("t5", {"num_layers": 32, "d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2}),
}


class Cheap(adaroll.RolloutScorer):
    """An arbitrary score that takes no time."""

    def score(self, rollouts):
        return (rollouts.continuation_ids[:, -8:] * 7919).sum(1) % 1009


@functools.cache
def narrow(name, **overrides):
    model_type, sizes = NARROW[name]
    config = hf.AutoConfig.for_model(model_type, **{"vocab_size": VOCABULARY} | sizes | overrides)
    torch.manual_seed(0)
    model = (hf.AutoModelForSeq2SeqLM if model_type == "t5" else hf.AutoModelForCausalLM).from_config(config)
    model.generation_config = hf.GenerationConfig(pad_token_id=0, decoder_start_token_id=0)
    return model.eval().to(DEVICE)


def compiled():
    """On a CPU, the graph is only captured. That removes the modules' Python, and builds no kernels."""
    config = hf.CompileConfig(fullgraph=True, **({"backend": "eager", "mode": None} if DEVICE == "cpu" else {}))
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def random_ids(length):
    return torch.randint(1, VOCABULARY, (1, length), generator=torch.Generator().manual_seed(0)).to(DEVICE)


def against_sampling(model, ids, new_tokens, **options):
    """16 kept rows, and upstream's 16 samples."""
    options |= {**SAMPLE, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}

    def sample():
        with same_sampling_kernel():
            model.generate(ids, num_return_sequences=16, **options)

    return [functools.partial(model.generate, ids, roll_out_scorer=Cheap(), **KEPT, **options)], [sample]


def engine_workloads(prompts, is_wanted):
    """`is_wanted(name)` saves building and compiling a model for a row that will not run."""
    for name, mode in itertools.product(NARROW, ("eager", "compiled")):
        if is_wanted(row := f"Engine: 16 kept rows, {name}, {mode} / 16 samples"):
            torch.compiler.reset()
            pair = against_sampling(narrow(name), random_ids(64), 128, **(compiled() if mode == "compiled" else {}))
            for (call,) in pair:  # warm-up
                call()
            yield row, 1.15, *pair

    if is_wanted(row := "Engine: 16 kept rows, SmolLM2-135M-Instruct, 2,000-token prompt / 16 samples"):
        model, tokenizer = common.load(SMOL)
        ids = common.encode(model, tokenizer, common.lengthened(tokenizer, prompts, 2000)[:1]).input_ids
        yield row, 0.25, *against_sampling(model, ids, 128)

    if is_wanted(row := "Engine: 80 kept rows, SmolLM2-135M-Instruct, 1,000-token prompt / 60"):
        model, tokenizer = common.load(SMOL)
        inputs = common.encode(model, tokenizer, common.lengthened(tokenizer, prompts, 1000)[:1])
        options = {
            **inputs,
            **SAMPLE,
            **KEPT,
            "branching_factor": 20,
            "roll_out_scorer": Cheap(),
            "max_new_tokens": 32,
        }
        yield row, 1.5, *([functools.partial(model.generate, **options | {"num_beams": beams})] for beams in (4, 3))

    if is_wanted(row := "Engine: host time a token, at token 4,000 / at token 200"):
        yield row, 1.5, *([functools.partial(host_seconds, count)] for count in (4000, 200))

    for kind in "a TextScorer", "a cross-encoder", "a chat reward model", "the same beyond its window":
        if is_wanted(row := f"Engine: host time of {kind}, 8,000-token prompt / 500"):
            yield row, 2, *([functools.partial(scorer_seconds, kind, prompts, length)] for length in (8000, 500))

    if is_wanted(row := "Engine: host time of a chat reward model beyond its window, 160 exchanges / 16"):
        yield row, 10, *([functools.partial(scorer_seconds, "window", prompts, 40, count)] for count in (160, 16))


def host_seconds(count):
    """Between the passes for the last 100 of `count` tokens."""
    model, ends, gaps = narrow("Llama", num_hidden_layers=1), [], []
    with (
        model.register_forward_pre_hook(lambda *_: gaps.append(common.clock() - ends[-1]) if ends else None),
        model.register_forward_hook(lambda *_: ends.append(common.clock())),
    ):
        model.generate(random_ids(8), roll_out_scorer=Cheap(), **KEPT, **SAMPLE, max_new_tokens=count)
    return sum(gaps[-100:])


@functools.cache
def reader(kind):
    if "TextScorer" in kind:
        return adaroll.TextScorer(lambda _, texts: list(map(len, texts)))
    if "cross-encoder" in kind:
        model = hf.BertForSequenceClassification(hf.BertConfig(**_DECODER | {"num_hidden_layers": 1}, num_labels=1))
        return adaroll.RewardRolloutScorer(model.to(DEVICE), tokenizer="cross-encoder/ms-marco-MiniLM-L6-v2")
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOL, model_max_length=512 if "window" in kind else 9000)
    sizes = {"num_hidden_layers": 1, "vocab_size": len(tokenizer), "max_position_embeddings": 9000}
    config = hf.LlamaConfig(**_DECODER | sizes, num_labels=1, pad_token_id=0)
    return adaroll.RewardRolloutScorer(hf.LlamaForSequenceClassification(config).to(DEVICE), tokenizer=tokenizer)


def scorer_seconds(kind, prompts, length, exchanges=0):
    """Inside a scorer and outside its model, over 100 new tokens of a chat whose messages have `length` tokens."""
    tokenizer, seconds = hf.AutoTokenizer.from_pretrained(SMOL), []
    model = narrow("Llama", num_hidden_layers=1, vocab_size=len(tokenizer))

    class Timed(Counted):
        def score(self, rollouts):
            with Meter(model).running() as meter:
                start = common.clock()
                scores = super().score(rollouts)
                seconds.append(common.clock() - start - meter.seconds())
            return scores

    texts = itertools.cycle(common.lengthened(tokenizer, prompts, length))
    chat = [{"role": role, "content": next(texts)} for role in ["user", "assistant"] * exchanges + ["user"]]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(DEVICE)
    options = {**KEPT, **SAMPLE, "max_new_tokens": 100, "tokenizer": tokenizer}
    model.generate(**inputs, roll_out_scorer=Timed(reader(kind)), **options)
    return sum(seconds)
