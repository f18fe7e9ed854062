"""Every value of every axis builds and gives the right result: in the simulator for AMD, and on the GPU for NVIDIA."""

import pytest

from gemmery._devices import device_for
from gemmery._measuring.verification import verify
from support.cells import AMD_TARGETS, FUSED, covering
from support.kernels import built


def cases():
    for target in AMD_TARGETS:
        # One CDNA and one RDNA target run their whole covering set every time, and the others a fifth of theirs.
        quick = {instance.name for instance in covering(target)[:: 1 if target in FUSED else 5]}
        everything = {instance.name: instance for instance in (*covering(target), *covering(target, thorough=True))}
        for name, instance in everything.items():
            yield pytest.param(instance, id=name, marks=() if name in quick else pytest.mark.sweep)
    yield from (pytest.param(instance, id=instance.name, marks=pytest.mark.gpu) for instance in covering("sm_90a"))


@pytest.mark.parametrize("instance", list(cases()))
def test_instance_is_right_on_ragged_problems(instance):
    record, files = built(instance)
    assert verify(device_for(record.target), record, files) is None
