"""Finding in a `forward` the calls that one GEMM could stand in for.

Names prove nothing, a source file may have changed since it was imported, and running a module shows only the branches
that it took that time. So the bytecode is read: each stretch without a branch becomes a list of steps. A pattern is
some steps with none between them, whose values nothing else reads, and whose names the code uses nowhere else.
"""

import dis
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

Path = tuple[str, ...]  # a dotted name; one that starts at the module has "" first
_IDLE = ("PUSH_NULL", "PRECALL", "NOP", "RESUME", "EXTENDED_ARG", "NOT_TAKEN")
_HALVING = ((2, -1), (2, -1, "dim"), (2, -1, "chunks", "dim"))  # `chunk`'s arguments, then their keywords


class Pattern(NamedTuple):
    """By the names of the module's attributes, one of these, with `last` perhaps called on the result:

    `activation(first(x))`; that times `second(x)`; the same on the two halves of one layer's result; or, with no
    activation, two layers that are called on one input, perhaps after a third that is `ahead` of them, with calls of
    `between` on the earlier ones' results.
    """

    layers: tuple[str, ...]
    activation: Path | None
    gate_half: int | None = None
    last: str | None = None
    between: tuple[str, ...] = ()
    ahead: str | None = None


@dataclass(eq=False)
class _Value:
    kind: str  # "other" is anything that is not understood
    parts: tuple["_Value", ...] = ()
    detail: Any = None
    reads: int = 0
    step: int = -1  # its place among the steps, if it is one

    @property
    def path(self) -> Path | None:
        if self.kind == "attribute":
            return (start := self.parts[0].path) and (*start, self.detail)
        return {"self": ("",), "global": (self.detail,)}.get(self.kind)


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Without what differs between versions of Python."""
    keywords = None
    for each in dis.get_instructions(code):
        name, value = each.opname.replace("_BORROW", "").replace("_CHECK", ""), each.argval
        if each.is_jump_target:
            yield "LABEL", None
        if name.count("_FAST") == 2:  # two in one
            yield from zip((f"{part.strip('_')}_FAST" for part in name.split("_FAST")), value, strict=False)
        elif name == "KW_NAMES":
            keywords = code.co_consts[each.arg or 0]
        elif name == "CALL" and keywords:
            yield from (("LOAD_CONST", keywords), ("CALL_KW", value))
            keywords = None
        elif name not in _IDLE:
            name = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_SMALL_INT": "LOAD_CONST"}.get(name, name)
            yield name, each.argrepr if name == "BINARY_OP" else value


class _Reading:
    """The code, run on values that only record how they were made and how often they were read."""

    def __init__(self, code: CodeType) -> None:
        self.steps: list[_Value] = []
        self._own, self._stack, self._locals = code.co_varnames[0], list[_Value](), dict[str, _Value]()
        self._program = list(_instructions(code))
        self._loops = any("BACKWARD" in name for name, _ in self._program)
        # A handler, or `locals()`, may read any variable at any time.
        self._exposed = bool(code.co_exceptiontable or {"locals", "vars", "eval", "exec"} & {*code.co_names})
        for at, (name, value) in enumerate(self._program):
            self._run(at, name, value)

    def _take(self, count: int) -> tuple[_Value, ...]:
        taken = [self._stack.pop() if self._stack else _Value("other") for _ in range(count)]
        for each in taken:
            each.reads += 1
        return tuple(reversed(taken))

    def _step(self, kind: str, count: int, detail: Any = None) -> _Value:
        self.steps.append(made := _Value(kind, self._take(count), detail, step=len(self.steps)))
        return made

    def _run(self, at: int, name: str, value: Any) -> None:
        stack = self._stack
        if name == "LOAD_FAST":
            stack.append(self._locals.setdefault(value, _Value("self" if value == self._own else "other")))
        elif name == "STORE_FAST":
            self._locals[value] = stack.pop() if stack else _Value("other")
            self._locals[value].reads += self._exposed
        elif name in ("LOAD_CONST", "LOAD_GLOBAL"):
            stack.append(_Value("constant" if name == "LOAD_CONST" else "global", detail=value))
        elif name == "LOAD_ATTR":
            stack.append(_Value("attribute", self._take(1), value))
        elif name in ("CALL", "CALL_KW"):
            keywords = self._take(1)[0].detail if name == "CALL_KW" else ()
            stack.append(self._step("call", 1 + value, keywords))
        elif name == "BINARY_OP":
            stack.append(self._step(value, 2))
        elif name == "UNPACK_SEQUENCE" and value == 2:
            pair = self._step("pair", 1)
            stack += [_Value("half", (pair,), 1), _Value("half", (pair,), 0)]
        else:  # what follows knows nothing of what came before, and may read all that is still within reach
            self._step("other", len(stack))
            later = {each for op, each in self._program[0 if self._loops else at :] if "_FAST" in op}
            for variable, held in self._locals.items():
                held.reads += variable in later
            self._locals = {}


@functools.lru_cache(maxsize=256)
def patterns_in(code: CodeType) -> tuple[Pattern, ...]:
    """All that the code has the form of, the most valuable first. They may share names, and those may be anything."""
    program = list(_instructions(code))
    if not code.co_argcount or ("STORE_FAST", code.co_varnames[0]) in program:
        return ()
    steps = _Reading(code).steps
    uses = Counter(each.argval for each in dis.get_instructions(code) if each.opcode in dis.hasname)
    globals_used = list(_globals_used(code))
    found = [each for match in (_gated, _activated) for step in steps for each in _whole(match(step), steps)]

    def is_separable(pattern: Pattern) -> bool:
        """Its names can be given other meanings without changing the rest of the code."""
        root, *rest = pattern.activation or ("",)
        names = [*pattern.layers, *filter(None, (pattern.last, pattern.ahead, root)), *rest]
        return all(uses[name] == 1 for name in names) and (not root or globals_used == [root])

    pairs = list(_joined(steps))
    threes = [
        pair._replace(ahead=before.layers[0], between=before.between + pair.between)
        for before, pair in pairwise(pairs)
        if before.layers[1] == pair.layers[0]
    ]
    return tuple(filter(is_separable, [*found, *reversed(threes), *reversed(pairs)]))


def _globals_used(code: CodeType) -> Iterator[str]:
    """Each use of its file's globals, by a lambda or a comprehension in it too. An import may read `__package__`."""
    for each in dis.get_instructions(code):
        if each.opname.endswith(("_GLOBAL", "_NAME")):
            yield each.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals_used(inner)


