"""Seeded damage to text, bytes and JSON values, for fuzzing readers."""

import copy
import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

_TOKEN = re.compile(r"\w+|\s+|.", re.DOTALL)
WORDS = (
    *"""()[]{}"'`,;:=.-+*/\\#&|<>!%@~_\n\r\t\0\f\x1c\u00a0\u2028\ufeff\u00e9\u00b2\u0663\U0001f48e""",
    *("0", "-1", "1.5", "1e999", "-0.0", "nan", "inf", "1j", "0x10", "2147483648", "9" * 30, "9" * 5000),
    *("true", "null", "None", "[]", "{}", '""', "[" * 1200, "(" * 300, "-" * 4000),
)
VALUES = (
    *(None, True, False, 0, 1, -1, 2, 3, 7, 4096, 2**31, 2**63, 10**30, 10**400, -(10**400), 0.5, 1e308),
    *(
        float("nan"),
        float("inf"),
        "",
        "x",
        "0",
        "\0",
        "\ud800",
        "\u00b2",
        [],
        [[]],
        [0],
        [1, 2, 3],
        ["x"],
        {},
        {"x": 1},
    ),
)


def garbled(rng: Random, text: str, words: Sequence[str] = ()) -> str:
    """With a few tokens dropped, repeated, moved or replaced."""
    tokens = _TOKEN.findall(text)
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(tokens) + 1)
        word = rng.choice(rng.choice((WORDS, words or WORDS, tokens or WORDS)))
        stretch = tokens[at : at + rng.randrange(1, 8)]
        tokens[at : at + 1] = rng.choice(([], [word], [word], [word, *stretch[:1]], stretch * rng.choice((2, 150))))
    return "".join(tokens)


def corrupted(rng: Random, data: bytes) -> bytes:
    """Cut short, or with one byte changed."""
    at = rng.randrange(len(data))
    return rng.choice((data[:at], data[:at] + rng.randbytes(1) + data[at + 1 :]))


def mutated(rng: Random, document: Any, values: Sequence[object] = (), words: Sequence[str] = ()) -> Any:
    """A copy in which a value or two, at any depth, is dropped, garbled or replaced."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice((1, 1, 2))):
        places = list(_places(document)) or [([0], 0)]
        (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
        match rng.randrange(6):
            case 0:
                del holder[key]
            case 1:
                holder[key] = copy.deepcopy(other[other_key])
            case 2 | 3 if isinstance(holder[key], str):
                holder[key] = rng.choice(words) if words and rng.random() < 0.5 else garbled(rng, holder[key], words)
            case 2 | 3 if isinstance(holder[key], int):
                holder[key] = rng.choice([value for value in VALUES if type(value) is int])
            case _:
                holder[key] = copy.deepcopy(rng.choice(rng.choice((VALUES, values or VALUES))))
    return document


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])
