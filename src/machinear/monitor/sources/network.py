"""Network streams and HTTP requests, with every TLS certificate verified.

FFmpeg verifies the URL that it is given, but none that an HLS playlist names. It is therefore not allowed to follow
playlists, and each resource of an HLS stream is fetched here.
"""

import errno
import io
import re
import ssl
import time
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib import request
from urllib.error import HTTPError
from urllib.parse import urljoin, urlsplit

import av

from machinear.core import InputError
from machinear.monitor.context.addresses import parse_credentials, remove_credentials

_STREAM_OPTIONS = {
    "protocol_whitelist": "http,https,tcp,tls,rtsp,rtsps,rtp,udp,crypto",
    "rtsp_transport": "tcp",
    "allowed_media_types": "audio",
    "analyzeduration": "500000",
    "max_probe_packets": "1",
    "ignore_length": "1",
    "tls_verify": "1",
}
_HLS_OPTIONS = {"http_persistent": "0", "http_multiple": "0", "live_start_index": "-1"}
_PLAYLIST_FORMATS = {"hls", "dash", "imf", "concat", "sdp"}
_UNTRUSTED = "its certificate is not trusted (name its issuer as ca_file)"
_MAX_SEGMENT_BYTES = 1 << 27  # A minute of video at 17 Mbit/s.
_MAX_SEGMENT_S = 60.0  # Longer segments would delay alarms too much.
_MAX_ERROR_BYTES = 1 << 16  # Of an error response's body.
_PLAYLIST_POLL_S = 0.5  # Half the shortest segment that HLS allows.
_PROBE_TIMEOUT_S = 5.0  # Allowed for detecting the format, on top of the connection's timeout.


class HttpStatusError(ConnectionError):
    """A response with an error status, and the start of its `body`."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(f"it responds with status {status}")
        self.body = body


def create_tls_context(
    ca_file: Path | None, cert_file: Path | None = None, key_file: Path | None = None, config_key: str = "source"
) -> ssl.SSLContext:
    """Return a client context that verifies the server. Invalid files are reported under `config_key`."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Private certificate authorities often omit extensions.
        if cert_file:
            context.load_cert_chain(cert_file, key_file, password="")
    except (OSError, ValueError) as error:
        raise InputError(f"{config_key}: ca_file, cert_file or key_file cannot be used: {error}") from None
    return context


def open_stream(url: str, ca_file: Path | None, timeout_s: float) -> tuple[Any, float]:
    """Return a stream's PyAV container, and the duration of its segments in seconds, or 0 if it is continuous.

    Raises:
        av.FFmpegError: Its message holds the whole URL.
        InputError: Its message holds no part of the URL.
    """
    options = dict(_STREAM_OPTIONS)
    trusted_file = ca_file or ssl.get_default_verify_paths().cafile
    if trusted_file:
        options["ca_file"] = str(trusted_file)
    try:
        formats = {"format_whitelist": ",".join(av.formats_available - _PLAYLIST_FORMATS)}
        return av.open(url, options=options | formats, timeout=(timeout_s + _PROBE_TIMEOUT_S, timeout_s)), 0.0
    except av.FFmpegError as error:
        if error.errno == errno.EIO and url.startswith(("https:", "rtsps:")):
            raise InputError(f"the stream cannot be read: TLS fails, as it does if {_UNTRUSTED}") from None
        if error.errno != errno.EINVAL or not url.startswith("http"):
            raise
    opener = _HlsOpener(HttpClient(url, parse_credentials(url), create_tls_context(ca_file), timeout_s), timeout_s)
    read_timeout_s = timeout_s + 2 * _MAX_SEGMENT_S
    container = av.open(url, format="hls", options=options | _HLS_OPTIONS, io_open=opener, timeout=read_timeout_s)
    return container, opener.segment_duration_s


class HttpClient:
    """Fetches HTTP resources. `credentials` go only to the host of `base_url`, and HTTPS is never downgraded."""

    def __init__(self, base_url: str, credentials: tuple[str, str], tls: ssl.SSLContext, timeout_s: float) -> None:
        base = urlsplit(remove_credentials(base_url))
        passwords = request.HTTPPasswordMgrWithDefaultRealm()
        if credentials[0]:
            passwords.add_password(None, f"{base.scheme}://{base.netloc}/", *credentials)
        self._schemes = {"https", base.scheme}
        self._timeout_s = timeout_s
        self._opener = request.OpenerDirector()
        if base.scheme == "http":
            self._opener.add_handler(request.HTTPHandler())
        for handler in (
            request.ProxyHandler(),
            request.UnknownHandler(),
            request.HTTPSHandler(context=tls),
            request.HTTPCookieProcessor(),
            request.HTTPRedirectHandler(),
            request.HTTPDigestAuthHandler(passwords),
            request.HTTPBasicAuthHandler(passwords),
            request.HTTPDefaultErrorHandler(),
            request.HTTPErrorProcessor(),
        ):
            self._opener.add_handler(handler)

    def fetch(self, url: str, max_bytes: int, headers: dict[str, str] | None = None) -> tuple[bytes, str]:
        """Return the body and the URL after redirects. Failures raise a `ConnectionError` that holds no secret."""
        if urlsplit(url).scheme not in self._schemes:
            raise ConnectionError(f"it names a resource that is not under {' or '.join(sorted(self._schemes))}")
        try:
            http_request = request.Request(remove_credentials(url), headers=headers or {})
            with self._opener.open(http_request, timeout=self._timeout_s) as response:
                body = response.read(max_bytes + 1)
        except HTTPError as error:
            body = b""
            with error, suppress(OSError, HTTPException):
                body = error.read(_MAX_ERROR_BYTES)
            raise HttpStatusError(error.code, body) from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", error)
            if isinstance(cause, ssl.SSLCertVerificationError):
                raise ConnectionError(_UNTRUSTED) from None
            raise ConnectionError(getattr(cause, "strerror", None) or "it does not respond") from None
        if len(body) > max_bytes:
            raise ConnectionError(f"its response is larger than {max_bytes >> 20} MB")
        return body, response.url


