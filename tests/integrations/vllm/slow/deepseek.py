"""A small random model in the shape of DeepSeek V3: MLA, a dense layer, a layer of experts, and MTP."""

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY_SIZE, HIDDEN_SIZE = 256, 64
DENSE_LAYER, EXPERT_LAYER, MTP_LAYER = range(3)
LATENT_SIZE, ROPE_SIZE = 512, 64  # DeepSeek's own, and the only ones that vLLM's CPU back end takes.
CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": MTP_LAYER,
    "first_k_dense_replace": EXPERT_LAYER,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": LATENT_SIZE,
    "qk_rope_head_dim": ROPE_SIZE,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "initializer_range": 0.2,  # Large, so that its tokens depend on the whole context.
}


class DeepSeek:
    """It is saved in `folder`.

    A random draft would never be accepted, whatever its KV. So the dense layer is made to change little, and
    the MTP layer is the expert layer, applied to the next token's embedding. It is often right, if it has
    the KV of the prompt.
    """

    def __init__(self, folder):
        torch.set_num_threads(1)  # Its threads spin, and the servers need the cores.
        torch.manual_seed(0)
        self._model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **CONFIG))
        self._model.eval().requires_grad_(False)
        embedding, dense = self._model.model.embed_tokens.weight, self._model.model.layers[DENSE_LAYER]
        embedding.copy_(torch.nn.functional.rms_norm(embedding, [HIDDEN_SIZE]))  # MTP normalises its input.
        dense.self_attn.o_proj.weight.mul_(0.01)
        dense.mlp.down_proj.weight.mul_(0.01)

        self._model.save_pretrained(folder)
        weights = load_file(checkpoint := folder / "model.safetensors")
        save_file(weights | _mtp_weights(weights), checkpoint)
        # A real vocabulary would take Triton's interpreter too long to sample from.
        words = models.WordLevel({f"t{token}": token for token in range(VOCABULARY_SIZE)}, unk_token="t0")
        PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
        self.path = str(folder)

    def answer(self, prompt, count):
        """The greedy tokens that transformers gives, with no cache, draft or server."""
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self._model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
        return tokens[len(prompt) :]


def _mtp_weights(weights):
    copied = f"model.layers.{EXPERT_LAYER}."
    layer = {name.removeprefix(copied): weights[name] for name in weights if name.startswith(copied)} | {
        "embed_tokens.weight": weights["model.embed_tokens.weight"],
        "enorm.weight": torch.ones(HIDDEN_SIZE),
        "hnorm.weight": torch.ones(HIDDEN_SIZE),
        "eh_proj.weight": torch.eye(HIDDEN_SIZE, 2 * HIDDEN_SIZE),  # The embedding, and not the hidden state.
        "shared_head.norm.weight": weights["model.norm.weight"],
        "shared_head.head.weight": weights["lm_head.weight"],
    }
    return {f"model.layers.{MTP_LAYER}.{name}": tensor.clone() for name, tensor in layer.items()}
