"""Every value of every axis builds and gives the right result: in the simulator for AMD, and on the GPU for NVIDIA."""

import pytest

from gemmery.codegen.builder import build_instances
from gemmery.devices import device_for
from gemmery.runtime.catalog import Files
from gemmery.settings import Settings
from gemmery.verification import verify
from support.cells import AMD_TARGETS, covering


def cases():
    for target in AMD_TARGETS:
        quick = {instance.name for instance in covering(target)}
        yield from (pytest.param(instance, id=instance.name) for instance in covering(target))
        wider = (instance for instance in covering(target, thorough=True) if instance.name not in quick)
        yield from (pytest.param(instance, id=instance.name, marks=pytest.mark.sweep) for instance in wider)
    yield from (pytest.param(instance, id=instance.name, marks=pytest.mark.gpu) for instance in covering("sm_90a"))


@pytest.mark.parametrize("instance", cases())
def test_instance_is_right_on_ragged_problems(instance):
    folder = Settings.current().cache_path / "cells"
    outcome = build_instances([instance], folder, jobs=1)
    outcome.raise_failures()
    (record,) = outcome.records
    assert verify(device_for(record.target), record, Files(folder, record.build)) is None
