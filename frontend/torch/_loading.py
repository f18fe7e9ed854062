"""`load`."""

import os
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch

from gemmery._calls.lookup import CatalogLike
from gemmery._checkpoints.files import CONFIG, read_checkpoint
from gemmery._shapes.values import parse_ms
from gemmery.codegen.spec.dtypes import DType
from gemmery.codegen.spec.errors import GemmeryError
from gemmery.runtime.catalog import folder_path
from gemmery.torch._call import FLOATS
from gemmery.torch._fusion import only_catalogs
from gemmery.torch._swapping import swap


def load(
    path: str | os.PathLike[str],
    *,
    device: Any = None,
    dtype: Any = None,
    catalog: CatalogLike | None = None,
    m: int | str | Iterable[int] | None = None,
    activations: bool = False,
) -> Any:
    """A swapped transformers model from a folder of safetensors, whose weights stay as low-bit as they are stored.

    None of the checkpoint's own code is run. What cannot be honoured is refused.

    Args:
        device: Left out, the current GPU, or else the CPU.
        dtype: That of activations and of the layers that are not quantised. Left out, the checkpoint's.
        catalog: The only place to look for instances. Nothing is compiled.
        m: The numbers of tokens in a batch for which to compile ahead, or text such as "1..512". Left out, any.
        activations: Quantise the layers' inputs too, where the checkpoint has a scheme for them.
    """
    if find_spec("transformers") is None:
        raise GemmeryError("load needs transformers; run `pip install transformers`")
    from gemmery.torch._models.loading import loaded

    if not (folder := folder_path(path, "path")).is_dir():
        raise GemmeryError(f"{folder} is no folder; give a checkpoint's, such as one that `hf download` has made")
    wanted = None if dtype is None or dtype == "auto" else getattr(torch, DType.parse(dtype).numpy.name)
    if wanted not in (None, *FLOATS):
        raise GemmeryError(f"dtype is {dtype}; give f32, f16 or bf16")
    only_catalogs(catalog)  # a wrong argument is told before the files are read
    ms = None if m is None else parse_ms(m)
    home = _home(device)
    checkpoint = read_checkpoint(folder / CONFIG)
    try:
        model = loaded(checkpoint, home, wanted, activations)
    except GemmeryError as error:
        raise GemmeryError(f"{folder}: {error}") from None
    swap(model, catalog=catalog, m=ms)
    return model


def _home(device: Any) -> torch.device:
    gpus = torch.cuda.device_count()
    if device is None:
        return torch.device("cuda" if gpus else "cpu")
    with suppress(RuntimeError, TypeError):
        home = torch.device(device)
        if home.type == "cpu" or (home.type == "cuda" and (home.index or 0) < gpus):
            return home
    offered = ", ".join(["'cpu'", *(f"'cuda:{at}'" for at in range(gpus))])
    raise GemmeryError(f"device is {device!r}; give one that PyTorch has here for the whole model: {offered}")
