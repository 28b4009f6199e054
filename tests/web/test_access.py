"""Who may use the server, and that no request reaches outside the served directory."""

import http.client
import mimetypes
import os
import re
import signal
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import pytest
from served import encode_wav, run_job, simulate_shift, to_json_events
from stores import StoreBuilder

import machinear.web
from machinear.io.recordings import encode
from machinear.web.auth import guard
from machinear.web.server import serving

pytestmark = pytest.mark.server

TOKEN = "a-token-of-this-test"
NAMED_TOKENS = {"anna": "the-token-of-anna", "night shift": "the-token-of-the-night-shift"}
PRIVATE_LABELS = "1\t2\tprivate\n"
STATIC = Path(machinear.web.__file__).with_name("static")


@contextmanager
def connect_client(directory, **credentials):
    with (
        serving(directory, port=0, **credentials) as address,
        httpx.Client(base_url=f"{address}/api", timeout=120, trust_env=False) as client,
    ):
        client.address = address
        yield client


def make_bearer_header(token):
    return {"Authorization": f"Bearer {token}"}


@pytest.fixture
def directory(tmp_path):
    """The served directory, with one recording, beside files that must stay private."""
    directory = tmp_path / "served"
    directory.mkdir()
    for path in (directory / "take.wav", tmp_path / "private.wav"):
        encode(path, simulate_shift(4)[0])
    (tmp_path / "private.txt").write_text(PRIVATE_LABELS)
    return directory


@pytest.fixture
def wav_bytes():
    return encode_wav(simulate_shift(4)[0])


@pytest.fixture
def client(directory):
    with connect_client(directory) as client:
        yield client


@pytest.fixture
def store(tmp_path):
    with closing(StoreBuilder(tmp_path / "store")) as builder:
        builder.add_sensor()
        builder.add_alarm("a1")
        yield builder.flush()


def test_serve_command_reads_named_tokens_and_stops_on_sigterm(directory, tmp_path):
    (tmp_path / "tokens.toml").write_text(f'anna = "{TOKEN}"')
    options = ["--port", "0", "--tokens", tmp_path / "tokens.toml"]
    command = [sys.executable, "-m", "machinear", "serve", directory, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
            health = httpx.get(f"{address}/api/health", trust_env=False).json()
            workspace = httpx.get(f"{address}/api/folder", headers=make_bearer_header(TOKEN), trust_env=False).json()
        finally:
            process.send_signal(signal.SIGTERM)

    assert (health["status"], workspace["user"], process.returncode) == ("ok", "anna", 0)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        pytest.param(["served", "--host", "0.0.0.0"], "needs a token", id="public without token"),
        pytest.param(["served", "--token", "short"], "16 or more", id="short token"),
        pytest.param(["nowhere"], "nowhere is not a", id="missing directory"),
    ],
)
def test_unsafe_or_impossible_start_is_refused(cli, directory, monkeypatch, arguments, reason):
    monkeypatch.delenv("MACHINEAR_TOKEN", raising=False)

    result = cli("serve", *arguments)

    assert result.code == 2
    assert reason in result.err


def test_port_in_use_is_refused(cli, client, directory):
    result = cli("serve", directory, "--port", client.base_url.port)

    assert result.code == 2
    assert "another port" in result.err


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        pytest.param("", 'name = "token"', id="empty"),
        pytest.param(f"anna = {TOKEN}", "not valid TOML at line 1", id="unquoted"),
        pytest.param(f'j.doe = "{TOKEN}"', "Quote a name", id="dotted name"),
        pytest.param(f'"" = "{TOKEN}"', "1 to 64 printable", id="empty name"),
        pytest.param('anna = "short"', "The token of 'anna' must be 16 or more", id="short"),
        pytest.param(f'anna = "{TOKEN}"\nben = "{TOKEN}"', "the same as another", id="duplicate"),
    ],
)
def test_invalid_token_file_is_refused_without_showing_a_token(cli, directory, tmp_path, text, reason):
    (tmp_path / "tokens.toml").write_text(text)

    result = cli("serve", directory, "--port", 0, "--tokens", "tokens.toml")

    assert result.code == 2
    assert reason in result.err
    assert TOKEN not in result.err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Host", "other.example"),
        ("Origin", "http://other.example"),
        ("Origin", "null"),
        ("Sec-Fetch-Site", "same-site"),
    ],
    ids=["host", "origin", "null origin", "fetch site"],
)
def test_cross_site_request_can_neither_read_nor_write(client, directory, wav_bytes, name, value):
    assert client.get("/recordings", headers={name: value}).status_code == 403
    assert client.post("/recordings/new.wav", content=wav_bytes, headers={name: value}).status_code == 403
    assert os.listdir(directory) == ["take.wav"]
    assert client.get("/recordings", headers={"Origin": client.address}).status_code == 200


