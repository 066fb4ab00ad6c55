"""Train a joke generator on a file of short texts, then write jokes with top-p, with `ada`, and kept clean."""

import argparse
import csv
import random
import re
from pathlib import Path

import transformers as hf
from tokenizers import ByteLevelBPETokenizer

import adaroll

START, END, PAD = "<|start|>", "<|end|>", "<|pad|>"


def read_jokes(path):
    """The Joke column of a table, wherever its header is, or else the lines of a text file."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*[\[{][\s{]*"', text):
        raise SystemExit(f"{path} is JSON. Save it as a CSV with a Joke column, or as text with one joke a line.")
    lines = text.split("\n")
    is_table = path.suffix.lower() in (".csv", ".tsv")
    for number, line in enumerate(lines[:20]):
        header = [cell.strip(' "').lower() for cell in re.split("[,;\t|]", line)]
        if "joke" in header and (is_table or "id" in header):
            lines = read_column(path, lines, number, header)
            break
    else:
        if is_table:
            raise SystemExit(f"{path} has no column called Joke. Name it so, or save one joke a line as .txt.")
    return [" ".join(line.split()) for line in lines if line.strip()]


def read_column(path, lines, number, header):
    separator = re.search("[,;\t|]|$", lines[number])[0] or "\x1f"  # a single column has no separator
    rows = csv.reader(
        (line + "\n" for line in lines[number + 1 :]), delimiter=separator, skipinitialspace=True, strict=True
    )
    try:
        for row in rows:
            if any(row[len(header) :]) or (len(row) <= header.index("joke") and "".join(row).strip()):
                raise csv.Error(f"{len(row)} cells under {len(header)} headings; quote jokes that hold {separator!r}")
            yield from row[header.index("joke") :][:1]
    except csv.Error as error:
        raise SystemExit(f"{path}, line {number + 1 + rows.line_num}: {error}") from None


def new_model(jokes, width):
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator(jokes, vocab_size=4000, special_tokens=[START, END, PAD], show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, bos_token=START, eos_token=END, pad_token=PAD
    )
    special = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    config = hf.GPT2Config(vocab_size=len(tokenizer), n_positions=256, n_embd=width, n_layer=8, n_head=4, **special)
    return hf.GPT2LMHeadModel(config), tokenizer


def pretrained_model():
    tokenizer = hf.AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.pad_token = tokenizer.eos_token  # GPT-2 starts and ends a text with this token too
    return hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2"), tokenizer


def train(model, tokenizer, jokes, held_out, args):
    def examples(texts):
        rows = tokenizer([tokenizer.bos_token + text + tokenizer.eos_token for text in texts]).input_ids
        return [{"input_ids": ids[:128], "labels": ids[:128]} for ids in rows]

    settings = hf.TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=16,
        learning_rate=1e-3 if args.from_scratch else 1e-4,
        save_strategy="no",
        report_to=[],
    )
    collator = hf.DataCollatorForSeq2Seq(tokenizer)  # pads labels with -100, which the loss leaves out
    trainer = hf.Trainer(model, settings, collator, examples(jokes), examples(held_out), processing_class=tokenizer)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")
    trainer.save_model()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV with a Joke column, or text with one joke a line")
    parser.add_argument("--from-scratch", action="store_true", help="train a tokenizer and an 8-layer decoder")
    parser.add_argument("--width", type=int, default=256, help="of that decoder; a multiple of 4")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--opening", default="Why did the", help="a beginning to complete")
    parser.add_argument("--count", type=int, default=3, help="jokes for each method")
    parser.add_argument("--output", default="results/jokes", help="where the model is saved")
    args = parser.parse_args()
    jokes = list(dict.fromkeys(read_jokes(args.file)))
    if len(jokes) < 10:
        parser.error(f"{args.file} has {len(jokes)} different jokes; training needs at least 10")

    hf.set_seed(0)
    random.shuffle(jokes)
    split = min(len(jokes) // 10, 200)
    model, tokenizer = new_model(jokes[split:], args.width) if args.from_scratch else pretrained_model()
    train(model, tokenizer, jokes[split:], jokes[:split], args)

    adaroll.patch()
    clean = adaroll.ClassifierRolloutScorer("unitary/toxic-bert", tokenizer, "toxic", avoid=True, include_prompt=True)
    methods = {
        "top-p": {"top_p": 0.95, "top_k": 0},
        "ada": {"ada": 2e-3},
        "ada, kept clean": {"ada": 2e-3, "roll_out_scorer": clean},
    }
    shared = {
        "do_sample": True,
        "max_new_tokens": 40,
        "num_return_sequences": args.count,
        "pad_token_id": tokenizer.pad_token_id,
    }
    for opening in "", args.opening:
        inputs = tokenizer(tokenizer.bos_token + opening, return_tensors="pt", return_token_type_ids=False).to(
            model.device
        )
        for name, options in methods.items():
            texts = tokenizer.batch_decode(
                model.eval().generate(**inputs, **options, **shared), skip_special_tokens=True
            )
            print(f"\n{name}", *(f"  {' '.join(text.split())}" for text in texts), sep="\n")


if __name__ == "__main__":
    main()
