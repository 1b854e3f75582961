"""Small random models, one for each kind of cache. Each has four layers."""

import copy
import json

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ..clients import sglang

VOCABULARY_SIZE = 1024
COMMON = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # Large, so that its tokens depend on the whole context.
    "tie_word_embeddings": False,  # Or it repeats its last token.
}
PLAIN = {"model_type": "llama"}
MLA = {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": None,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "first_k_dense_replace": 4,
    "moe_layer_freq": 1,
    "n_routed_experts": 8,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 2.0,
        "original_max_position_embeddings": 1024,
    },
}
WINDOW = {
    "model_type": "mellum",
    "sliding_window": 40,
    "mlp_layer_types": ["dense"] * 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
GATED_DELTA = {
    "model_type": "qwen3_next",
    "full_attention_interval": 2,  # SGLang reads this, and Transformers the next.
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}

# For one layer, over all ranks, in float32.
PAGE_NBYTES = sglang.PAGE_SIZE * 2 * 2 * 16 * 4  # K and V, of two heads.
LATENT_PAGE_NBYTES = sglang.PAGE_SIZE * (32 + 16) * 4
STATE_NBYTES = (4 * 16 * 16 + 3 * (2 + 2 + 4) * 16) * 4  # A matrix a head, and three tokens' Q, K and V.


class Model:
    """It is saved in `folder`."""

    def __init__(self, folder, config):
        torch.manual_seed(0)
        self._model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**COMMON | config))
        self._model.eval().requires_grad_(False)
        for name, weight in self._model.named_parameters():
            if name.endswith("A_log"):  # As it is made, a recurrent state forgets within a token or two.
                weight.fill_(-4)
            elif "embed_tokens" in name:  # EAGLE's first layer does not normalise its input.
                weight.copy_(torch.nn.functional.rms_norm(weight, weight.shape[1:]))
        self._model.save_pretrained(folder)
        words = models.WordLevel({f"t{token}": token for token in range(VOCABULARY_SIZE)}, unk_token="t0")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
        self.path = str(folder)

    def save_draft(self, folder):
        """An EAGLE draft that is this Llama again, and so is often right if it has the prompt's KV."""
        config = copy.deepcopy(self._model.config)
        config.architectures = ["LlamaForCausalLMEagle"]
        config.save_pretrained(folder)
        weights = self._model.model.layers.state_dict(prefix="layers.")
        del weights["layers.0.input_layernorm.weight"]
        # It takes a token's embedding, and leaves the target's hidden state.
        weights["fc.weight"] = torch.eye(config.hidden_size, 2 * config.hidden_size)
        weights["fc.bias"] = torch.zeros(config.hidden_size)
        save_file(weights, folder / "model.safetensors")
        return str(folder)

    def save_adapter(self, folder, seed):
        """A LoRA adapter of every layer's queries and values."""
        folder.mkdir(exist_ok=True)
        config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        torch.manual_seed(seed)
        weights = {}
        for name, module in self._model.named_modules(prefix="base_model.model"):
            if name.endswith(("q_proj", "v_proj")):
                weights[f"{name}.lora_A.weight"] = torch.randn(8, module.in_features) / 8
                weights[f"{name}.lora_B.weight"] = torch.randn(module.out_features, 8) / 8
        save_file(weights, folder / "adapter_model.safetensors")
        return str(folder)

    def answer(self, prompt, count):
        """What Transformers generates, with no cache, in the form of SGLang's answer."""
        tokens, logprobs = list(prompt), []
        for _ in range(count):
            best = self._model(torch.tensor([tokens]), use_cache=False).logits[0, -1].log_softmax(0).max(0)
            tokens.append(best.indices.item())
            logprobs.append([best.values.item()])
        return {"output_ids": tokens[len(prompt) :], "meta_info": {"output_token_logprobs": logprobs}}
