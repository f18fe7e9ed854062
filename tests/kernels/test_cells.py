"""Every value of every axis builds and gives the right result: in the simulator for AMD, and on the GPU for NVIDIA."""

import pytest

from gemmery.devices import device_for
from gemmery.verification import verify
from support.cells import AMD_TARGETS, covering
from support.kernels import built


def cases():
    for target in AMD_TARGETS:
        quick = {instance.name for instance in covering(target)}
        yield from (pytest.param(instance, id=instance.name) for instance in covering(target))
        wider = (instance for instance in covering(target, thorough=True) if instance.name not in quick)
        yield from (pytest.param(instance, id=instance.name, marks=pytest.mark.sweep) for instance in wider)
    yield from (pytest.param(instance, id=instance.name, marks=pytest.mark.gpu) for instance in covering("sm_90a"))


@pytest.mark.parametrize("instance", list(cases()))
def test_instance_is_right_on_ragged_problems(instance):
    record, files = built(instance)
    assert verify(device_for(record.target), record, files) is None
