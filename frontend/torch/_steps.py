"""A GEMM that a layer runs again and again, and the quick way to repeat it."""

from collections.abc import Sequence

from torch import Tensor

from gemmery._calls.cache import Route, remember, routes
from gemmery.torch._call import Call, View, first_call
from gemmery.torch._dispatch import must_be_seen, run
from gemmery.torch._watchers import observed


def _no_route(*tensors: Tensor) -> None:
    return None


class Step:
    """`call` on views of the tensors that it is given. Autograd must have nothing to record."""

    def __init__(self, call: Call, views: Sequence[View], axis: str = "m", numbers: Sequence[float] = ()) -> None:
        """The tokens lie along `axis`."""
        self._call, self._views, self._axis, self._numbers = call, views, axis, numbers
        # The route that it took last. While nothing is watching, `step.last(...) or step(...)` is quicker than a call.
        self.last: Route = _no_route

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        if not observed():
            key = self, tensors[0].numel(), tensors[1].numel()
            for route in routes.get(key, ()):
                if (results := route(*tensors)) is not None:
                    self.last = route
                    return results
            if not must_be_seen(tensors):
                results, new = self.first(tensors)
                remember(key, new)
                return results
        return run([view(tensors[at]) for at, view in self._views], self._numbers, self._call)

    def first(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Route | None]:
        """The results, and a route for tensors like these if there can be one."""
        return first_call(self, self._call, tensors, self._views, self._axis, self._numbers)
