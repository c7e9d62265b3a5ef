"""HTTP to one origin: connections, TLS, proxies, redirects, and what each failure proves."""

import ipaddress
import os
import socket
import ssl
from collections.abc import AsyncIterator, Sequence
from urllib.request import getproxies_environment, proxy_bypass

import aiohttp
from aiohttp import ClientResponse
from multidict import CIMultiDict
from yarl import URL

from adapters.errors import Denied, MessageTooLarge, NotRun, Rejected, Unreachable, UpstreamError
from adapters.settings import ConnectionSettings

Headers = Sequence[tuple[str, str]]
CONNECTION_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)

_IDLE_CONNECTION_SECONDS = 4  # Python and Node servers drop theirs at 5
_MAX_REDIRECTS = 5
_MAX_ERROR_BYTES = 64 << 10
_MAX_HEADER_BYTES = 64 << 10
# A peer that vanished is noticed after a minute, even while a silent tool runs.
_TCP_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_REMEDIES = {
    403: "; if it blames the Host header, set --upstream-host",
    406: "; check that the URL is the MCP endpoint",
    421: ": it does not accept this Host header; set --upstream-host, such as localhost:PORT",
}


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def tls_context(settings: ConnectionSettings) -> ssl.SSLContext | bool:
    if not (settings.ca_file or settings.client_cert):
        return True
    context = ssl.create_default_context()
    if settings.ca_file:
        context.load_verify_locations(settings.ca_file)
    if settings.client_cert:
        context.load_cert_chain(settings.client_cert, settings.client_key)
    return context


def _proxy_for(url: URL) -> str | None:
    if is_loopback(url.host) or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = getproxies_environment()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return proxy if proxy is None or "://" in proxy else f"http://{proxy}"


def _watched_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    watched = socket.socket(*address[:3])
    watched.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_KEEPALIVE.items():
        if hasattr(socket, name):
            watched.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return watched


class HttpOrigin:
    """Connections for one URL. No redirect leads off its origin, and no cookie is kept."""

    def __init__(self, settings: ConnectionSettings, *, use_proxy: bool = True) -> None:
        self.settings = settings
        self.url = URL(settings.url or "")
        self._proxy = _proxy_for(self.url) if use_proxy else None
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,
                keepalive_timeout=_IDLE_CONNECTION_SECONDS,
                ssl=tls_context(settings),
                socket_factory=_watched_socket,
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, connect=settings.connect_timeout),
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def close(self) -> None:
        await self._client.close()

    def headers(self, forwarded: Headers, *, lend: bool = True) -> CIMultiDict[str]:
        """The caller's headers, overridden by the operator's if they are to be lent."""
        headers = CIMultiDict(forwarded)
        headers["Accept-Encoding"] = "identity"  # compression would hold events back
        if lend and self.settings.header:
            headers.update(self.settings.header)
        if self.settings.upstream_host:
            headers["Host"] = self.settings.upstream_host
        return headers

    def resolve(self, base: URL, reference: str) -> URL | None:
        """Resolve an address that the server gave, or give None if it is on another origin."""
        try:
            url = base.join(URL(reference))
            origin = (url.scheme, url.host, url.port)
            host = url.host_port_subcomponent
        except ValueError:
            return None
        own = self.url
        # The server builds its addresses from the Host header that it was sent.
        as_addressed = url.scheme == own.scheme and host == self.settings.upstream_host
        if origin == (own.scheme, own.host, own.port) or as_addressed:
            return own.origin().join(url.relative())
        return None

    async def request(
        self,
        method: str,
        url: URL,
        headers: CIMultiDict[str],
        body: bytes | None = None,
        *,
        follow_redirects: bool = True,
    ) -> ClientResponse:
        """Return once the status is known. The caller releases or closes the response."""
        for _ in range(_MAX_REDIRECTS):
            try:
                response = await self._client.request(
                    method,
                    url,
                    data=body,
                    headers=headers,
                    proxy=self._proxy,
                    allow_redirects=False,
                )
            except CONNECTION_ERRORS as error:
                raise _explain(error) from None
            if response.status not in (307, 308) or not follow_redirects:
                return response
            response.release()
            target = self.resolve(url, response.headers.get("Location", ""))
            if target is None:
                raise NotRun("the server redirected to another origin; configure that URL instead")
            url = target
        raise NotRun(f"the server redirected more than {_MAX_REDIRECTS} times; check the URL")


def _explain(error: BaseException) -> UpstreamError:
    """aiohttp's own messages quote URLs and so session ids: use only the error's kind."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "not trusted")
        return Unreachable(f"the server's TLS certificate was refused ({reason}); see --ca-file")
    if isinstance(error, aiohttp.ClientSSLError):
        return Unreachable("the TLS handshake failed; check the URL's scheme and --client-cert")
    if isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
        return Unreachable("the proxy made no connection; check HTTPS_PROXY and NO_PROXY")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return Unreachable("the server's host name did not resolve; check the URL")
    if isinstance(error, aiohttp.ClientConnectorError):
        reason = os.strerror(error.errno) if error.errno else "no address answered"
        return Unreachable(f"no connection to the server ({reason}); check that it is running")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return Unreachable("no connection to the server within --connect-timeout")
    return UpstreamError(f"the connection to the server broke ({type(error).__name__})")


async def read_chunk(response: ClientResponse) -> bytes:
    """The next part of the body, or nothing at its end."""
    try:
        return await response.content.readany()
    except CONNECTION_ERRORS as error:
        raise _explain(error) from None


async def chunks(response: ClientResponse) -> AsyncIterator[bytes]:
    while chunk := await read_chunk(response):
        yield chunk


async def read_body(response: ClientResponse, limit: int) -> bytes:
    parts: list[bytes] = []
    size = 0
    try:
        while (response.content_length or 0) <= limit and size <= limit:
            chunk = await read_chunk(response)
            if not chunk:
                return b"".join(parts)
            parts.append(chunk)
            size += len(chunk)
        raise MessageTooLarge(limit)
    finally:
        response.release()


def media_type(response: ClientResponse) -> str:
    return response.headers.get("Content-Type", "").partition(";")[0].strip().lower()


async def failure_of(response: ClientResponse) -> UpstreamError:
    """Consume a response whose status is no success, and say what it proves."""
    status = response.status
    message = f"the server answered HTTP {status}{_REMEDIES.get(status, '')}"
    try:
        body = await read_body(response, _MAX_ERROR_BYTES)
    except UpstreamError:
        body = b""
    if status in (401, 403, 429):
        passed = [
            (name, value)
            for name in ("WWW-Authenticate", "Retry-After")
            for value in response.headers.getall(name, ())
        ]
        return Denied(message, status, body, passed)
    # 408 and 499 come from a proxy that gave up on a request which it may have passed on.
    if 400 <= status < 500 and status not in (408, 499):
        return Rejected(message, status, body)
    return UpstreamError(message)