@pytest.mark.parametrize("credentials", [{"token": TOKEN}, {"tokens": {"anna": TOKEN}}], ids=["shared", "named"])
def test_every_route_but_health_and_sign_in_needs_token(directory, credentials):
    with connect_client(directory, **credentials) as client:
        paths = client.get("/openapi.json", headers=make_bearer_header(TOKEN)).json()["paths"]
        routes = [(method, path.removeprefix("/api")) for path, methods in paths.items() for method in methods]
        headers = make_bearer_header(TOKEN.upper())
        public = [path for method, path in routes if client.request(method, path, headers=headers).status_code != 401]

    assert len(routes) > 25
    assert public == ["/health", "/session"]


def test_sign_in_sets_cookie_that_works_only_from_same_origin(directory):
    with connect_client(directory, token=TOKEN) as client:
        assert client.post("/session", json={"token": "é"}).status_code == 401

        cookie = client.post("/session", json={"token": TOKEN}).headers["set-cookie"]

        assert "HttpOnly" in cookie
        assert "SameSite=strict" in cookie
        assert TOKEN not in cookie
        assert client.get("/recordings").status_code == 200
        assert client.get("/recordings", headers={"Origin": "http://other.example"}).status_code == 403


def test_signing_in_as_another_user_ends_previous_session(directory):
    with connect_client(directory, tokens=NAMED_TOKENS) as client:
        for user, token in NAMED_TOKENS.items():
            client.post("/session", json={"token": token})
            assert client.get("/folder").json()["user"] == user
        client.delete("/session")
        assert client.get("/folder").status_code == 401


def test_removing_named_token_ends_only_that_users_sessions(directory):
    cookies = {}
    with connect_client(directory, tokens=NAMED_TOKENS) as client:
        for user, token in NAMED_TOKENS.items():
            cookies[user] = client.post("/session", json={"token": token}).headers["set-cookie"].partition(";")[0]
            client.cookies.clear()

    with connect_client(directory, tokens={"anna": NAMED_TOKENS["anna"]}) as client:
        statuses = {user: client.get("/folder", headers={"Cookie": cookies[user]}).status_code for user in cookies}

    assert statuses == {"anna": 200, "night shift": 401}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        pytest.param("POST", "/alarms/acknowledge", {}, id="acknowledge all"),
        pytest.param("POST", "/alarms/a1/acknowledge", {}, id="acknowledge"),
        pytest.param("POST", "/alarms/a1/shelve", {"duration_s": 60}, id="shelve"),
        pytest.param("POST", "/alarms/a1/mark", {"real": None}, id="mark"),
        pytest.param("PUT", "/sensors/m1/threshold", {"model": "motor", "threshold": 2}, id="threshold"),
    ],
)
def test_action_is_recorded_under_name_of_its_token(store, method, path, body):
    with connect_client(store.directory, token=TOKEN, tokens=NAMED_TOKENS) as client:
        client.headers.update(make_bearer_header(NAMED_TOKENS["night shift"]))
        assert client.request(method, path, json=body | {"note": "x" * 1001}).status_code == 422

        client.request(method, path, json=body | {"note": "checked"})

        [entry] = client.get("/audit").json()
    assert (entry["user"], entry["origin"], entry["note"]) == ("night shift", "web", "checked")


@pytest.mark.parametrize("path", ["/alarms/acknowledge", "/alarms/a1/acknowledge"], ids=["all", "one"])
def test_shared_token_acknowledges_without_body_or_name(store, path):
    with connect_client(store.directory, token=TOKEN, tokens=NAMED_TOKENS) as client:
        assert client.post(path, headers=make_bearer_header(TOKEN)).status_code == 200

    assert [(entry["user"], entry["note"]) for entry in store.list_audit_entries()] == [(None, "")]


