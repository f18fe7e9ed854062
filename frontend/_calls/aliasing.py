"""Which of a call's arrays may share memory."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from gemmery._calls import arrays
from gemmery._calls.arrays import View
from gemmery._calls.tensors import Tensors, label
from gemmery.codegen.spec.errors import GemmeryError


def meeting_distances(x: View, y: View) -> tuple[int, int]:
    """The spans of arrays of these forms meet only if y's address less x's lies strictly between the two."""
    (x_low, x_high), (y_low, y_high) = arrays.span(x), arrays.span(y)
    distance = y.address - x.address
    return distance + x_low - y_high, distance + x_high - y_low


class OutputGuard:
    """`check_outputs` for calls that are alike but for their addresses.

    With shapes and strides fixed, whether two arrays overlap depends only on the distance between them.
    """

    def __init__(self, tensors: Tensors, in_place: Set[str]) -> None:
        views = {key: value for key, value in tensors.items() if isinstance(value, View)}
        self._in_place = in_place
        self._outs = [key for key in views if key.startswith("out")]
        self._pairs = [
            (out, other, *meeting_distances(views[out], views[other]))
            for out in self._outs
            for other in views
            if other != out
        ]
        self._harmless: list[tuple[str, str, int]] = []

    def check(self, views: Mapping[str, Any]) -> None:
        meeting = [
            (out, other, distance)
            for out, other, least, most in self._pairs
            if least < (distance := views[other].address - views[out].address) < most
        ]
        if meeting and meeting != self._harmless:
            check_outputs(views, self._in_place)
            self._harmless = meeting
        for out in self._outs:
            if not views[out].writable:
                check_outputs(views, self._in_place)


def check_outputs(tensors: Tensors, in_place: Set[str]) -> None:
    """An output overlaps nothing, but may be an operand itself if both are `in_place`."""
    for key, out in tensors.items():
        if not key.startswith("out"):
            continue
        assert isinstance(out, View)
        if not out.writable:
            raise GemmeryError(f"{key} is read-only; pass a writable array, or leave it out")
        if arrays.self_overlaps(out):
            raise GemmeryError(f"{key} has strides {out.strides}, so its elements overlap; pass an array of its own")
        for name, other in tensors.items():
            if name == key or not isinstance(other, View) or not arrays.overlap(out, other):
                continue
            if not (name.startswith(":") and {key, name} <= in_place and _same_elements(out, other)):
                raise GemmeryError(f"{key} overlaps {label(name)}, which it would overwrite too soon; pass a copy")


class WorkspaceGuard:
    """Refuses a workspace that overlaps a tensor, in calls that are alike but for their addresses."""

    def __init__(self, groups: Sequence[Tensors]) -> None:
        self._reaches = [
            (index, key, *arrays.span(value._replace(address=0)))
            for index, tensors in enumerate(groups)
            for key, value in tensors.items()
            if isinstance(value, View)
        ]

    def check(self, groups: Sequence[Mapping[str, Any]], workspace: View, start: int, end: int) -> None:
        for index, key, low, high in self._reaches:
            view = groups[index][key]
            if start - high < view.address < end - low and arrays.overlap(workspace, view):
                raise GemmeryError(f"the workspace overlaps {label(key)}; give it memory of its own, or leave it out")


def check_across_groups(groups: Sequence[Tensors]) -> None:
    """Groups run at once, so one's output overlaps nothing of another's. Only arrays whose spans meet are compared."""
    spans = [
        (*arrays.span(value), index, key, value)
        for index, tensors in enumerate(groups)
        for key, value in tensors.items()
        if isinstance(value, View)
    ]
    begun: dict[bool, list[tuple[int, int, str, View]]] = {False: [], True: []}  # by whether they are outputs
    for low, high, index, key, view in sorted(spans, key=lambda span: span[0]):
        is_output = key.startswith("out")
        for kind in {True, not is_output}:
            begun[kind] = [entry for entry in begun[kind] if entry[0] > low]
            for _, other_index, other_key, other in begun[kind]:
                if other_index != index and arrays.overlap(view, other):
                    raise GemmeryError(
                        f"{label(key)} of group {index} overlaps {label(other_key)} of group {other_index}, "
                        "and groups run at once; give each output memory of its own"
                    )
        begun[is_output].append((high, index, key, view))


def _same_elements(out: View, operand: View) -> bool:
    def walk(view: View) -> list[tuple[int, int, int]]:
        axes = enumerate(zip(view.shape[::-1], view.strides[::-1], strict=True))
        return [(axis, size, stride) for axis, (size, stride) in axes if size > 1]

    return (out.address, out.dtype.size, walk(out)) == (operand.address, operand.dtype.size, walk(operand))
