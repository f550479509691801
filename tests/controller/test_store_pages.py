"""A paged record as the release of format 2 wrote it. Add samples of new formats; never redo it."""

import gzip
import json
from pathlib import Path

from elastic_comm.controller.machine import records
from elastic_comm.controller.store.etcd import EtcdStore
from elastic_comm.controller.store.etcd_client import EtcdAccess, EtcdClient

SAMPLE = Path(__file__).parent / "samples/format-2/etcd.json.gz"


async def test_it_still_opens_whole(etcd):
    client = EtcdClient([etcd.url], EtcdAccess())
    try:
        for key, value in json.loads(gzip.decompress(SAMPLE.read_bytes())).items():
            put = client.rpc.PutRequest(key=key.encode(), value=bytes.fromhex(value))
            await client.call("Txn", client.rpc.TxnRequest(success=[{"request_put": put}]))
        record = records.decode("large", (await EtcdStore(client).load())["large"].value)
    finally:
        await client.close()
    assert record.generation == 7
    assert [(member.id, member.host) for member in record.members] == [
        (f"member-{n}", f"node-{n // 8}.{'h' * 150}") for n in range(1200)
    ]
