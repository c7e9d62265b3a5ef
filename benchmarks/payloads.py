"""Seeded payloads, which the server sends and the load generator expects."""

import random
from functools import cache

_WORDS = ["the", "server", "returned", "a", "list", "of", "files", "from", "every", "folder"]
_WORDS += ["naïve", '"quoted"', "C:\\tmp", "items[0]", "{braces}"]


@cache
def prose(size):
    """About `size` bytes as JSON, with the escapes, brackets and non-ASCII letters of real text."""
    rng = random.Random(size)
    lines = (" ".join(rng.choices(_WORDS, k=12)) for _ in range(size // 79))
    return "\n".join(lines)


@cache
def records(count):
    """Structured data, about 100 bytes for each."""
    rng = random.Random(count)
    return [
        {
            "id": n,
            "tags": rng.choices(_WORDS, k=3),
            "at": {"path": [{"x": rng.randrange(999) / 8 + 0.0625}, [n, None]]},
        }
        for n in range(count)
    ]


@cache
def tools(count):
    """About 500 bytes for each. Past 1 MiB in all, fastmcp passes on an empty list."""
    field = {"type": "string", "description": prose(100)}
    schema = {"type": "object", "properties": dict.fromkeys("ab", field), "required": ["a"]}
    return [
        {"name": f"tool_{n}", "description": prose(160), "inputSchema": schema}
        for n in range(count)
    ]
