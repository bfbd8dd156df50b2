import pytest
import torch
from transformers import AutoModelForCausalLM, GPT2Config


@pytest.fixture(scope="session")
def narrow_gpt2(pretrained, tmp_path_factory):
    """A folder with GPT-2's tokenizer, layers and heads, but narrow random weights."""
    folder = tmp_path_factory.mktemp("narrow-gpt2")
    pretrained("openai-community/gpt2").tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(GPT2Config(n_embd=24, initializer_range=0.2)).save_pretrained(folder)
    return folder


@pytest.fixture
def on_model(request):
    """Puts the manual's code on the "narrow" stand-in for GPT-2, or leaves it on the "real" one."""

    def rewrite(code, size):
        name = "openai-community/gpt2"
        if name not in code:
            return code
        request.getfixturevalue("gpt2")
        return code if size == "real" else code.replace(name, request.getfixturevalue("narrow_gpt2").as_posix())

    return rewrite
