"""Cuts a large value into pages, most of which the next version of it can keep."""

from collections.abc import Iterable

PAGE_BYTES_MAX = 32 << 10
KEPT_BYTES_MIN = PAGE_BYTES_MAX // 4  # Smaller ones are cut anew, or they would pile up.
ANCHOR_BYTES = 256


def cut(value: bytes, earlier: Iterable[bytes]) -> list[bytes]:
    """Pages that join to `value`. Those of `earlier` that it still contains are among them."""
    pages, done = [], 0
    for page in earlier:
        start = value.find(page[:ANCHOR_BYTES], done) if len(page) >= KEPT_BYTES_MIN else -1
        if start >= 0 and value.startswith(page, start):
            pages += [*_even_pages(value[done:start]), page]
            done = start + len(page)
    return pages + _even_pages(value[done:])


def _even_pages(data: bytes) -> list[bytes]:
    count = -(-len(data) // PAGE_BYTES_MAX)
    return [data[n * len(data) // count : (n + 1) * len(data) // count] for n in range(count)]
