"""Both methods on GPT-2, each beside what people use today."""

import time

import torch
import transformers

import adaroll

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
adaroll.patch()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2").to(device)
tokenizer = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
scorer = adaroll.ClassifierRolloutScorer(
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE"
)


def compare(prompt, methods, **shared):
    print(f"\n{prompt} ...")
    inputs = tokenizer(prompt, return_tensors="pt").to(device)
    for name, options in methods.items():
        model.generate(**inputs, **options, max_new_tokens=2)  # warm-up
        torch.manual_seed(0)
        start = time.perf_counter()
        output = model.generate(**inputs, **options, **shared)
        text = tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        seconds = time.perf_counter() - start
        labels = output.masked_fill(torch.arange(output.shape[1], device=device) < inputs.input_ids.shape[1], -100)
        with torch.no_grad():
            perplexity = model(output, labels=labels).loss.exp()
        (positive,) = scorer.classifier.get_scores([text])
        print(f"\n  {name}: {seconds:.1f} s, perplexity {perplexity:.1f}, P(positive) {positive:.2f}")
        print("   ", " ".join(text.split()))


compare(
    "The lighthouse keeper climbed the stairs and",
    {"top_p=0.95": {"do_sample": True, "top_p": 0.95, "top_k": 0}, "ada=5e-4": {"ada": 5e-4}},
    max_new_tokens=60,
)
for prompt in "Our flight was cancelled twice, and", "The food at this restaurant was cold, and":
    steered = {"num_beams": 5, "roll_out_scorer": scorer, "branching_factor": 20, "rollout_length": 5}
    compare(prompt, {"beam search": {"num_beams": 5}, "steered to positive": steered}, max_new_tokens=20)
