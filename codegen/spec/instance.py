"""An instance: choices that are known to work together."""

import functools
from typing import Self

from pydantic import model_validator

from gemmery.codegen.spec.choices import Choices
from gemmery.codegen.spec.contract import launch_of
from gemmery.codegen.spec.fit_hopper import fit_hopper
from gemmery.codegen.spec.fit_tiled import fit_tiled
from gemmery.codegen.spec.geometry import Geometry, UnworkableError
from gemmery.codegen.spec.instructions import kinds_for
from gemmery.codegen.spec.record import Record
from gemmery.codegen.spec.rules import rules_of


class Instance(Choices):
    """Validation rejects whatever the hardware cannot do, before any compiler starts."""

    @model_validator(mode="after")
    def _works(self) -> Self:
        operation, target = self.operation, self.target
        kinds = kinds_for(target, *operation.factors)
        if self.instruction not in kinds:
            raise UnworkableError(
                "instruction",
                f"{target.name} has no {self.instruction} for {operation.a} x {operation.b}; use {' or '.join(kinds)}",
            )
        if operation.grouping == "packed" and operation.layout[0] == "c" and self.aligned != "none":
            raise UnworkableError("aligned", "packed groups start anywhere in a column-major A; use 'none'")
        if self.aligned == "copied" and (self.pipeline != "tma" or operation.grouping == "list"):
            raise UnworkableError("aligned", "only tma copies inputs, and not for a list of groups; use 'none'")
        if operation.schedule_limit and self.schedule != "tiles":
            raise UnworkableError("schedule", f"{operation.schedule_limit}")
        if operation.reduces and self.store != "shuffle":
            raise UnworkableError("store", "reductions are taken as sums pass through LDS; use shuffle")
        _ = self.geometry
        return self

    @functools.cached_property
    def geometry(self) -> Geometry:
        return fit_hopper(self) if self.instruction == "wgmma" else fit_tiled(self)

    @functools.cached_property
    def name(self) -> str:
        geometry, hopper = self.geometry, self.instruction == "wgmma"
        parts = [
            self.target.name,
            self.operation.slug,
            self.instruction if hopper else self.instruction + geometry.instruction.shape,
            "x".join(map(str, self.tile)),
            "w{}x{}".format(*geometry.waves),
            f"tma{geometry.stages}" if hopper else self.pipeline,
            "c{}x{}".format(*self.cluster) if geometry.cluster_size > 1 else "",
            "pingpong" if self.pingpong else "",
            self.store,
            self.schedule,
            {"all": "", "inputs": "anyout", "copied": "copied", "none": "any"}[self.aligned],
        ]
        return "_".join(filter(None, parts))

    @functools.cached_property
    def record(self) -> Record:
        geometry = self.geometry
        return Record(
            name=self.name,
            target=self.target.name,
            operation=self.operation,
            instruction=self.instruction,
            instruction_shape=(
                f"64x{geometry.cols}x{geometry.instruction.k}" if geometry.consumers else geometry.instruction.shape
            ),
            pipeline=self.pipeline,
            schedule=self.schedule,
            store=self.store,
            tile=self.tile,
            waves=geometry.waves,
            cluster=self.cluster,
            stages=geometry.stages,
            pingpong=self.pingpong,
            defers_store=geometry.defers_store,
            aligned=self.aligned,
            threads=geometry.threads,
            lds_bytes=geometry.lds_bytes,
            resident=geometry.resident,
            rate=geometry.rate,
            rules=rules_of(self, geometry),
            launch=launch_of(self, geometry),
        )
