"""Real vLLM servers share KV by their weights, wherever those lie."""

import contextlib
import shutil

import openai
import pytest

from ..clients import counting, fresh, idle, new_stack, random_model, receipt, tokens

pytestmark = pytest.mark.timeout(1200)

PROMPT = list(range(100, 200))
WHOLE_BLOCKS = 96


def fine_tune(folder):
    """It changes one tensor, and leaves the configuration and the size of the file as they are."""
    from safetensors.torch import load_file, save_file

    weights = load_file(file := folder / "model.safetensors")
    weights["model.layers.0.self_attn.v_proj.weight"].neg_()
    save_file(weights, tuned := folder / "tuned", {"format": "pt"})
    tuned.rename(file)


async def test_one_model_matches_at_two_paths_and_two_models_differ_at_one(tmp_path):
    model = random_model(tmp_path / "first" / "model", "llama")
    elsewhere = shutil.copytree(model, tmp_path / "elsewhere")
    fine_tune(shutil.copytree(model, tmp_path / "tuned" / "model"))
    with new_stack(tmp_path) as stack:
        options = {"store": True, "registry": stack.store("64MiB")}
        # A relative path means other files in each server, as a mount does, so all can start at once.
        with contextlib.chdir(tmp_path / "first"):
            first = stack.vllm("first", "kv_both", "./model", **options)
        with contextlib.chdir(tmp_path / "tuned"):
            tuned = stack.vllm("tuned", "kv_both", "./model", **options)
        moved = stack.vllm("moved", "kv_both", str(elsewhere), **options)
        for server in (first, tuned, moved):
            stack.wait(server, "/health")

        alone = await tokens(first, PROMPT, saved := fresh())
        await idle(first)  # So it has saved the prompt.
        async with counting(tuned) as grown:
            its_own = await tokens(tuned, PROMPT, saved)
        assert its_own != alone and not grown["external_kv_transfer"]
        async with counting(moved) as grown:
            assert await tokens(moved, PROMPT, saved) == alone
        assert grown["external_kv_transfer"] == WHOLE_BLOCKS

        params = await receipt(first, PROMPT, salt := fresh())
        async with counting(moved) as grown:
            assert await tokens(moved, PROMPT, salt, params=params) == alone
        assert grown["external_kv_transfer"] == len(PROMPT) - 1
        params = await receipt(first, PROMPT, salt := fresh())
        with pytest.raises(openai.InternalServerError, match="the tags differ"):  # Even under "recompute".
            await tokens(tuned, PROMPT, salt, params=params)
        assert await tokens(tuned, PROMPT, salt) == its_own
        await idle(first, tuned)
        assert "the tags differ" in tuned.log.read_text()
