"""Every resource of an HLS stream is fetched with its certificate verified."""

import base64
import re
import subprocess
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler
from itertools import count

import numpy as np
import pytest
from servers import create_certificate, serve_http

from machinear.core import InputError
from machinear.monitor.sources.network import open_stream

pytestmark = pytest.mark.server


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    """Return a function that serves the directory, and returns its URL and the list of requested paths."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def start_server(tls, password=True):
        requested_paths = []

        class FileHandler(BaseHTTPRequestHandler):
            def do_GET(self):
                requested_paths.append(self.path)
                if password and self.headers["Authorization"] != f"Basic {base64.b64encode(b'me:s3cret').decode()}":
                    return self.respond(401, {"WWW-Authenticate": 'Basic realm="camera"'})
                if self.path == "/moved.m3u8":
                    return self.respond(302, {"Location": "/hls/live.m3u8"})
                body = (tmp_path / self.path[1:]).read_bytes()
                span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
                if span:
                    return self.respond(206, {}, body[int(span[1]) : int(span[2]) + 1])
                return self.respond(200, {}, body)

            def respond(self, status, headers, body=b""):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        return stack.enter_context(serve_http(FileHandler, tls)).replace(
            "//", "//me:s3cret@" if password else "//"
        ), requested_paths

    with ExitStack() as stack:
        yield start_server


@pytest.fixture
def encode_hls(tmp_path, program):
    def encode_hls(*options):
        directory = tmp_path / "hls"
        directory.mkdir()
        (directory / "secret.key").write_bytes(bytes(range(16)))
        (directory / "keys").write_text("secret.key\nsecret.key\n")
        arguments = "-v error -f lavfi -i sine=1000:r=16000:d=4 -c:a aac -hls_time 1 -hls_list_size 0"
        subprocess.run([program("ffmpeg"), *arguments.split(), *options, "live.m3u8"], cwd=directory, check=True)
        return directory / "live.m3u8"

    return encode_hls


def read_samples(url, ca_file):
    with open_stream(url, ca_file, 30)[0] as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])


@pytest.mark.parametrize(
    "options",
    ["", "-hls_segment_type fmp4", "-hls_flags single_file", "-hls_key_info_file keys"],
    ids=["MPEG-TS", "fragmented MP4", "byte ranges", "AES-128"],
)
def test_hls_from_trusted_server_is_decoded_completely(tmp_path, start_server, encode_hls, options):
    encode_hls(*options.split())
    tls = create_certificate(tmp_path)
    samples = read_samples(f"{start_server(tls)[0]}/moved.m3u8", tls[0])
    assert len(samples) == pytest.approx(64_000, abs=3000)
    assert np.argmax(np.abs(np.fft.rfft(samples[-20_000:-4000]))) == 1000


@pytest.mark.parametrize("inner", ["live0.ts", "live2.ts", "inner.m3u8"])
@pytest.mark.parametrize(
    ("secure", "cause"),
    [(True, "certificate is not trusted"), (False, "not under https")],
    ids=["untrusted", "downgraded"],
)
def test_untrusted_server_named_in_playlist_gets_no_request(tmp_path, start_server, encode_hls, inner, secure, cause):
    playlist = encode_hls()
    tls = create_certificate(tmp_path)
    untrusted, requested_paths = start_server(
        create_certificate(tmp_path, "untrusted") if secure else None, password=False
    )
    if inner.endswith("m3u8"):
        playlist.rename(playlist.with_name(inner))
        playlist.write_text(f"#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=64000\n{inner}\n")
    playlist.write_text(playlist.read_text().replace(inner, f"{untrusted}/hls/{inner}"))

    with pytest.raises(InputError, match=cause) as error:
        read_samples(f"{start_server(tls)[0]}/hls/live.m3u8", tls[0])
    assert requested_paths == []
    assert "s3cret" not in str(error.value)


def test_playlist_on_untrusted_server_is_not_fetched(tmp_path, start_server, encode_hls):
    encode_hls()
    url, requested_paths = start_server(create_certificate(tmp_path, "untrusted"))
    with pytest.raises(InputError, match="ca_file"):
        read_samples(f"{url}/hls/live.m3u8", create_certificate(tmp_path)[0])
    assert requested_paths == []


def test_live_playlist_starts_at_first_new_segment_survives_an_error_and_times_out(monkeypatch, encode_hls):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    directory = encode_hls().parent
    polls = count()
    # Segments 0 and 1 are old. Each later one comes after a wait that is longer than the timeout.
    segment_counts = [2, 2, 2, 3, 3, None, 3, 3, 4]

    class Camera(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.path.endswith("m3u8"):
                segments = segment_counts[min(next(polls), len(segment_counts) - 1)]
                if not segments:
                    return self.send_error(503)
                lines = "".join(f"#EXTINF:0.1,\nlive{n}.ts\n" for n in range(segments))
                (directory / "live.m3u8").write_text(
                    f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXT-X-MEDIA-SEQUENCE:0\n{lines}"
                )
            requested_paths.append(self.path)
            return super().do_GET()

    requested_paths = []
    with serve_http(partial(Camera, directory=directory)) as url:
        container, segment_s = open_stream(f"{url}/live.m3u8", None, 1)
        with container, pytest.raises(InputError, match="no new segment"):
            list(container.decode(audio=0))
    assert segment_s == 4
    assert [path for path in requested_paths if path.endswith("ts")] == ["/live2.ts", "/live3.ts"]
