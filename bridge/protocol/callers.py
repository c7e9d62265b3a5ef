"""Who is calling, and which of their headers go upstream.

Any header that is not known to be free of identity tells callers apart, so an unknown credential
header needs no configuration.
"""

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from multidict import MultiMapping

from bridge.protocol.errors import BadRequest

Identity = tuple[tuple[str, str], ...]

HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "content-length", "content-encoding"}
)
#: Rewritten or dropped by the bridge, but part of a request that it passes through.
PROTOCOL_HEADERS = (
    "Accept",
    "Content-Type",
    "Last-Event-ID",
    "Mcp-Method",
    "Mcp-Name",
    "MCP-Protocol-Version",
    "Mcp-Session-Id",
)
_NOT_FORWARDED = (
    HOP_BY_HOP
    | {name.lower() for name in PROTOCOL_HEADERS}
    | {"host", "origin", "expect", "accept-encoding", "mcp-bridge-token", "mcp-bridge-hop"}
    | {"content-digest", "content-md5", "digest", "http2-settings"}
)
_FROM_A_PROXY = frozenset(
    {"forwarded", "via", "x-real-ip", "true-client-ip", "cf-connecting-ip", "x-original-uri"}
    | {f"x-forwarded-{part}" for part in ("for", "host", "proto", "port", "scheme", "server")}
    | {"x-forwarded-prefix", "x-forwarded-uri", "x-original-forwarded-for", "x-scheme"}
    | {"x-envoy-external-address", "x-envoy-internal", "x-envoy-expected-rq-timeout-ms"}
)
_PER_REQUEST = frozenset(
    {"traceparent", "tracestate", "baggage", "b3", "sentry-trace", "uber-trace-id", "newrelic"}
    | {"request-id", "x-request-id", "x-correlation-id", "x-client-request-id", "x-request-start"}
    | {"x-amzn-trace-id", "x-amz-cf-id", "x-cloud-trace-context", "x-azure-ref", "cf-ray"}
    | {"x-envoy-attempt-count", "x-envoy-decorator-operation", "idempotency-key", "date"}
)
_PER_REQUEST_PREFIXES = ("mcp-param-", "x-b3-", "x-datadog-")
_NEUTRAL = frozenset({"user-agent", "referer", "cache-control", "pragma", "priority", "dnt"})
_NEUTRAL_PREFIXES = ("accept-", "sec-fetch-", "sec-ch-")
_NOT_TEXT = re.compile("[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")


class _Role(Enum):
    DROPPED = auto()
    PER_REQUEST = auto()
    FROM_A_PROXY = auto()
    NEUTRAL = auto()
    IDENTIFYING = auto()


@dataclass(slots=True)
class Caller:
    identity: Identity
    #: Whether this is known to be one party, whose calls may therefore share a session.
    has_home: bool
    #: What limits count against. Strangers who all look alike are told apart by address.
    account: Hashable
    #: For this request, and for whatever a session sends outside of one.
    headers: list[tuple[str, str]]
    standing_headers: list[tuple[str, str]]


class CallerRules:
    def __init__(self, identifying: Iterable[str], ignored: Iterable[str], sessions: str) -> None:
        self._identifying = frozenset(name.lower() for name in identifying)
        self._ignored = frozenset(name.lower() for name in ignored)
        self._always_home = None if sessions == "auto" else sessions == "home"
        self._classify = lru_cache(maxsize=512)(self._classify_uncached)

    def _classify_uncached(self, header: str) -> tuple[str, _Role]:
        name = header.lower()
        if name in _NOT_FORWARDED:
            return name, _Role.DROPPED
        if name in self._identifying:
            return name, _Role.IDENTIFYING
        if name in _FROM_A_PROXY:
            return name, _Role.FROM_A_PROXY
        if name in _PER_REQUEST or name.startswith(_PER_REQUEST_PREFIXES):
            return name, _Role.PER_REQUEST
        if name in _NEUTRAL or name in self._ignored or name.startswith(_NEUTRAL_PREFIXES):
            return name, _Role.NEUTRAL
        return name, _Role.IDENTIFYING

    def identify(
        self,
        headers: MultiMapping[str],
        *,
        is_local: bool,
        address: str | None,
        withheld: str = "",
        subject: str | None = None,
    ) -> Caller:
        """`withheld` names the header with the bridge's token; `subject` is a verified JWT's."""
        connection = headers.get("Connection", "").lower()
        dropped = {withheld, *map(str.strip, connection.split(","))} if connection else (withheld,)
        forwarded, standing, identity = [], [], []
        for header in headers.items():
            name, role = self._classify(header[0])
            if role is _Role.DROPPED or name in dropped:
                continue
            if not header[1].isprintable() and _NOT_TEXT.search(header[1]):
                raise BadRequest(f"The {name[:100]} header is not UTF-8 text")
            forwarded.append(header)
            if role is not _Role.PER_REQUEST:
                standing.append(header)
            if role is _Role.IDENTIFYING:
                identity.append((name, header[1]))
            elif role is _Role.FROM_A_PROXY:
                is_local = False
        known = self._narrow(identity, subject) if identity or subject else False
        has_home = (known or is_local) if self._always_home is None else self._always_home
        who = tuple(identity)
        return Caller(who, has_home, who if known else (who, address), forwarded, standing)

    def _narrow(self, identity: list[tuple[str, str]], subject: str | None) -> bool:
        """Reduce the headers to those that identify, and say if they name one party."""
        credentials = [pair for pair in identity if pair[0] == "authorization"]
        if len(credentials) > 1:
            raise BadRequest("The Authorization header is sent more than once")
        named = [pair for pair in identity if pair[0] in self._identifying and pair[1]]
        if named:
            identity[:] = named
        if subject is not None:
            identity[:] = [pair for pair in identity if pair[0] != "authorization"]
            identity.append(("verified subject", subject))
        identity.sort(key=lambda pair: pair[0])
        return bool(named or subject or (credentials and credentials[0][1]))


def differing_headers(one: Identity, other: Identity) -> list[str]:
    return sorted({name for name, _ in set(one) ^ set(other)})
