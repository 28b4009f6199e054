"""The monitor command against real servers, which are killed and frozen while it runs."""

import json
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
import wave
from datetime import datetime
from pathlib import Path

import numpy as np
import pytest
from paho.mqtt.client import CallbackAPIVersion, Client
from plant import RATE_HZ, Plant, find_free_port, simulate_audio, wait_until
from servers import create_certificate, fetch_metrics

pytestmark = pytest.mark.server

DEPLOY = Path(__file__).parents[2] / "deploy"
SHORT_DELAYS = "timeout = 2", "on_delay = 3", "off_delay = 2"


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        plant.environment["no_proxy"] = "127.0.0.1"
        plant.write_recording("healthy.wav", ("healthy", 60))
        plant.write_recording("bearing.wav", ("bearing", 60))
        yield plant


@pytest.fixture
def start_stream(plant, program):
    def start_stream(port, name="healthy.wav", *options, scheme="http"):
        arguments = ["-re", "-stream_loop", -1, "-i", plant.directory / name, "-f", "wav", "-listen", 1, *options]
        return plant.start_process(program("ffmpeg"), *arguments, f"{scheme}://127.0.0.1:{port}/sound")

    return start_stream


@pytest.fixture
def certificate(plant):
    return create_certificate(plant.directory)


class Broker:
    """Mosquitto with TLS and a password, and a subscriber whose session outlasts it."""

    def __init__(self, plant, program, certificate):
        self.plant = plant
        self.port = find_free_port()
        self.received = []
        self.program = program("mosquitto")
        directory = plant.directory
        cert_file, key = certificate
        plant.start_process(program("mosquitto_passwd"), "-b", "-c", directory / "passwords", "plant", "s3cret").wait()
        (directory / "broker.conf").write_text(
            f"user root\nlistener {self.port} 127.0.0.1\ncertfile {cert_file}\nkeyfile {key}\n"
            f"password_file {directory}/passwords\n"
            f"persistence true\npersistence_location {directory}/\n"
        )
        self.settings = (
            "[mqtt]",
            f'url = "mqtts://plant:s3cret@127.0.0.1:{self.port}"',
            'ca_file = "server.crt"',
            "timeout = 2",
        )
        client = Client(CallbackAPIVersion.VERSION2, "watcher", clean_session=False)
        subscribed = []
        client.tls_set(str(cert_file))
        client.username_pw_set("plant", "s3cret")
        client.reconnect_delay_set(0.2, 0.2)
        client.on_connect = lambda *_: client.subscribe("machinear/#", qos=1)
        client.on_subscribe = lambda *_: subscribed.append(True)
        client.on_message = lambda _client, _data, message: self.received.append(
            (message.topic, message.payload.decode())
        )
        self.start()
        client.connect_async("127.0.0.1", self.port)
        client.loop_start()
        plant.callback(client.loop_stop)
        plant.callback(client.disconnect)
        wait_until(lambda: subscribed)
        self.process.terminate()  # Only a clean stop saves the subscriber's session.
        self.process.wait()
        self.start()

    def start(self):
        self.process = self.plant.start_process(self.program, "-c", self.plant.directory / "broker.conf")

    def get_bodies(self, topic):
        return [json.loads(body) for name, body in self.received if name == f"machinear/{topic}"]

    def get_status(self):
        return [body for name, body in self.received if name == "machinear/status"][-1:]


@pytest.fixture
def broker(plant, program, certificate):
    return Broker(plant, program, certificate)


def assert_sensor_alarm_raised_and_cleared(plant, inject_fault, repair, cause):
    inject_fault()
    assert re.search(cause, wait_until(lambda: plant.find_active_alarm("sensor"))["message"])
    repair()
    wait_until(lambda: not plant.find_active_alarm("sensor"))


def test_absent_frozen_or_killed_stream_raises_alarm_and_affects_no_other_sensor(plant, start_stream):
    port, other_port, metrics_port = (find_free_port() for _ in range(3))
    second = "[[sensor]]", 'name = "m2"', f'source = "http://127.0.0.1:{other_port}/sound"', 'models = "motor.ear"'
    source = f"http://me:s3cret@127.0.0.1:{port}/sound?key=s3cret"
    plant.configure(source, *SHORT_DELAYS, *second, "[prometheus]", f"port = {metrics_port}")
    start_stream(other_port)
    monitor = plant.spawn_monitor()
    servers = []

    def restart_stream(name="healthy.wav"):
        for server in servers:
            server.kill()
            server.wait()
        servers.append(start_stream(port, name))

    assert_sensor_alarm_raised_and_cleared(plant, lambda: None, restart_stream, "refused")
    assert_sensor_alarm_raised_and_cleared(
        plant, lambda: servers[-1].send_signal(signal.SIGSTOP), restart_stream, "frozen|no sound"
    )
    assert_sensor_alarm_raised_and_cleared(
        plant, servers[-1].kill, lambda: restart_stream("bearing.wav"), "ended|refused"
    )
    wait_until(lambda: plant.find_active_alarm("detector"))
    page = fetch_metrics(metrics_port)
    assert 'machinear_sensor_up{sensor="m2"} 1.0' in page
    assert 'machinear_alarm{kind="detector",rule="motor",sensor="m1",state="new"} 1.0' in page
    for name in set(re.findall(r"machinear_\w+", (DEPLOY / "grafana.json").read_text())):
        assert f"# TYPE {name} " in page
    assert plant.store.get_spectrogram("m2")["times"][-1] == pytest.approx(time.time(), abs=10)

    monitor.terminate()
    assert monitor.wait(30) == 0
    assert {sensor["state"] for sensor in plant.store.list_sensors()} == {"stopped"}
    assert [bool(gap["end"]) for gap in plant.store.list_gaps("m1")] == [True] * 3
    starts = [row["start"] for row in plant.store.iter_rows(["m2"])]
    assert starts == list(range(len(starts)))
    assert plant.store.alarms("m2") == []
    stored_bytes = b"".join(path.read_bytes() for path in (plant.directory / "data").rglob("*.*"))
    assert b"s3cret" not in stored_bytes + ("".join(plant.log) + page).encode()


