"""Sealed handles: `requestState`, task ids, and the message endpoints given to 2024 clients.

A handle says where its call lives. Whose call it is, and for which request, is checked there.
"""

import base64
import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import msgspec

from bridge.protocol.errors import InvalidParams

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

Purpose = Literal["requestState", "taskId", "endpoint"]

PREFIX = "mlb1."
_NONCE_BYTES = 12


class Handle(msgspec.Struct, array_like=True, frozen=True):
    #: The owning replica's --advertise-url, and the running upstream within it.
    address: str | None
    owner: str
    key: str
    round: int = 0
    #: Unix time.
    expires: float | None = None


_HANDLE = msgspec.msgpack.Decoder(Handle)


class Sealer:
    """AES-256-GCM. The first secret seals, and any of them opens, so secrets can be rotated."""

    def __init__(self, secrets: Sequence[str] = (), address: str | None = None) -> None:
        self.address = address
        self._secrets = [secret.encode() for secret in secrets] or [os.urandom(32)]

    @cached_property
    def _ciphers(self) -> "list[AESGCM]":
        # Imported on first use: it costs megabytes, and many servers never ask a question.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        from cryptography.hazmat.primitives.hashes import SHA256
        from cryptography.hazmat.primitives.kdf.hkdf import HKDF

        label = b"mcp-legacy-bridge handles"
        return [AESGCM(HKDF(SHA256(), 32, None, label).derive(each)) for each in self._secrets]

    def seal(self, handle: Handle, purpose: Purpose, upstream: str) -> str:
        nonce = os.urandom(_NONCE_BYTES)
        context = f"{purpose} {upstream}".encode()
        sealed = self._ciphers[0].encrypt(nonce, msgspec.msgpack.encode(handle), context)
        return _as_text(nonce + sealed)

    def open(self, text: str, purpose: Purpose, upstream: str, now: float) -> Handle:
        handle = self._decrypt(text, f"{purpose} {upstream}".encode())
        if handle is None:
            raise InvalidParams(
                f"Unknown {purpose}: it was altered, or made by a bridge process that has since "
                "restarted, or by another replica. Replicas need the same MCP_BRIDGE_SECRET and "
                "each an --advertise-url. Nothing was run."
            )
        if handle.expires is not None and now > handle.expires:
            raise InvalidParams(f"The {purpose} has expired (--parked-timeout). Nothing was run.")
        return handle

    def _decrypt(self, text: str, context: bytes) -> Handle | None:
        from cryptography.exceptions import InvalidTag

        try:
            data = base64.urlsafe_b64decode(text.removeprefix(PREFIX) + "==")
        except ValueError:
            return None
        if len(data) <= _NONCE_BYTES or _as_text(data) != text:
            return None
        for cipher in self._ciphers:
            try:
                plain = cipher.decrypt(data[:_NONCE_BYTES], data[_NONCE_BYTES:], context)
            except InvalidTag:
                continue
            return _HANDLE.decode(plain)
        return None


class Issuer:
    """Seals and opens the handles of one running upstream."""

    def __init__(self, sealer: Sealer, upstream: str) -> None:
        self.owner = os.urandom(6).hex()
        self._sealer = sealer
        self._upstream = upstream

    def seal(self, purpose: Purpose, key: str, round: int = 0, expires: float | None = None) -> str:
        handle = Handle(self._sealer.address, self.owner, key, round, expires)
        return self._sealer.seal(handle, purpose, self._upstream)

    def open(self, text: str, purpose: Purpose, now: float) -> Handle:
        return self._sealer.open(text, purpose, self._upstream, now)


def _as_text(data: bytes) -> str:
    return PREFIX + base64.urlsafe_b64encode(data).rstrip(b"=").decode()