@pytest.mark.parametrize(
    "template",
    ["..%2Fprivate.wav", "{parent}/private.wav", "a%2F..%2F..%2Fprivate.wav", "a%00.wav"],
    ids=["parent", "absolute", "nested parent", "null byte"],
)
def test_recording_name_cannot_leave_directory(client, directory, wav_bytes, template):
    name = template.format(parent=directory.parent)
    for route in ("recordings", "labels", "sound", "tiles", "models"):
        response = client.get(f"/{route}/{name}", params={"start": 0, "end": 1, "level": 8, "index": 0})
        assert response.status_code == 422
        assert "not a name inside" in response.text
    assert client.post(f"/recordings/{name}", content=wav_bytes).status_code == 422
    assert client.patch("/recordings/take.wav", json={"to": name.replace("%2F", "/").replace("%00", "\0")}).is_error
    assert client.delete(f"/recordings/{name}").status_code == 422
    assert sorted(os.listdir(directory.parent)) == ["private.txt", "private.wav", "served"]


@pytest.mark.parametrize(
    "body",
    [{"name": "../m", "data": [""]}, {"name": "../m", "data": [""], "replace": True}, {"name": "m", "data": [".."]}],
    ids=["model", "replaced model", "data"],
)
def test_training_request_cannot_leave_directory(client, directory, body):
    assert client.post("/jobs/train", json={"kind": "detector"} | body).status_code == 422
    assert sorted(os.listdir(directory.parent)) == ["private.txt", "private.wav", "served"]


def test_symlink_cannot_leave_directory(client, directory, wav_bytes):
    (directory / "linked.wav").symlink_to(directory.parent / "private.wav")
    (directory / "up").symlink_to(directory.parent)
    (directory / "take.txt").symlink_to(directory.parent / "private.txt")

    assert [entry["path"] for entry in client.get("/recordings").json()] == ["take.wav"]
    for response in (
        client.get("/recordings/linked.wav"),
        client.get("/recordings/up/private.wav"),
        client.post("/recordings/up/new.wav", content=wav_bytes),
        client.get("/labels/take.wav"),
        client.put("/labels/take.wav", json={"version": "", "events": to_json_events([(0, 1, "a")])}),
    ):
        assert response.status_code == 422
        assert "leaves the" in response.text
    job = run_job(client, "train", kind="segmenter", name="m", data=[""])
    assert job["state"] == "failed"
    assert "leaves the" in job["notes"][0]
    assert (directory.parent / "private.txt").read_text() == PRIVATE_LABELS


@pytest.mark.parametrize(
    "template",
    [
        "ffconcat version 1.0\nfile take.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{directory}/take.wav\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_uploaded_playlist_cannot_open_another_file(client, directory, template):
    response = client.post("/recordings/list.m4a", content=template.format(directory=directory))

    assert response.status_code == 422
    assert response.json()["detail"].startswith("list.m4a is damaged")
    assert os.listdir(directory) == ["take.wav"]


def test_declared_upload_size_over_limit_is_refused(client):
    with closing(http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)) as connection:
        connection.request("POST", "/api/recordings/big.wav", headers={"Content-Length": str(17 << 30)})
        response = connection.getresponse()

        assert response.status == 413
        assert b"16 GiB" in response.read()


def test_streamed_upload_over_limit_is_refused_and_leaves_no_file(client, directory, wav_bytes, monkeypatch):
    monkeypatch.setattr(guard, "MAX_UPLOAD_BYTES", 20_000)

    assert client.post("/recordings/big.wav", content=iter([wav_bytes])).status_code == 413
    assert os.listdir(directory) == ["take.wav"]


def test_pages_load_nothing_from_other_origins(client):
    policy = client.get(client.address).headers["content-security-policy"]

    assert "default-src 'none'" in policy
    assert "unsafe" not in policy
    assert "http" not in policy
    assert client.get(f"{client.address}/docs").status_code == 404


def test_scripts_never_write_markup():
    scripts = (STATIC / "js").rglob("*.js")

    assert not [path for path in scripts if re.search(r"(inner|outer|Adjacent)HTML", path.read_text())]


def test_vendored_libraries_have_licences():
    assert all((library / "LICENSE").is_file() for library in (STATIC / "vendor").iterdir())


def test_script_media_type_ignores_system_registry(directory, monkeypatch):
    mimetypes.init()
    monkeypatch.setitem(mimetypes.types_map, ".js", "text/plain")
    assert mimetypes.guess_type("main.js")[0] == "text/plain"

    with connect_client(directory) as client:
        assert client.get(f"{client.address}/static/js/main.js").headers["content-type"].startswith("text/javascript")
