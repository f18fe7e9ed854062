"""Python values as C++ initializers. Whatever a user wrote ends up inside a string literal, and nowhere else."""

from dataclasses import dataclass

_PLAIN = frozenset(range(32, 127)) - set(b'"\\?')  # two question marks may start a trigraph
# An octal escape ends after three digits, where a hexadecimal one would run on into the text.
_ESCAPES = [chr(byte) if byte in _PLAIN else f"\\{byte:03o}" for byte in range(256)]
_LINE_BYTES = 1024


@dataclass(frozen=True)
class Code:
    """A name, or other C++ of our own."""

    text: str


def initializer(value: object) -> str:
    match value:
        case None:
            return "nullptr"
        case Code(text):
            return text
        case bool():
            return str(value).lower()
        case int() | float():
            return repr(value)  # the shortest digits that give the same double
        case str():
            return _literal(value.encode(errors="backslashreplace"))
        case bytes():
            return "\n".join(_literal(value[at : at + _LINE_BYTES]) for at in range(0, len(value) or 1, _LINE_BYTES))
        case tuple():
            return f"{{{', '.join(map(initializer, value))}}}"
    raise TypeError(f"{value!r} has no initializer")


def _literal(data: bytes) -> str:
    return f'"{data.decode("latin-1").translate(_ESCAPES)}"'
