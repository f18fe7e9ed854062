"""The environment variables that gemmery reads."""

import os
from pathlib import Path
from typing import NamedTuple

import platformdirs


class Settings(NamedTuple):
    """As they are written, since this is read on every call."""

    catalogs: str | None
    cache: str | None
    compile: str | None
    compiler: str | None

    @staticmethod
    def current() -> "Settings":
        get = os.environ.get
        return Settings(get("GEMMERY_CATALOG"), get("GEMMERY_CACHE"), get("GEMMERY_COMPILE"), get("GEMMERY_COMPILER"))

    @property
    def catalog_paths(self) -> list[str]:
        return [path for path in (self.catalogs or "").split(os.pathsep) if path.strip()]

    @property
    def cache_path(self) -> Path:
        return Path(self.cache).expanduser() if self.cache else platformdirs.user_cache_path("gemmery")

    @property
    def may_compile(self) -> bool:
        return (self.compile or "").strip().lower() not in ("0", "false", "no", "off")