def _applied(value: _Value) -> tuple[Path, _Value] | None:
    """The function and the argument of a call that has just one."""
    if value.kind == "call" and len(value.parts) == 2 and not value.detail and (path := value.parts[0].path):
        return path, value.parts[1]
    return None


def _layer(value: _Value) -> tuple[str, _Value] | None:
    match _applied(value):
        case ("", name), argument:
            return name, argument
    return None


Match = tuple[Pattern, list[_Value]] | None  # with the values that it makes, of which the last is its result


def _activated(value: _Value) -> Match:
    if (outer := _applied(value)) and outer[0] != ("",) and (inner := _layer(outer[1])):
        return Pattern((inner[0],), outer[0]), [outer[1], value]
    return None


def _gated(value: _Value) -> Match:
    for activated, up in (value.parts, value.parts[::-1]) if value.kind == "*" else ():
        if not (outer := _applied(activated)) or outer[0] == ("",):
            continue
        path, gate = outer
        if (first := _layer(gate)) and (second := _layer(up)) and first[1] is second[1]:
            return Pattern((first[0], second[0]), path), [gate, up, activated, value]
        if gate.kind == up.kind == "half" and gate is not up and (pair := gate.parts[0]) is up.parts[0]:
            chunks = pair.parts[0]
            if chunks.kind != "call" or (method := chunks.parts[0]).kind != "attribute" or method.detail != "chunk":
                continue
            constants = [each.detail if each.kind == "constant" else None for each in chunks.parts[1:]]
            if (*constants, *chunks.detail) in _HALVING and (both := _layer(method.parts[0])):
                made = [method.parts[0], method, chunks, pair, gate, up, activated, value]
                return Pattern((both[0],), path, gate.detail), made
    return None


def _whole(match: Match, steps: Sequence[_Value]) -> Iterator[Pattern]:
    """If nothing else comes between its steps or reads its values: first with the layer that follows, if one does."""
    if match is None:
        return
    pattern, (*inner, result) = match
    places = sorted(each.step for each in (*inner, result) if each.step >= 0)
    if places[-1] - places[0] >= len(places) or any(each.reads != 1 for each in inner if each.kind != "pair"):
        return
    following = _layer(steps[result.step + 1]) if result.reads == 1 and result.step + 1 < len(steps) else None
    if following and following[1] is result:
        yield pattern._replace(last=following[0])
    yield pattern


def _joined(steps: Sequence[_Value]) -> Iterator[Pattern]:
    """Two layers on one input, between which only the first one's result is worked on."""
    calls = [(step, layer) for step in steps if (layer := _layer(step))]
    for x in dict.fromkeys(layer[1] for _, layer in calls):
        for (first, (name, _)), (second, (other, _)) in pairwise(each for each in calls if each[1][1] is x):
            derived = [first]
            for step in steps[first.step + 1 : second.step]:
                method = step.kind == "call" and step.parts[0].kind == "attribute" and step.parts[0].parts[0] in derived
                if x in step.parts or not (method or ((layer := _layer(step)) and layer[1] in derived)):
                    break
                derived.append(step)
            else:
                between = tuple(layer[0] for step in derived[1:] if (layer := _layer(step)))
                yield Pattern((name, other), None, between=between)