class _HlsOpener:
    """FFmpeg's `io_open` callback for playlists, segments and keys."""

    def __init__(self, client: HttpClient, timeout_s: float) -> None:
        self._client = client
        self._timeout_s = timeout_s
        self._has_failed = False
        self._next_sequence_numbers: dict[str, int] = {}
        self.segment_duration_s = 0.0

    def __call__(self, url: str, _flags: int, options: dict[str, str]) -> io.BytesIO:
        if self._has_failed:  # FFmpeg tries the next segments before it reports the first error.
            return io.BytesIO()
        end_offset = options.get("end_offset")
        headers = {"Range": f"bytes={options['offset']}-{int(end_offset) - 1}"} if end_offset else None
        try:
            body, final_url = self._fetch_update(re.sub(r"^crypto[+:]", "", url), headers)
        except ConnectionError as error:
            self._has_failed = True
            raise InputError(f"the stream cannot be read: {error}") from None
        if url.startswith("crypto"):
            body = _decrypt_segment(body, bytes.fromhex(options["key"]), bytes.fromhex(options["iv"]))
        elif body.startswith(b"#EXTM3U"):  # FFmpeg does not see redirects, so it gets absolute URLs.
            uri_pattern = r'(?m)^[^#\s].*?(?=\s*$)|(?<=URI=")[^"]+'
            body = re.sub(uri_pattern, lambda uri: urljoin(final_url, uri[0]), body.decode(errors="replace")).encode()
        return _ByteRange(body, int(options["offset"]) if headers else 0)

    def _fetch_update(self, url: str, headers: dict[str, str] | None) -> tuple[bytes, str]:
        """Fetch a resource. A live playlist is polled until it grows, since its first segments may be of any age."""
        start = time.monotonic()
        while True:
            try:
                body, final_url = self._client.fetch(url, _MAX_SEGMENT_BYTES, headers)
            except ConnectionError as error:
                if url not in self._next_sequence_numbers:
                    raise
                failure = error
            else:
                if not self._is_unchanged_playlist(url, body):
                    return body, final_url
                failure = ConnectionError("its playlist gets no new segment")
            if time.monotonic() - start > self.segment_duration_s + self._timeout_s:
                raise failure
            time.sleep(_PLAYLIST_POLL_S)

    def _is_unchanged_playlist(self, url: str, body: bytes) -> bool:
        """Return whether `body` is a live playlist with no new segment, and record its position."""
        target_duration = body.startswith(b"#EXTM3U") and re.search(rb"#EXT-X-TARGETDURATION: *(\d{1,9})", body)
        if not target_duration or b"#EXT-X-ENDLIST" in body:
            return False
        duration_s = float(target_duration[1])
        if duration_s > _MAX_SEGMENT_S:
            raise ConnectionError(f"its segments last {duration_s:g} s; make them {_MAX_SEGMENT_S:g} s or less")
        self.segment_duration_s = max(self.segment_duration_s, duration_s)
        # Segments are compared by number, since their URLs may change with every request.
        first_number = re.search(rb"#EXT-X-MEDIA-SEQUENCE: *(\d{1,20})", body)
        next_number = int(first_number[1] if first_number else 0) + body.count(b"#EXTINF")
        is_first_request = not self._next_sequence_numbers
        previous_number = self._next_sequence_numbers.get(url)
        self._next_sequence_numbers[url] = next_number
        return is_first_request or next_number == previous_number


class _ByteRange(io.BytesIO):
    """A part of a file that starts at `offset`, addressed by the file's positions."""

    def __init__(self, body: bytes, offset: int) -> None:
        super().__init__(body)
        self._offset = offset

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET:
            position = max(0, position - self._offset)
        return super().seek(position, whence) + self._offset


def _decrypt_segment(body: bytes, key: bytes, iv: bytes) -> bytes:
    """Decrypt AES-128-CBC and remove its PKCS #7 padding (RFC 8216, section 4.3.2.4)."""
    from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

    plaintext = Cipher(algorithms.AES(key), modes.CBC(iv)).decryptor().update(body)
    return plaintext[: -plaintext[-1]] if plaintext else plaintext
