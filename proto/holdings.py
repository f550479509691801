"""How both ends of a stream describe a copy of a record, so that they can compare theirs."""

import zlib
from collections.abc import Iterable

from elastic_comm.proto import control_pb2 as pb


def checksum(departures: Iterable[pb.Departure]) -> int:
    return zlib.crc32("".join(f"{each.member.id}\n" for each in departures).encode())


def holding_of(record: pb.Record) -> pb.Holding:
    departures = [each for each in record.departures if each.generation == record.generation]
    return pb.Holding(
        run_id=record.run_id,
        generation=record.generation,
        members=len(record.members),
        departures=len(departures),
        term=record.term,
        checksum=checksum(departures),
    )