def test_tls_stream_requires_trusted_certificate(plant, start_stream, certificate):
    ports = [find_free_port(), find_free_port()]
    cert_file, key = certificate
    for port in ports:
        start_stream(port, "healthy.wav", "-cert_file", cert_file, "-key_file", key, scheme="https")
    without_ca_file = (
        "[[sensor]]",
        'name = "m2"',
        f'source = "https://127.0.0.1:{ports[1]}/sound"',
        'models = "motor.ear"',
    )
    plant.configure(f"https://127.0.0.1:{ports[0]}/sound", 'ca_file = "server.crt"', *without_ca_file)
    plant.spawn_monitor()
    wait_until(lambda: len(plant.store.list_rows("m1")) > 2)
    assert not plant.store.list_rows("m2")


@pytest.fixture
def sound_server(plant, program):
    """Return the processes of a PulseAudio loopback microphone, and functions that start the player and the server."""
    home = Path(plant.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
    (home / "alsa.conf").write_text('pcm.default { type pulse }\npcm.bench_mic { type pulse; device "bench.monitor" }')
    (home / "client.conf").write_text("autospawn = no")
    plant.environment |= {"HOME": str(home), "XDG_RUNTIME_DIR": str(home), "PULSE_SERVER": f"unix:{home}/pulse.sock"}
    plant.environment |= {"ALSA_CONFIG_PATH": f"{home}/alsa.conf", "PULSE_CLIENTCONFIG": f"{home}/client.conf"}
    plant.environment |= {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={home}/none", "JACK_NO_START_SERVER": "1"}
    processes = {}

    def play_file(name="healthy.wav"):
        processes["player"] = plant.start_process(program("paplay"), "--latency-msec=200", plant.directory / name)

    def start_server(name="healthy.wav"):
        modules = ["-L", "module-null-sink sink_name=bench rate=48000 norewinds=1"]
        modules += ["-L", f"module-native-protocol-unix auth-anonymous=1 socket={home}/pulse.sock"]
        processes["server"] = plant.start_process(
            program("pulseaudio"), "-n", "--exit-idle-time=-1", "--use-pid-file=no", *modules
        )
        wait_until(lambda: not plant.start_process(program("pactl"), "info").wait())
        play_file(name)

    return processes, play_file, start_server


def test_two_sensors_read_separate_channels_of_one_sound_card(plant, sound_server, program):
    both = np.stack([simulate_audio((fault, 60)).samples for fault in ("healthy", "bearing")], axis=1)
    with wave.open(str(plant.directory / "both.wav"), "wb") as file:
        file.setparams((2, 2, RATE_HZ, 0, "NONE", ""))
        file.writeframes((both * 32767).astype("<i2").tobytes())
    sound_server[2]("both.wav")
    second = "[[sensor]]", 'name = "m2"', 'source = "device:bench_mic"', 'models = "motor.ear"', "channel = 2"
    plant.configure("device:bench_mic", "channel = 1", *second, *SHORT_DELAYS[1:])
    plant.spawn_monitor()

    wait_until(lambda: plant.find_active_alarm("detector", "m2") and len(plant.store.list_rows("m1")) > 3)

    listing = [program("pactl"), "list", "short", "source-outputs"]
    wait_until(lambda: len(subprocess.check_output(listing, env=plant.environment).splitlines()) == 1, "one capture")
    assert not plant.find_active_alarm("detector")


def test_absent_silent_frozen_or_killed_microphone_raises_alarm_and_recovers(plant, sound_server):
    processes, play_file, start_server = sound_server

    def signal_server(number):
        return lambda: processes["server"].send_signal(number)

    plant.configure("device:bench_mic", *SHORT_DELAYS)
    plant.spawn_monitor()
    assert_sensor_alarm_raised_and_cleared(plant, lambda: None, start_server, "no microphone matches")
    listing = [sys.executable, "-m", "machinear", "monitor", "--list-devices"]
    assert re.search(
        r"device:bench_mic +-\d\d dB #+", subprocess.check_output(listing, env=plant.environment, text=True)
    )
    assert_sensor_alarm_raised_and_cleared(plant, processes["player"].kill, play_file, "silent")
    assert_sensor_alarm_raised_and_cleared(
        plant, signal_server(signal.SIGSTOP), signal_server(signal.SIGCONT), "frozen|no sound"
    )
    assert_sensor_alarm_raised_and_cleared(
        plant, signal_server(signal.SIGKILL), lambda: start_server("bearing.wav"), "microphone"
    )
    assert "kHz" in wait_until(lambda: plant.find_active_alarm("detector"))["message"]
    assert len(plant.store.list_gaps("m1")) >= 4


def test_no_message_is_lost_when_broker_and_monitor_are_killed(plant, broker):
    plant.configure("folder:incoming", *SHORT_DELAYS[1:], *broker.settings)
    monitor = plant.spawn_monitor()
    wait_until(lambda: broker.get_status() == ["online"])

    broker.process.send_signal(signal.SIGSTOP)
    plant.write_recording("incoming/a.wav", ("bearing", 5))
    first = wait_until(lambda: plant.find_active_alarm("detector"))
    assert "MQTT broker" in wait_until(lambda: plant.find_active_alarm("output", "monitor"))["message"]
    broker.process.send_signal(signal.SIGCONT)
    wait_until(lambda: broker.get_bodies("m1/alarms") and not plant.find_active_alarm("output", "monitor"))
    plant.store.acknowledge_alarm(first["id"])
    wait_until(lambda: broker.get_bodies("m1/alarms")[-1]["event"] == "acknowledged")

    broker.process.kill()
    plant.write_recording("incoming/b.wav", ("healthy", 6), ("bearing", 5))
    wait_until(lambda: len(plant.store.list_rows("m1")) == 16 and plant.find_active_alarm("output", "monitor"))
    monitor.kill()
    monitor.wait()
    monitor = plant.spawn_monitor()
    broker.start()
    wait_until(lambda: len({(row["path"], row["start"]) for row in broker.get_bodies("m1/rows")}) == 16)
    events = list(dict.fromkeys((body["event"], body["id"] == first["id"]) for body in broker.get_bodies("m1/alarms")))
    assert events == [("raised", True), ("acknowledged", True), ("cleared", True), ("raised", False)]
    assert broker.get_bodies("m1/state")[-1]["state"] == "watching"

    monitor.kill()
    wait_until(lambda: broker.get_status() == ["offline"])
    assert "s3cret" not in "".join(plant.log)


def test_killed_monitor_keeps_published_rows_and_records_its_downtime(plant, start_stream, broker):
    port = find_free_port()
    plant.configure(f"http://127.0.0.1:{port}/sound", "every = 0.25", *broker.settings)
    start_stream(port)
    monitor = plant.spawn_monitor()
    wait_until(lambda: len(broker.get_bodies("m1/rows")) > 10)
    published = broker.get_bodies("m1/rows")
    wait_until(lambda: len(plant.store.list_rows("m1")) >= len(published), "the rows to be committed", 10)
    monitor.kill()
    monitor.wait()
    stored = plant.store.list_rows("m1")
    assert {row["end"] for row in published} <= {row["end"] for row in stored}
    assert datetime.fromisoformat(published[5]["time"]).timestamp() == pytest.approx(
        next(row["time"] for row in stored if row["start"] == published[5]["start"]), abs=0.002
    )
    plant.spawn_monitor()
    assert wait_until(lambda: plant.store.list_gaps("m1"))[-1]["reason"] == "the monitor was not running"


def test_alarm_is_delivered_despite_full_disk_and_blocked_webhook(plant):
    url, received, _ = plant.start_webhook()
    blocked_url, delayed, unblocked = plant.start_webhook()
    unblocked.clear()
    plant.configure("folder:incoming", "[notify]", f'urls = ["{blocked_url}", "{url}"]')
    monitor = plant.spawn_monitor()
    before = resource.prlimit(monitor.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(monitor.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    wait_until(lambda: any("store cannot be written" in message["message"] for message in received))
    plant.write_recording("incoming/a.wav", ("bearing", 10))
    wait_until(lambda: "m1: ALARM" in [message["title"] for message in received])
    assert delayed == []
    assert plant.find_active_alarm("detector") is None

    resource.prlimit(monitor.pid, resource.RLIMIT_FSIZE, before)
    unblocked.set()
    alarm = wait_until(lambda: plant.find_active_alarm("detector"))
    wait_until(lambda: plant.store.get_clip(alarm["id"]))
    wait_until(lambda: "m1: ALARM" in [message["title"] for message in delayed])
    assert "store" in wait_until(lambda: plant.store.list_gaps("m1"))[0]["reason"]


def test_monitor_notifies_systemd_watchdog(plant):
    directory = plant.enter_context(tempfile.TemporaryDirectory())
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        address = f"{directory}/notify"
        notify_socket.bind(address)
        notify_socket.settimeout(60)
        plant.environment["NOTIFY_SOCKET"] = address
        plant.configure("folder:incoming")
        plant.spawn_monitor()
        assert notify_socket.recv(100).split() == [b"READY=1", b"WATCHDOG=1"]
