"""GPUs that compute in the simulator and take the times that a test dictates, and compilers that can be held up.

The script is a file, and so is the log of what was asked, because workers are other processes and may be killed.
"""

import json
import os
import re
import time
from pathlib import Path

from gemmery._settings import Settings
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.codegen.spec.targets import find_target
from gemmery.codegen.toolchains.amd import BundledClang
from gemmery.codegen.toolchains.host import HostCompiler
from gemmery.codegen.toolchains.protocol import CompileError
from gemmery.runtime.devices import cuda, hip
from gemmery.runtime.devices.sim import Simulator

USUAL_SECONDS = 100e-6


class Script:
    """What `write` takes:

    cards: each GPU's model and compute units.
    seconds: for a text in instances' names, the samples of each timing in turn; the last are repeated.
    wrong, faulting, hanging: texts in the names of instances that write nothing, spoil the context, or never end.
    hold: a kind of event and a count, at which the process waits to be killed.
    """

    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def environment(self):
        support = Path(__file__).parent
        paths = os.pathsep.join(map(str, (support / "scripted_site", support.parent)))
        return {"SCRIPTED_FOLDER": str(self.folder), "PYTHONPATH": paths}

    def write(self, cards=(("Scripted", 304),), seconds=None, wrong=(), faulting=(), hanging=(), hold=None):
        script = {"cards": cards, "seconds": seconds or {}, "hold": hold}
        script |= {"wrong": wrong, "faulting": faulting, "hanging": hanging}
        (self.folder / "script.json").write_text(json.dumps(script))
        (self.folder / "log").write_text("")

    def __getitem__(self, key):
        return json.loads((self.folder / "script.json").read_text())[key]

    def events(self, kind):
        events = map(json.loads, (self.folder / "log").read_text().split("\n")[:-1])
        return [event for event in events if event["kind"] == kind]

    def log(self, kind, **details):
        with (self.folder / "log").open("a") as log:
            log.write(json.dumps({"kind": kind, "pid": os.getpid(), **details}) + "\n")
        if self["hold"] and self["hold"][0] == kind and len(self.events(kind)) >= self["hold"][1]:
            try:
                (self.folder / "log").with_suffix(f".{self['hold'][1]}.{kind}").touch(exist_ok=False)
            except FileExistsError:  # only one process is held
                return
            self.log("held")
            while self["hold"]:
                time.sleep(0.05)

    def held(self, process):
        """The id of the process that waits, once there is one."""
        deadline = time.monotonic() + 120
        while not self.events("held"):
            assert process.poll() is None, process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return self.events("held")[0]["pid"]


class ScriptedGpu(Simulator):
    simulated = False

    def __init__(self, index):
        self._script = Script(os.environ["SCRIPTED_FOLDER"])
        if index >= len(self._script["cards"]):
            raise GemmeryError(f"cannot use hip:{index}")
        model, units = self._script["cards"][index]
        super().__init__(find_target("gfx942"), HostCompiler(Settings.current().cache_path / "simulator"), 0, units)
        self.name, self.model, self._spoilt = f"hip:{index}", model, False

    def launcher(self, key, image, dispatch):
        image.binary()
        if dispatch.kernel == "gemm":
            self._instance, self._blocks = re.search(r"gfx942_\w+", image.source())[0], dispatch.blocks

        def launch(arguments, stream):
            self._script.log("launch", instance=self._instance, kernel=dispatch.kernel)
            if not self._is("wrong"):
                Simulator.launcher(self, key, image, dispatch)(arguments, stream)

        return launch

    def time(self, calls, repeats):
        """Of two launches of one instance, that with fewer blocks is a little faster."""
        self._spoilt |= self._is("faulting")
        if self._spoilt:
            raise GemmeryError("an illegal address")
        if self._is("hanging"):
            time.sleep(600)
        turn = sum(event["instance"] == self._instance for event in self._script.events("time"))
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or os.environ.get("HIP_VISIBLE_DEVICES")
        self._script.log("time", instance=self._instance, device=self.name, visible=visible)
        for text, turns in self._script["seconds"].items():
            if text in self._instance:
                return turns[min(turn, len(turns) - 1)]
        return [USUAL_SECONDS * (1 + self._blocks / 1000)] * repeats

    def _is(self, kind):
        return any(text in self._instance for text in self._script[kind])


def install():
    """`SCRIPTED_COMPILER` is a label for this machine's compiler, or "none"."""
    script = Script(os.environ["SCRIPTED_FOLDER"])
    hip.count, hip.HipDevice, cuda.count = lambda: len(script["cards"]), ScriptedGpu, lambda: 0
    if not (label := os.environ.get("SCRIPTED_COMPILER")):
        return
    real_start, real_compile = BundledClang.__init__, BundledClang.compile

    def start(self):
        if label == "none":
            raise CompileError("this machine has no compiler")
        real_start(self)
        self.version += f" {label}"

    def compile(self, source, target):
        if "gemm" in source:
            script.log("compile", compiler=label)
        return real_compile(self, source, target)

    BundledClang.__init__, BundledClang.compile = start, compile
