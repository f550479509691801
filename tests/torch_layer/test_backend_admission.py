"""What the backend's ranks leave in PyTorch's store, and `ec.init` beside a process group."""

import pytest
import torch.distributed as dist
from backend_workers import run_ranks

import elastic_comm as ec
from elastic_comm.security.sealing import Recipient, seal
from elastic_comm.torch.backend import rendezvous


def tokens_and_store():
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    with open(store.path, "rb") as file:
        content = file.read()
    dist.barrier()
    return [token for _, token in rendezvous._controllers.values()], content


def test_the_store_does_not_show_the_token_of_rank_0s_controller():
    ([token], content), _ = run_ranks(2, tokens_and_store)
    assert b"/plan" in content and token.encode() not in content


def test_a_sealed_token_opens_for_its_recipient_alone():
    recipient = Recipient()
    sealed = seal("token", recipient.public_key)
    assert recipient.unseal(sealed) == "token"
    with pytest.raises(ec.ConfigError, match="meant for another process"):
        Recipient().unseal(sealed)


def init_beside_the_group():
    with pytest.raises(ec.ConfigError, match=r"torch\.distributed has 2 processes"):
        ec.init()
    with ec.init(size=1) as comm:
        dist.barrier()
        return comm.size


def test_ranks_that_a_script_spawned_itself_do_not_train_alone():
    assert run_ranks(2, init_beside_the_group) == [1, 1]
