"""Fine-tunes a Hugging Face language model on a text file. It needs `transformers`.

    elastic-comm run -n 2 examples/finetune_huggingface.py input.txt --output tuned

`transformers.AutoModelForCausalLM.from_pretrained("tuned")` loads the result.
"""

import argparse
import math
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import elastic_comm as ec
from elastic_comm.torch import Elastic


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--micro-batch-size", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--lr", type=float, default=5e-5)
    options = parser.parse_args()
    if not options.text.is_file():
        parser.error(f"{options.text} is not a file")
    return options


def blocks_of(tokenizer, path, context):
    """Equally long, so that the mean over samples is also the mean over tokens."""
    tokens = tokenizer(path.read_text(errors="replace"), verbose=False)["input_ids"]
    if len(tokens) < context:
        raise SystemExit(f"{path} has {len(tokens)} tokens, fewer than --context")
    return torch.tensor(tokens[: len(tokens) // context * context]).view(-1, context)


def main():
    options = parse()
    with ec.init(device=options.device) as comm:
        print(f"pid {os.getpid()}")
        device = torch.device("cpu")
        if options.device == "cuda":
            device = torch.device("cuda", comm.local_rank % torch.cuda.device_count())
            torch.cuda.set_device(device)
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        model.to(device).train()
        dataset = blocks_of(tokenizer, options.text, options.context)
        steps = options.epochs * math.ceil(len(dataset) / options.batch_size)
        optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
        scheduler = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

        elastic = Elastic(
            model,
            optimizer,
            state={"scheduler": scheduler},
            comm=comm,
            checkpoint_dir=options.checkpoint_dir,
        )
        for step in elastic.steps(
            dataset, options.batch_size, options.micro_batch_size, options.epochs
        ):
            with step:
                mean_loss = torch.zeros((), device=device)
                for tokens in step.batches():
                    tokens = tokens.to(device)
                    with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
                        loss = model(input_ids=tokens, labels=tokens).loss
                    loss.backward()
                    mean_loss += step.weight * loss.detach()
                comm.all_reduce(mean_loss)
            if step.committed:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                if comm.rank == 0:
                    print(f"step {step.index}: loss {mean_loss.item():.3f} on {comm.size} workers")

        if comm.rank == 0:
            model.save_pretrained(options.output)
            tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
