"""Random formulas agree with numpy."""

import pytest

from support.fusion import ALIGNED, ODD, check, placed
from support.random_formulas import random_fusion


def cases():
    for seed in range(40):
        yield from placed(seed, turn=seed // 2, quick=seed < 6, on_gpu=seed < 8, name=str(seed))


@pytest.mark.parametrize(("rig", "seed"), list(cases()), indirect=["rig"])
def test_a_random_formula_agrees_with_numpy(rig, seed):
    fusion = random_fusion(seed)
    print(fusion.keywords["epilogue"], fusion.operands)
    check(rig, fusion, ODD if seed % 2 else ALIGNED)
