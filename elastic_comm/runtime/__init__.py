"""One worker: it joins membership, links and backends together."""
