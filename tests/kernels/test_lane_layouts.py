"""The instruction table's lane formulas, against AMD's own tables."""

import csv
import os
from collections import defaultdict
from pathlib import Path

import pytest

from gemmery.codegen.spec.expressions import evaluate
from gemmery.codegen.spec.instructions import INSTRUCTIONS

PUBLISHED = ("cdna2", "cdna3", "rdna3", "rdna4")  # the generations that AMD's calculator covers
ROWS = [
    pytest.param(row, generation, id=f"{generation}-{row.builtin}")
    for row in INSTRUCTIONS
    for generation in row.generations
    if row.kind in ("mfma", "wmma") and generation in PUBLISHED
]


def published(row, generation):
    """For each matrix and lane, the (row, column) of its elements in register order."""
    if "GEMMERY_REFERENCE_DATA" not in os.environ:
        pytest.skip("GEMMERY_REFERENCE_DATA does not name the folder that holds AMD's lane_layouts")

    def bare(name):
        name = name.removesuffix("_gfx12").removesuffix("_w32").replace("_", "")
        return name.removesuffix("1k")

    files = (Path(os.environ["GEMMERY_REFERENCE_DATA"]) / "lane_layouts").glob(f"{generation}_v_*.csv")
    (path,) = [file for file in files if bare(file.stem.partition("_v_")[2]) == bare(row.builtin)]
    held = defaultdict(list)
    with path.open() as file:
        entries = sorted(csv.DictReader(file), key=lambda entry: (int(entry["register"]), int(entry["bit_offset"])))
    for entry in entries:
        held[entry["matrix"], int(entry["lane"])].append((int(entry["row"]), int(entry["col"])))
    return held


@pytest.mark.parametrize(("row", "generation"), ROWS)
def test_formulas_match_amd_tables(row, generation):
    held, lanes = published(row, generation), row.lanes
    depths = {}
    for lane in range(64 if generation.startswith("cdna") else 32):

        def at(formula, i=0, lane=lane):
            return evaluate(formula, {"lane": lane, "i": i})

        sums = held["D", lane]
        assert sums == [(at(lanes.d_row, i), at(lanes.d_col, i)) for i in range(len(sums))]
        assert {m for m, _ in held["A", lane]} == {at(lanes.a_row)}
        assert {n for _, n in held["B", lane]} == {at(lanes.b_col)}
        # Lanes of one group hold the same k in the same place, for A and for B.
        ks = [k for _, k in held["A", lane]]
        assert ks == [k for k, _ in held["B", lane]] == depths.setdefault(at(lanes.k_group), ks)
        assert len(ks) * row.a.size == row.lane_bytes
        for first in range(0, len(sums), lanes.run):
            top, column = sums[first]
            assert sums[first : first + lanes.run] == [(top + step, column) for step in range(lanes.run)]
    assert len(depths) == lanes.k_groups
    assert sorted(k for ks in depths.values() for k in ks) == list(range(row.k))
