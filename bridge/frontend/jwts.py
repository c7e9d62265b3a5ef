"""Bearer tokens verified against their issuer's keys, so that a caller outlives its token."""

import asyncio
import json
import time
from contextlib import suppress
from typing import Any

import jwt
from cachetools import TLRUCache
from yarl import URL

from adapters.errors import UpstreamError
from adapters.http import HttpOrigin
from adapters.jsontext import ANY, peek
from adapters.settings import ConnectionSettings
from bridge.protocol.errors import Unauthorized, Unavailable
from bridge.settings import UpstreamSettings

# No HMAC: a public key must never serve as a shared secret.
_ALGORITHMS = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_ALGORITHMS.append("EdDSA")
_CLOCK_SKEW_SECONDS = 5
_KEYS_FRESH_SECONDS = 300
REFETCH_PAUSE_SECONDS = 5.0  # so that made-up key ids cannot flood the issuer
_FETCH_SECONDS = 5
_MAX_DOCUMENT_BYTES = 1 << 20
_REMEMBERED_TOKENS = 10_000


class JwtVerifier:
    def __init__(self, settings: UpstreamSettings) -> None:
        self._issuer = settings.jwt_issuer or ""
        self._audience = list(settings.jwt_audience)
        self._keys_url = settings.jwt_keys_url
        self._origin = HttpOrigin(
            ConnectionSettings(url=self._keys_url or self._issuer, ca_file=settings.ca_file)
        )
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = -float("inf")
        self._fetching = asyncio.Lock()
        self._verified: TLRUCache[str, tuple[str, float]] = TLRUCache(
            _REMEMBERED_TOKENS,
            ttu=lambda _, known, now: min(known[1], now + _KEYS_FRESH_SECONDS),
            timer=time.time,
        )

    async def close(self) -> None:
        await self._origin.close()

    async def subject(self, token: str | None) -> str:
        """The issuer, subject and client of a valid token."""
        if not token:
            raise Unauthorized("A bearer token is required", "Bearer")
        if known := self._verified.get(token):
            return known[0]
        try:
            claims = await self._verify(token)
        except (jwt.PyJWTError, ValueError) as error:
            reason = type(error).__name__
            challenge = 'Bearer error="invalid_token"'
            raise Unauthorized(f"The bearer token is invalid ({reason})", challenge) from None
        client = claims.get("client_id") or claims.get("azp") or claims.get("cid")
        subject = json.dumps([claims["iss"], claims["sub"], client])
        self._verified[token] = subject, float(claims["exp"])
        return subject

    async def _verify(self, token: str) -> dict[str, Any]:
        key_id = jwt.get_unverified_header(token).get("kid")
        failure: jwt.PyJWTError = jwt.PyJWKSetError()
        for key in await self._keys_for(key_id):
            try:
                return jwt.decode(
                    token,
                    key,
                    algorithms=_ALGORITHMS,
                    issuer=self._issuer,
                    audience=self._audience,
                    leeway=_CLOCK_SKEW_SECONDS,
                    options={"require": ["exp", "iss", "aud", "sub"]},
                )
            except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError) as error:
                failure = error  # without a key id, the token may be another key's
        raise failure

    async def _keys_for(self, key_id: str | None) -> list[jwt.PyJWK]:
        def matching() -> list[jwt.PyJWK]:
            return [key for key in self._keys if key_id in (None, key.key_id)]

        def is_due() -> bool:
            pause = _KEYS_FRESH_SECONDS if matching() else REFETCH_PAUSE_SECONDS
            return time.monotonic() - self._fetched_at > pause

        if is_due():
            async with self._fetching:
                if is_due():
                    with suppress(UpstreamError, TimeoutError, jwt.PyJWTError):
                        async with asyncio.timeout(_FETCH_SECONDS):
                            self._keys = await self._fetch_keys()
                    self._fetched_at = time.monotonic()
        if not self._keys:
            raise Unavailable("The token issuer's keys could not be fetched; see --jwt-keys-url.")
        return matching()

    async def _fetch_keys(self) -> list[jwt.PyJWK]:
        url = self._keys_url or await self._discover_keys_url()
        keys = jwt.PyJWKSet.from_dict(await self._get(URL(url))).keys
        return [key for key in keys if key.key_type != "oct" and key.public_key_use != "enc"]

    async def _discover_keys_url(self) -> str:
        issuer = URL(self._issuer)
        path = issuer.path.rstrip("/")
        for location in (
            f"{path}/.well-known/openid-configuration",
            f"/.well-known/oauth-authorization-server{path}",
        ):
            metadata = await self._get(issuer.with_path(location))
            if metadata.get("issuer") == self._issuer and "jwks_uri" in metadata:
                return str(metadata["jwks_uri"])
        raise jwt.PyJWKSetError

    async def _get(self, url: URL) -> dict[str, Any]:
        response = await self._origin.request("GET", url, self._origin.headers(()))
        document = peek(await response.read_body(_MAX_DOCUMENT_BYTES), ANY)
        return document if response.status == 200 and isinstance(document, dict) else {}
