"""`elastic-comm export`, and the writer of safetensors files behind it."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from elastic_models import flip_last_byte
from torch import nn
from torch.distributed.fsdp import fully_shard

from elastic_comm import cli
from elastic_comm.core.calls import TYPE_NAMES
from elastic_comm.torch import Elastic, Replicas
from elastic_comm.torch.checkpoint import tensor_file

SAMPLE = Path(__file__).with_name("samples") / "format-1"


@pytest.fixture
def export(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as end:
            cli.main(["export", *map(str, arguments)])
        output = capsys.readouterr()
        return end.value.code, output.out + output.err

    return run


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.norm = nn.Linear(3, 3), nn.Linear(3, 3), nn.LayerNorm(3)
        self.second.weight = self.first.weight
        self.register_buffer("phases", torch.randn(2, dtype=torch.complex64))
        self.register_buffer("unset", torch.tensor(torch.nan))

    def forward(self, x):
        return self.norm(self.second(self.first(x))).sin().mean()


def _tiny_gpt2():
    import transformers

    shape = {"vocab_size": 51, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**shape, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def _train(kind, make, directory):
    """Returns the weights. The model is wrapped by torch.compile, and run without it."""
    torch.manual_seed(0)
    model = make()
    data = torch.randn(8, 3) if make is Tied else torch.randint(51, (8, 6))
    options = {"checkpoint_dir": directory, "checkpoint_steps": 1}
    if kind == "replicas":
        trainer = Replicas(fsdp=2, device="cpu")
        compiled = torch.compile(fully_shard(model, mesh=trainer.mesh), backend="eager")
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        steps = trainer.steps(compiled, optimizer, data, 4, **options)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        trainer = Elastic(torch.compile(model, backend="eager"), optimizer, **options)
        steps = trainer.steps(data, 4)
    with trainer:
        for step in steps:
            with step:
                for x in step.batches():
                    step.backward(model(x) if make is Tied else model(x, labels=x).loss)
            if step.committed:
                optimizer.step()
        found = model.state_dict().items()
        return {k: getattr(v, "full_tensor", v.detach)().numpy() for k, v in found}


def _assert_has(model, weights):
    found = {name: value.numpy() for name, value in model.state_dict().items()}
    torch.testing.assert_close(found, weights, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("kind", "size"), [("elastic", 1), ("replicas", 2)])
def test_load_state_dict_takes_the_export(warm_job, tmp_path, export, kind, size):
    weights = warm_job.run(size, _train, kind, Tied, tmp_path / "saved", init=False)[0]
    out = tmp_path / "new" / "weights.safetensors"
    assert export(tmp_path / "saved", out) == (
        0,
        f"wrote 8 tensors of loop-0000-step-000000002 to {out}\n",
    )
    (model := Tied()).load_state_dict(safetensors.torch.load_file(out))
    _assert_has(model, weights)
    assert list(out.parent.iterdir()) == [out]
    older, *_, newest = sorted((tmp_path / "saved").iterdir())
    assert "step-000000001" in export(older, out)[1]
    flip_last_byte(newest)
    assert "of loop-0000-step-000000001" in export(tmp_path / "saved", out)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size"), [("elastic", 1), ("replicas", 2)])
def test_from_pretrained_takes_the_export(warm_job, tmp_path, export, kind, size):
    transformers = pytest.importorskip("transformers")
    weights = warm_job.run(size, _train, kind, _tiny_gpt2, tmp_path / "saved", init=False)[0]
    _tiny_gpt2().config.save_pretrained(tmp_path / "tuned")
    assert export(tmp_path / "saved", tmp_path / "tuned/model.safetensors")[0] == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "tuned", output_loading_info=True
    )
    assert not any(report.values())
    assert model.lm_head.weight is model.transformer.wte.weight
    _assert_has(model, weights)


def test_mistakes_get_one_sentence_and_destroy_nothing(tmp_path, export):
    saved, out = shutil.copytree(SAMPLE, tmp_path / "saved"), tmp_path / "out.safetensors"
    [checkpoint] = saved.iterdir()
    assert export(saved, out)[0] == 0
    exported = out.read_bytes()
    assert sorted(safetensors.torch.load(exported)) == ["0.bias", "0.weight", "2.bias", "2.weight"]
    for arguments, words in [
        ((tmp_path / "missing", out), "No such file or directory"),
        ((tmp_path, out), "found no checkpoint in"),
        ((out, out), "found no checkpoint in"),
        ((saved, tmp_path), "is a directory"),
        ((saved, checkpoint), "is named like a checkpoint"),
        ((saved, out / "below"), "File exists"),
    ]:
        status, text = export(*arguments)
        assert status and words in text and text.count("\n") == 1
    flip_last_byte(checkpoint)
    assert "do not match their hash" in export(saved, out)[1]
    assert out.read_bytes() == exported


def test_any_type_and_layout_is_written_as_the_library_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_file, "PIECE_BYTES", 40)
    numbers = torch.arange(3 * 5 * 7).view(3, 5, 7) % 13
    tensors = {name: numbers.to(getattr(torch, name)).transpose(0, 2) for name in TYPE_NAMES}
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 2), "one": numbers[:1, 1, 1]}
    tensors |= {"expanded": torch.ones(1).expand(99), "gaps": torch.arange(99.0)[::2]}
    forms = {name: (x.dtype, tuple(x.shape)) for name, x in tensors.items()}
    path = tmp_path / "tensors.safetensors"
    tensor_file.write_tensors(path, forms, tensors.values(), lambda digest: {"hash": digest})
    with safetensors.safe_open(path, "pt") as file:
        found = {name: file.get_tensor(name) for name in tensors}
        assert file.metadata() == {"hash": tensor_file.hash_of(found.values())}
    for name, tensor in tensors.items():
        assert found[name].dtype == tensor.dtype and found[name].tolist() == tensor.tolist()
