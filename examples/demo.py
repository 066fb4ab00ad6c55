"""A small chat model's answers to ordinary requests: sampled once, the best of 64, and steered with 16 rows."""

import re
import time

import torch
import transformers

import adaroll

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
adaroll.patch()
chat = transformers.pipeline("text-generation", "HuggingFaceTB/SmolLM2-135M-Instruct")

NEW_TOKENS = 48
METHODS = {
    "sampled once": {"num_beams": 1, "branching_factor": 1},
    "best of 64": {"branching_factor": 64, "rollout_length": NEW_TOKENS},
    "steered, 16 rows": {},
}


def plain_style(prompts, answers, finished):
    """Saying nothing would keep the rule, so an answer that ends loses a point for each word short of 25."""
    slips = [len(re.findall(r",|\bthe\b", answer, re.IGNORECASE)) for answer in answers]
    missing = [max(25 - len(answer.split()), 0) * is_finished for answer, is_finished in zip(answers, finished)]
    return [-sum(faults) for faults in zip(slips, missing)]


words = ["dog", "piano", "rain", "window"]
REQUESTS = [
    (
        f"Write one sentence with the words {', '.join(words)}.",
        "the share of those words",
        adaroll.KeywordRolloutScorer(words),
    ),
    (
        "Why is the sky blue?",
        'minus 1 for each comma and "the", in 25 words or more',
        adaroll.TextScorer(plain_style, max_score=0),
    ),
    ("What causes the seasons?", "relevance", adaroll.RewardRolloutScorer("cross-encoder/ms-marco-MiniLM-L6-v2")),
]

for request, meaning, scorer in REQUESTS:
    print(f"\n{request} (Score: {meaning}.)")
    messages = [{"role": "user", "content": request}]
    inputs = chat.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    options = {**inputs.to(chat.device), "roll_out_scorer": scorer, "keep_rollouts": True, "ada": 1e-3}
    chat.model.generate(**options, max_new_tokens=2)  # warm-up
    for name, sizes in METHODS.items():
        torch.manual_seed(0)
        start = time.perf_counter()
        output = chat.model.generate(**options, **sizes, max_new_tokens=NEW_TOKENS, return_dict_in_generate=True)
        answer = chat.tokenizer.decode(output.sequences[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        print(f"\n  {name}: score {output.rollout_scores.item():.2f}, {time.perf_counter() - start:.1f} s")
        print("   ", " ".join(answer.split()))
