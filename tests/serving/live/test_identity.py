"""Real vLLM servers share KV by their weights, wherever those lie."""

import pytest

from ..clients import counting, fresh, idle, new_stack, random_model, receipt, tokens

pytestmark = pytest.mark.timeout(1200)

PROMPT = list(range(100, 200))


def fine_tune(folder):
    """It changes one tensor, and leaves the configuration and the size of the file as they are."""
    from safetensors.torch import load_file, save_file

    weights = load_file(file := folder / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"].neg_()
    save_file(weights, tuned := folder / "tuned", {"format": "pt"})
    tuned.rename(file)


async def test_one_model_matches_at_two_paths_and_two_models_differ_at_one(tmp_path):
    here, there = (random_model(tmp_path / name, "llama") for name in ("here", "there"))
    with new_stack(tmp_path) as stack:
        options = {"store": True, "registry": stack.store("64MiB")}
        first = stack.vllm("first", "kv_both", here, **options)
        moved = stack.vllm("moved", "kv_both", there, "--tensor-parallel-size", "2", **options)
        stack.wait(first, "/health")
        fine_tune(tmp_path / "here")
        tuned = stack.vllm("tuned", "kv_both", here, **options)

        stack.wait(moved, "/health")
        alone, salt = await tokens(first, PROMPT), fresh()
        async with counting(moved) as grown:
            assert await tokens(moved, PROMPT, salt, params=await receipt(first, PROMPT, salt)) == alone
        assert grown["external_kv_transfer"] == len(PROMPT) - 1

        await idle(first)  # So it has saved the prompt.
        stack.wait(tuned, "/health")
        async with counting(tuned) as grown:
            its_own = await tokens(tuned, PROMPT, salt)
        assert its_own != alone and not grown["external_kv_transfer"]

        # Its hand-off is refused too, and vLLM recomputes.
        params = await receipt(first, PROMPT, salt := fresh())
        assert await tokens(tuned, PROMPT, salt, params=params) == its_own
        assert "the tags differ" in tuned.log.read_text()
