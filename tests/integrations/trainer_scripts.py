"""Scripts for the trainers of Transformers and TRL. With `faults` they change their one line."""

import json
import os
import random
import runpy
import sys
from pathlib import Path

import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<eos>", *(f"w{number}" for number in range(30))]


def tiny_model(dropout=0.0):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        num_attention_heads=2,
        attention_dropout=dropout,
        initializer_range=0.3,
        pad_token_id=0,
        eos_token_id=1,
        **sizes,
    )
    return transformers.LlamaForCausalLM(config)


def tiny_tokenizer():
    core = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def lines(count, seed):
    """Of uneven length."""
    generator = random.Random(seed)
    return [
        " ".join(generator.choices(WORDS[2:14], k=generator.randint(2, 14))) + " "
        for _ in range(count)
    ]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


class Journal(transformers.TrainerCallback):
    """Written as users write them: it opens its file once, and only on rank 0."""

    def on_train_begin(self, args, state, control, **_):
        if state.is_world_process_zero:
            self.file = Path(args.output_dir, "journal").open("a", buffering=1)  # noqa: SIM115

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and hasattr(self, "file"):
            print(json.dumps([state.global_step, sorted(logs)]), file=self.file)


class Watching(transformers.TrainerCallback):
    """As a tracker does. A new rank 0 adds this hook in the middle of its loop."""

    def on_train_begin(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            model.register_forward_hook(lambda *_: None)


class Striking(transformers.TrainerCallback):
    def __init__(self, faults):
        self.faults = faults

    def on_step_end(self, args, state, control, **_):
        self.faults.at("end of step", state.global_step)


class EndsEpoch(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step == 2


def accuracy(prediction):
    labels = prediction.label_ids[:, 1:]
    return {"accuracy": (prediction.predictions[:, :-1] == labels)[labels >= 0].mean()}


def build(kind, folder, workers, pretrained=None, dropout=0.0, callbacks=(), **options):
    """`workers` is how many this process stands for."""
    settings = {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 3,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-3,  # Or Adam would magnify the rounding in a gradient near 0.
        "warmup_steps": 2,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 3,
        "save_total_limit": 2,
        "load_best_model_at_end": True,
        "include_num_input_tokens_seen": "non_padding",
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "dataloader_pin_memory": False,
        **options,
    }
    settings["gradient_accumulation_steps"] = (
        options.get("gradient_accumulation_steps", 2) * workers
    )
    model, tokenizer = tiny_model(dropout), tiny_tokenizer()
    if pretrained:
        still = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model = transformers.AutoModelForCausalLM.from_pretrained(pretrained, **still)
        tokenizer = transformers.AutoTokenizer.from_pretrained(pretrained)
        tokenizer.pad_token = tokenizer.eos_token
    # The last step of an epoch has too few micro-batches for three workers.
    # Transformers 5.17 would carry a stream's short last step over into the next epoch.
    texts = lines(48 if kind == "stream" else 39, 0), lines(13, 1)
    common = {"processing_class": tokenizer, "callbacks": [Journal(), *callbacks]}
    if kind in ("trainer", "stream"):
        train, held_out = ([dict(tokenizer(line)) for line in each] for each in texts)
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(**settings),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            Stream(train) if kind == "stream" else train,
            Stream(held_out) if kind == "stream" else held_out,
            compute_metrics=accuracy,
            preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
            **common,
        )
    import datasets
    import peft
    import trl

    if kind == "sft":
        train, held_out = (datasets.Dataset.from_dict({"text": each}) for each in texts)
        common["peft_config"] = peft.LoraConfig(r=4, task_type="CAUSAL_LM")
        args = trl.SFTConfig(**settings)
        return trl.SFTTrainer(model, args, train_dataset=train, eval_dataset=held_out, **common)
    train, held_out = (
        datasets.Dataset.from_dict(
            {"prompt": each, "chosen": lines(len(each), 2), "rejected": lines(len(each), 3)}
        )
        for each in texts
    )
    args = trl.DPOConfig(**settings)
    return trl.DPOTrainer(
        model, tiny_model(), args, train_dataset=train, eval_dataset=held_out, **common
    )


def strike(trainer, faults):
    """In the middle of a backward pass, of an evaluation and of a checkpoint."""

    def at(what):
        faults.at(what, trainer.state.global_step)

    def in_layer(module, inputs, output):
        if not module.training:
            at("evaluation")
        elif output.requires_grad:
            output.register_hook(lambda _: at("training"))

    def after(what, method):
        return lambda *arguments, **options: (method(*arguments, **options), at(what))[0]

    norm = next(x for name, x in trainer.model.named_modules() if name.endswith((".norm", ".ln_f")))
    norm.register_forward_hook(in_layer)
    trainer._save_rng_state = after("saving", trainer._save_rng_state)
    trainer._load_best_model = after("loading the best", trainer._load_best_model)
    trainer.add_callback(Striking(faults))
    trainer.add_callback(Watching())
    faults.comm = trainer.elastic_job.comm


def train(folder, kind, faults=None, workers=1, resume=None, patience=None, **options):
    if faults:
        from elastic_comm.integrations.transformers import make_elastic
    callbacks = [transformers.EarlyStoppingCallback(patience, 100)] if patience else []
    callbacks += [EndsEpoch()] if options.pop("ends_epoch", False) else []
    shards, guarded = options.pop("shards", None), options.pop("guarded", False)
    twice = options.pop("twice", False)
    trainer = build(kind, folder, workers, callbacks=callbacks, **options)
    if faults:
        make_elastic(trainer, shards=shards)
        strike(trainer, faults)
    trainer.train(resume_from_checkpoint=resume)
    if twice:
        trainer.train()
    if not guarded or trainer.is_world_process_zero():
        trainer.save_model(folder / "final")
    if guarded != "last":
        trainer.evaluate()
    [weights] = (folder / "final").glob("*.safetensors") if not guarded else [None]
    return {
        "weights": weights and load_file(weights),
        "logs": trainer.state.log_history,
        "best": Path(trainer.state.best_model_checkpoint or "").name,
        "checkpoints": sorted(each.name for each in folder.glob("checkpoint-*")),
        "journal": sorted(set((folder / "journal").read_text().splitlines())),
    }


def refusal(folder, case):
    """Returns the message."""
    import trl

    from elastic_comm.integrations.transformers import make_elastic

    options = case if isinstance(case, dict) else {}
    trainer = build("trainer", folder, 1, **options)
    if case == "deepspeed":
        trainer.args.deepspeed = "zero2.json"  # It is not installed.
    elif case == "grpo":
        trainer.__class__ = trl.GRPOTrainer
    elif case == "own loop":
        trainer.__class__ = type("Own", (type(trainer),), {"_inner_training_loop": print})
    elif case == "new release":
        del transformers.Trainer._run_epoch
    try:
        if case == "forgotten":
            trainer.train()
        make_elastic(trainer.model if case == "model" else trainer)
    except Exception as error:
        return str(error)


def prepare_example(folder):
    tiny_model().save_pretrained(folder / "model")
    tiny_tokenizer().save_pretrained(folder / "model")
    # As Windows saves it.
    (folder / "input.txt").write_text("\r\n".join(lines(100, 0)), "utf-8-sig")


def example(folder, *arguments, faults=None):
    """Runs the example's own `main`, and returns the weights that it has saved."""
    path = Path(__file__).parents[2] / "examples/finetune_trainer.py"
    script = runpy.run_path(str(path))["main"]
    make_elastic = script.__globals__["make_elastic"]
    if faults:
        script.__globals__["make_elastic"] = lambda trainer: strike(make_elastic(trainer), faults)
    inputs = folder.parent / "input.txt", "--model", folder.parent / "model", "--output", folder
    sys.argv[1:] = map(str, (*inputs, "--lr", 1e-3, "--epochs", 2, "--fp32", *arguments))
    script()
    return load_file(folder / "model.safetensors")


def scene(folder, code):
    os.chdir(folder)
    model, rows = tiny_model(), torch.arange(32 * 4).view(32, 4) % len(WORDS)
    model.lm_head.weight.data += int(os.environ["RANK"])
    dataset = [{"input_ids": row, "labels": row} for row in rows]
    names = {"Trainer": transformers.Trainer, "TrainingArguments": transformers.TrainingArguments}
    exec(code, names := names | {"model": model, "dataset": dataset})
    weights = {name: value.cpu().numpy() for name, value in model.state_dict().items()}
    return names["trainer"].state.global_step, weights


PLAIN = {"eval_strategy": "no", "save_strategy": "no", "load_best_model_at_end": False}


def weights_of(model):
    return {name: value.numpy() for name, value in model.state_dict().items()}


def after_training(folder, faults=None, workers=1, **options):
    """Returns the weights that it has saved."""
    if faults:
        from elastic_comm.integrations.transformers import make_elastic
    trainer = build("trainer", folder, workers, max_steps=2, **PLAIN, **options)
    at = faults.at if faults else lambda *_: None
    if faults:
        strike(make_elastic(trainer), faults)
    save = trainer._save
    trainer._save = lambda *x, **options: (at("save_model", 2), save(*x, **options))
    trainer.train()
    at("own lines", 2)
    trainer.save_model(folder / "final")
    trainer.evaluate()
    return load_file(folder / "final/model.safetensors")


def teacher_and_student(folder, faults=None, workers=1, resume=None):
    """The second trainer's labels come from the first one's model. Returns the student."""
    if faults:
        from elastic_comm.integrations.transformers import make_elastic
    options = PLAIN | {"num_train_epochs": 1, "save_strategy": "epoch"}
    teacher = build("trainer", folder / "teacher", workers, **options)
    if faults:
        make_elastic(teacher)
    teacher.train(resume_from_checkpoint=bool(resume and any(folder.glob("teacher/check*"))))
    student = build("trainer", folder, workers, max_steps=9, **PLAIN)
    for sample in student.train_dataset:
        logits = teacher.model(torch.tensor([sample["input_ids"]])).logits
        sample["input_ids"] = logits[0, :, 2:].argmax(-1).add(2).tolist()
    if faults:
        strike(make_elastic(student), faults)
    student.train()
    return weights_of(student.model)


def stock(folder, faults=None):
    """It imports nothing of elastic-comm."""
    build("trainer", folder, 1, max_steps=1, use_cpu=False, **PLAIN).train()


def two_stages(folder, skip_finished, faults):
    """The second trainer goes on with the first one's model. Returns its weights."""
    from elastic_comm.integrations.transformers import make_elastic

    first = build("trainer", folder, 1, max_steps=1, **PLAIN)
    make_elastic(first, skip_finished=skip_finished).train()
    second = build("trainer", folder, 1, max_steps=8, **PLAIN)
    second.model = second.model_wrapped = first.model
    strike(make_elastic(second), faults)
    second.train()
    return weights_of(second.model)
