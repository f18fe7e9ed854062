"""The values of the axes from which a kernel is composed, and what each asks of the others."""

from typing import Literal, NamedTuple

InstructionKind = Literal["mfma", "wmma", "dot", "dpp", "mma", "wgmma"]
PipelineName = Literal["single", "prefetch", "double", "interleaved", "direct_lds", "skip_b_lds", "wavelet", "tma"]
ScheduleName = Literal["tiles", "split_k", "split_k_cluster", "split_k_atomic", "stream_k", "stream_k_atomic"]
StoreName = Literal["direct", "shuffle", "tma"]
Aligned = Literal["all", "inputs", "copied", "none"]
Grouping = Literal["none", "packed", "list", "packed_k", "gathered", "dispatch", "combine"]
# Weights that no other tile reads are marked for L2 to drop first: always up to this tile height, and with taller
# tiles up to this size, beyond which it measures slower.
STREAMING_ROWS, STREAMING_BYTES = 64, 128 << 20
GRAIN = 16  # an elastic tile takes its rows of a packed group so many at a time
BAND_ROWS = 2048  # of the output, down which tiles are numbered before the next column of them
LARGEST_CLUSTER = 8  # blocks


class Kind(NamedTuple):
    vector: bool  # whether it runs on the vector units, and not on matrix cores
    template: str  # in templates/instructions/


# Fastest first.
KINDS: dict[str, Kind] = {
    "wgmma": Kind(False, "wgmma.j2"),
    "mfma": Kind(False, "matrix.j2"),
    "wmma": Kind(False, "matrix.j2"),
    "mma": Kind(False, "mma.j2"),
    "dot": Kind(True, "dot.j2"),
    "dpp": Kind(True, "dpp.j2"),
}


class Pipeline(NamedTuple):
    buffers: int  # K tiles in LDS at a time
    ahead: int  # K tiles on their way while one is multiplied
    overlap: float  # the share of the shorter of loading and multiplying that hides behind the longer
    engine: bool = False  # whether a copy engine loads, so that the waves only multiply
    kernel: str = "tiled"  # the one whose main loop it is


PIPELINES: dict[str, Pipeline] = {
    "single": Pipeline(1, 0, 0.0),
    "prefetch": Pipeline(1, 1, 0.6),
    "double": Pipeline(2, 1, 0.7),
    "interleaved": Pipeline(1, 2, 0.9),
    "direct_lds": Pipeline(2, 1, 0.8),
    "skip_b_lds": Pipeline(2, 1, 0.5),
    "wavelet": Pipeline(2, 1, 0.65),
    "tma": Pipeline(0, 0, 1.0, engine=True, kernel="hopper"),  # an instance's `stages` give both numbers
}


class Schedule(NamedTuple):
    division: str  # how K is shared out
    atomic: bool = False
    in_cluster: bool = False  # whether a tile's parts meet in the shared memory of one cluster

    @property
    def has_partials(self) -> bool:
        """Whether some tiles' sums go through the workspace."""
        return self.division != "tiles" and not self.in_cluster

    @property
    def has_whole_tiles(self) -> bool:
        """Whether a block finishes some tiles from its own registers."""
        return self.division != "split_k"


SCHEDULES: dict[str, Schedule] = {
    "tiles": Schedule("tiles"),
    "split_k": Schedule("split_k"),
    "split_k_cluster": Schedule("split_k", in_cluster=True),
    "split_k_atomic": Schedule("split_k", atomic=True),
    "stream_k": Schedule("stream_k"),
    "stream_k_atomic": Schedule("stream_k", atomic=True),
}
