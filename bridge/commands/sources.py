"""Where a command's settings come from. They can be read again, for a reload."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bridge.commands.options import given
from bridge.config import checks
from bridge.frontend.server import SOLE_UPSTREAM
from bridge.settings import ProcessSettings, SettingsError, UpstreamSettings

_LOOKS_LIKE_ADDRESS = re.compile(r"\w+://|[\w.\[\]:-]+:\d+(/|$)")


@dataclass(frozen=True)
class Sources:
    target: tuple[str, ...]
    config: Path | None
    options: Mapping[str, Any]

    def read(self) -> tuple[ProcessSettings, dict[str, UpstreamSettings]]:
        process = given(self.options, ProcessSettings)
        upstream = given(self.options, UpstreamSettings)
        if self.config is None:
            sole = checks.upstream_settings(upstream | self._target())
            return checks.process_settings(process), {SOLE_UPSTREAM: sole}
        if self.target:
            raise SettingsError("give --config or one server, not both")
        from bridge.config import files

        loaded = files.load(self.config, upstream)
        with files.blamed_on(self.config if loaded.process else "options"):
            return checks.process_settings(loaded.process | process), loaded.upstreams

    def _target(self) -> dict[str, Any]:
        if not self.target:
            if url := os.environ.get("MCP_BRIDGE_URL"):
                return {"url": url}
            raise SettingsError("name a server: URL, -- COMMAND ARG..., or --config FILE")
        if not _LOOKS_LIKE_ADDRESS.match(self.target[0]):
            if shutil.which(self.target[0]) is None:
                raise SettingsError(f"{self.target[0]!r} is no http(s) URL and no program on PATH")
            return {"command": self.target}
        if len(self.target) > 1:
            raise SettingsError("give one URL; for several servers, use --config FILE")
        return {"url": self.target[0]}
