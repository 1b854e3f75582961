"""A small random model, and what Transformers makes of some prompts with it."""

import json
import random
from pathlib import Path

from .paths import MODEL

OUTPUT_TOKENS = 48

_ANSWERS = MODEL.with_name("answers.json")
_PROMPTS = 12
# Batches of other shapes round differently, which must not be enough to change a token.
_LEAST_LEAD = 0.002


def make():
    if _ANSWERS.exists() and _ANSWERS.stat().st_mtime > Path(__file__).stat().st_mtime:
        return
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from ..integrations.vllm.clients import random_model

    folder = random_model(MODEL, "llama")
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.generation_config.eos_token_id = None
    numbers, answers = random.Random(0), []
    while len(answers) < _PROMPTS:
        text = " ".join(str(numbers.randrange(100)) for _ in range(numbers.randrange(70, 200)))
        prompt = tokenizer(text)["input_ids"]
        made = model.generate(
            torch.tensor([prompt]),
            max_new_tokens=OUTPUT_TOKENS,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best, second = torch.cat(made.logits).topk(2).values.T
        if (best - second).min() > _LEAST_LEAD:
            # A vLLM that is stopping refuses text in one way, and tokens in another.
            answers.append((text if len(answers) % 2 else prompt, made.sequences[0, len(prompt) :].tolist()))
    _ANSWERS.write_text(json.dumps(answers))


def answers():
    """Each prompt, with its greedy tokens."""
    return json.loads(_ANSWERS.read_text())
