"""Is text from `ada` better? Repetition, diversity, coherence, MAUVE and set size, beside other decoding methods."""

import argparse
import importlib.util
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

import adaroll

from . import common, metrics
from .baselines import DECODING, SAMPLE
from .report import publish


def share(text):
    if not 0 < float(text) < 1:
        raise ValueError(text)
    return float(text)


def continue_prompts(model, tokenizer, prompts, options, args):
    """The continuations and, if they were sampled, the mean number of tokens that each step could draw."""
    texts, sizes = [], []
    torch.manual_seed(0)
    for start in range(0, len(prompts), args.batch_size):
        inputs = common.encode(model, tokenizer, prompts[start : start + args.batch_size], args.chat)
        output = model.generate(
            **inputs, **options, max_new_tokens=args.new_tokens, return_dict_in_generate=True, output_scores=True
        )
        tokens, lengths = common.generated(model, inputs, output.sequences)
        texts += tokenizer.batch_decode(tokens, skip_special_tokens=True)
        kept = torch.stack([scores.isfinite().sum(1) for scores in output.scores], dim=1)
        sizes += [row[:length].float().mean().item() for row, length in zip(kept, lengths)]
    return texts, sizes if options["do_sample"] else None


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default=common.GPT2, help="the generator")
    add("--dtype", default="float32", choices=common.DTYPES, help="the generator's")
    add("--prompts", type=Path, default=common.HERE / "prompts.txt", help='with "reference" for MAUVE and real text')
    add("--chat", action="store_true", help="put each prompt into the chat template, as the user's message")
    add("--ada", type=share, nargs="+", default=[1e-4, 5e-4, 1e-3, 5e-3, 1e-2, 2e-2], help="the values to compare")
    add("--limit", type=common.positive, default=200, help="use the first so many prompts")
    add("--new-tokens", type=common.positive, default=128, help="references are cut to this length too")
    add("--batch-size", type=common.positive, default=25, help="prompts in one call")
    add("--coherence-model", default="sentence-transformers/all-MiniLM-L6-v2", help="embeds prompt and continuation")
    add("--mauve-model", default="openai-community/gpt2-large", help="embeds texts for MAUVE")
    add("--output", type=Path, default=Path("results/sampling.json"), help="the table and chart go beside it")
    args = parser.parse_args(arguments)
    records = common.read_records(args.prompts)[: args.limit]
    prompts, has_references = [record["prompt"] for record in records], any("reference" in r for r in records)
    if has_references:
        records = common.read_records(args.prompts, ("prompt", "reference"))[: args.limit]
        if not importlib.util.find_spec("mauve"):
            parser.error("MAUVE needs the `mauve` extra: pip install -e '.[mauve]'")

    adaroll.patch()
    model, tokenizer = common.load(args.model, args.dtype)
    results, embed = common.Results(args.output, "sampling", args), metrics.Embedder(args.coherence_model)
    results.data["prompts"] = prompts
    meanings = embed(prompts)

    def judged(name, texts):
        counts = metrics.ngram_counts(text.split() for text in texts)
        return {
            "arm": name,
            "repetition": metrics.bootstrap(metrics.repetition, counts),
            "diversity": metrics.bootstrap(metrics.diversity, counts),
            "coherence": metrics.bootstrap(np.mean, torch.cosine_similarity(meanings, embed(texts)).numpy()),
            "texts": texts,
        }

    if has_references:
        features = metrics.Embedder(args.mauve_model, last_token=True)
        references = [
            tokenizer.decode(tokenizer(r["reference"], add_special_tokens=False).input_ids[: args.new_tokens])
            for r in records
        ]
        real = features(references)
        results.add(judged("real text", references))
    for name, options in tqdm((DECODING | {f"ada {ada:g}": SAMPLE | {"ada": ada} for ada in args.ada}).items()):
        texts, sizes = continue_prompts(model, tokenizer, prompts, options, args)
        row = judged(name, texts) | {"set_size": sizes and metrics.bootstrap(np.mean, sizes)}
        results.add(row | {"mauve": metrics.mauve(real, features(texts)) if has_references else None})
    publish(results)


if __name__ == "__main__":
    main()
