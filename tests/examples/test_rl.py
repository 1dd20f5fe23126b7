import re

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")


def tiny_chat_model(folder):
    """With so few words, answers end early and at different lengths."""
    words = {
        word: number for number, word in enumerate(["end", "?", "What", "is", "the", "of", "sky", "bees"])
    }
    by_words = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    by_words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=by_words, eos_token="end")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ends = {"eos_token_id": 0, "pad_token_id": 0, "tie_word_embeddings": True}
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=len(words), **sizes, **ends)
    ).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        None,
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=[pytest.mark.pretrained, pytest.mark.soak]),
    ],
)
def test_the_first_update_is_that_of_one_process(run_example, import_example, tmp_path, name):
    argv = ["--model", name or tiny_chat_model(tmp_path / "tiny"), "--steps", "1", "--out", str(tmp_path)]
    run_example("rl.py", *argv, ranks=2)
    rl, load = import_example("rl"), transformers.AutoModelForCausalLM.from_pretrained
    args = rl.parse(argv)
    plain, tokenizer = (
        load(args.model, dtype=torch.float32),
        transformers.AutoTokenizer.from_pretrained(args.model),
    )
    groups = [rl.answer(plain, tokenizer, number, 0, args)[0] for number in range(len(rl.QUESTIONS))]
    assert len({len(tokens) - start for group in groups for tokens, start, _ in group}) > 1
    sums, counts = zip(*(rl.policy_loss(plain, group, "cpu") for group in groups), strict=True)
    (sum(sums) / sum(counts)).backward()
    torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
    torch.optim.AdamW(plain.parameters(), lr=args.lr).step()
    for want, found in zip(plain.parameters(), load(tmp_path / "model").parameters(), strict=True):
        is_clear = want.grad.abs() > 1e-6  # AdamW takes a full step even where a gradient is only rounding.
        torch.testing.assert_close(found[is_clear], want[is_clear], atol=args.lr / 20, rtol=2e-7)


@pytest.mark.pretrained
@pytest.mark.soak
def test_the_reward_rises(run_example, tmp_path):
    output = run_example("rl.py", "--out", tmp_path, ranks=2)
    rewards = list(map(float, re.findall(r"reward (\S+),", output)))
    assert len(rewards) == 8 and min(rewards[-2:]) > rewards[0] + 0.1
