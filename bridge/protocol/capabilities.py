"""Capabilities in both directions: the client's in legacy form, the server's in modern form."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from adapters.jsontext import ANY, peek
from adapters.messages import TASKS_EXTENSION
from bridge.protocol.errors import InvalidParams

MAX_CAPABILITY_BYTES = 16 << 10
TASKS_CAPABILITY: dict[str, Any] = {"extensions": {TASKS_EXTENSION: {}}}

_FEATURES = {"elicitation": ("form", "url"), "sampling": ("context", "tools")}


@dataclass(frozen=True, slots=True)
class ClientCapabilities:
    #: What the bridge declares upstream, and its canonical text, which keys sessions.
    legacy: dict[str, Any]
    key: bytes
    tasks: bool
    #: Whether the client takes questions that belong to one call.
    interactive: bool


def client_capabilities(declared: bytes) -> ClientCapabilities:
    if len(declared) > MAX_CAPABILITY_BYTES:
        raise InvalidParams(f"clientCapabilities is over {MAX_CAPABILITY_BYTES} bytes long")
    return _client_capabilities(declared)


@lru_cache(maxsize=256)
def _client_capabilities(text: bytes) -> ClientCapabilities:
    declared = peek(text, ANY)
    if not isinstance(declared, dict):
        raise InvalidParams("clientCapabilities must be an object")
    legacy: dict[str, Any] = {}
    for name in ("elicitation", "sampling", "roots", "experimental", "extensions"):
        if declared.get(name) is not None:
            legacy[name] = _objects_in(declared[name], name)
    for name, features in _FEATURES.items():
        if name in legacy:
            legacy[name] = {feature: {} for feature in features if feature in legacy[name]}
    if "roots" in legacy:
        legacy["roots"] = {"listChanged": True}
    # The bridge serves this extension itself.
    tasks = legacy.get("extensions", {}).pop(TASKS_EXTENSION, None) is not None
    for name in ("experimental", "extensions"):
        if not legacy.get(name):
            legacy.pop(name, None)
    key = msgspec.json.encode(legacy, order="sorted")
    return ClientCapabilities(legacy, key, tasks, "elicitation" in legacy or "sampling" in legacy)


def _objects_in(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidParams(f"clientCapabilities.{name} must be an object")
    return {key: member for key, member in value.items() if isinstance(member, dict)}


def server_capabilities(legacy: Mapping[str, Any], *, can_notify: bool) -> dict[str, Any]:
    modern = {name: dict(value) for name, value in legacy.items() if name != "tasks"}
    if not can_notify:
        for name in modern.keys() & {"tools", "prompts", "resources"}:
            modern[name].pop("listChanged", None)
            modern[name].pop("subscribe", None)
    if "tools" in modern:
        modern.setdefault("extensions", {})[TASKS_EXTENSION] = {}
    return modern


def runs_tools_as_tasks(legacy: Mapping[str, Any]) -> bool:
    match legacy:
        case {"tasks": {"requests": {"tools": {"call": dict()}}}}:
            return True
    return False
