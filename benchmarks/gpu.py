"""The warper and both strategies beside upstream, on 7B-sized models with random weights. It downloads nothing."""

import argparse
import functools
import gc
import random
from pathlib import Path

import torch
import transformers as hf
from scipy.optimize import brentq
from tokenizers import Tokenizer, models, pre_tokenizers

import adaroll

from . import common, targets, throughput
from .warper import warper_workloads

# The generator has the sizes of Qwen2-7B, and the scorer those of DistilBERT.
FULL = {
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
TOY = dict(zip(FULL, (2000, 64, 128, 2, 4, 2)))
TOY_SCORER = {"dim": 32, "hidden_dim": 64, "n_layers": 1, "n_heads": 2}
ENTROPY = 1.7  # nats a token, as in SmolLM2-135M-Instruct's answers to questions.txt
LOG_ODDS_SPREAD = 4.0  # the scorer is sure of most texts, and likes half of them
# The hybrid is a Qwen3.5 of the same sizes, with linear attention in three layers of four.
TOY_HYBRID = {"num_hidden_layers": 4, "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
STEERING, OTHERS = ["kept rollouts", "best-of-64"], ["greedy", "top-p", "ada", "rollouts"]
# By the name of its file, the most important first: each stage's model, arms, whether they compile, and batch size.
STAGES = {
    "steering": ("qwen2", STEERING, False, 1),
    "steering-compiled": ("qwen2", STEERING, True, 1),
    "hybrid": ("qwen3_5_text", STEERING, False, 1),
    "others": ("qwen2", OTHERS, False, 1),
    "warper": ("qwen2", [], False, 1),
    "batch": ("qwen2", [*STEERING, *OTHERS], False, 8),
    "others-compiled": ("qwen2", OTHERS, True, 1),
    "hybrid-compiled": ("qwen3_5_text", STEERING, True, 1),
}


def made_up_tokenizer(size):
    words = models.WordLevel({f"w{token}": token for token in range(size)}, unk_token="w1")
    backend = Tokenizer(words)
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, padding_side="left", pad_token="<pad>")


def mean_entropy(logits):
    return torch.special.entr(logits.float().softmax(-1)).sum(-1).mean().item()


@torch.no_grad()
def peaked_generator(sizes, tokenizer, texts, dtype, model_type="qwen2"):
    """Random weights give flat logits. The last layer is scaled until they are as peaked as a trained model's."""
    config = hf.AutoConfig.for_model(model_type, **sizes)
    with torch.device(common.DEVICE):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    model.generation_config = hf.GenerationConfig(pad_token_id=tokenizer.pad_token_id)
    logits = model(**common.encode(model, tokenizer, texts[:8])).logits.float()
    model.lm_head.weight *= brentq(lambda scale: mean_entropy(scale * logits) - ENTROPY, 0, 1e4, rtol=1e-3)
    return model


@torch.no_grad()
def opinionated_scorer(sizes, tokenizer, texts):
    """A random classifier rates all texts alike. Its head is shifted and scaled until it does not."""
    config = hf.DistilBertConfig(vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id, num_labels=1, **sizes)
    model = hf.DistilBertForSequenceClassification(config).eval().to(common.DEVICE)
    spread, mean = torch.std_mean(model(**common.encode(model, tokenizer, texts)).logits)
    model.classifier.bias.sub_(mean).mul_(LOG_ODDS_SPREAD / spread)
    model.classifier.weight.mul_(LOG_ODDS_SPREAD / spread)
    return adaroll.ClassifierRolloutScorer(model, tokenizer=tokenizer)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toy", action="store_true", help="a tiny model, which needs no GPU")
    parser.add_argument("--output", type=Path, default=Path("results"), help="a folder")
    parser.add_argument("--stages", nargs="+", default=list(STAGES), choices=list(STAGES), help="which, in order")
    args = parser.parse_args(arguments)
    if not args.toy and common.DEVICE != "cuda":
        parser.error("this needs a CUDA GPU with about 80 GiB. To try the script without one, pass --toy")

    torch.manual_seed(0)
    sizes, dtype = (TOY, "float32") if args.toy else (FULL, "bfloat16")
    words = sizes["vocab_size"] - 1  # and one token for padding
    tokenizer, generator = made_up_tokenizer(words), random.Random(0)
    texts = [" ".join(f"w{generator.randrange(words)}" for _ in range(16)) for _ in range(64)]
    scorer = opinionated_scorer(TOY_SCORER if args.toy else {}, tokenizer, texts)

    @functools.lru_cache(maxsize=1)  # or the other model would count as peak memory
    def generator_of(model_type):
        torch.manual_seed(0)
        own = TOY_HYBRID if args.toy and model_type != "qwen2" else {}
        return peaked_generator(sizes | own, tokenizer, texts, dtype, model_type)

    shapes = "--new-tokens 4 --repeats 2 --prompt-lengths 16" if args.toy else "--new-tokens 32 --prompt-lengths 256"
    for stage in args.stages:
        model_type, methods, compiles, batch_size = STAGES[stage]
        model, output = generator_of(model_type), args.output / f"gpu-{stage}.json"
        gc.collect()
        name = f"Random {model_type} with peaked logits, {model.num_parameters():,} parameters"
        options = ["--model", name, "--dtype", dtype, "--batch-sizes", str(batch_size), "--output", str(output)]
        arms = ["--arms", *(method + throughput.COMPILED * compiles for method in methods)] if methods else []
        settings = throughput.parse_arguments([*options, "--scorer", "Random DistilBERT", *shapes.split(), *arms])
        if methods:
            throughput.measure(model, tokenizer, scorer, texts, settings)
        else:
            workloads = warper_workloads(model, tokenizer, texts, [sizes["vocab_size"]])
            targets.run(workloads, settings.repeats, common.Results(output, "targets", settings))


if __name__ == "__main__":
    main()
