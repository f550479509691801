"""The examples of `Elastic`, run as their text says."""

import sys

import elastic_cases as cases
import pytest
from elastic_models import example
from support.workers import die, results
from torch.optim.optimizer import register_optimizer_step_post_hook


@pytest.mark.soak
def test_the_gpt_example_survives_kills_and_a_join():
    cases.check_the_gpt_example("cpu", steps=60)


def _make_tiny_model(folder):
    import tokenizers
    import transformers

    vocabulary = {
        c: i for i, c in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))
    }
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.GPT2Config(
        vocab_size=256,
        n_positions=128,
        n_embd=16,
        n_layer=1,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def _finetune(folder, is_victim):
    import torch
    import transformers

    _make_tiny_model(folder / f"base-{is_victim}")
    if is_victim:
        register_optimizer_step_post_hook(lambda *_: die())
    sys.argv[1:] = [str(cases.TEXT), "--model", str(folder / f"base-{is_victim}"), "--lr", "0.01"]
    sys.argv += ["--output", str(folder / "tuned"), "--epochs", "3", "--micro-batch-size", "8"]
    example("finetune_huggingface").main()
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tuned")
    tokens = torch.tensor([tokenizer(cases.TEXT.read_text()[:100])["input_ids"]])
    load = transformers.AutoModelForCausalLM.from_pretrained
    return [
        load(folder / name)(tokens, labels=tokens).loss.item() for name in ("base-False", "tuned")
    ]


@pytest.mark.slow
def test_the_hugging_face_example_learns_through_a_kill(warm_job, tmp_path):
    workers = [warm_job.start(_finetune, tmp_path, v, init=False, size=2) for v in (True, False)]
    [(before, after)] = results(workers[1:])
    assert after < before - 1
