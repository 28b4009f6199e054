"""Messages reach real mail servers and brokers once and in order, whatever those refuse."""

import email.policy
import json
import select
import socket
import socketserver
from contextlib import ExitStack

import pytest
import requests
from aiosmtpd.controller import Controller
from plant import find_free_port, wait_until
from servers import Mosquitto, run_jobs, serve_tcp

from machinear.monitor.config import MqttConfig
from machinear.monitor.outputs.mqtt import MqttOutput
from machinear.monitor.outputs.notify import create_notifiers
from machinear.monitor.store.writer import StoreWriter

pytestmark = pytest.mark.server


def make_alarm(sensor, cleared=None):
    times = {"began": 1e9, "raised": 1e9 + 8, "cleared": cleared, "acknowledged": None, "shelved_until": None}
    return {"id": sensor, "sensor": sensor, "rule": "r", "message": "a tone", "replay": False, "verdict": None} | times


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def writer(tmp_path, stack):
    def flush_store(stop):
        while not stop.wait(0.02):
            writer.flush()

    writer = StoreWriter(tmp_path / "store")
    stack.callback(writer.close)
    stack.enter_context(run_jobs(flush_store))
    return writer


@pytest.fixture
def start_outputs(writer, stack):
    def start_outputs(*outputs):
        for output in outputs:
            output.attach_store(writer)
        stack.enter_context(run_jobs(*(output.run for output in outputs)))
        return outputs

    return start_outputs


class Mailbox:
    def __init__(self):
        self.refused = set()
        self.received = {}
        self.port = find_free_port()

    def make_url(self, recipients):
        return f"mailto://127.0.0.1:{self.port}?from=monitor@plant.example&{recipients}"

    async def handle_RCPT(self, _server, _session, envelope, address, _options):
        if address in self.refused:
            return "550 No such user"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, _server, _session, envelope):
        subject = str(email.message_from_bytes(envelope.content, policy=email.policy.default)["Subject"])
        if subject in self.refused:
            return "554 Content refused"
        for address in envelope.rcpt_tos:
            self.received.setdefault(address.partition("@")[0], []).append(subject)
        return "250 OK"


@pytest.fixture
def mail(stack):
    mailbox = Mailbox()
    server = Controller(mailbox, "127.0.0.1", mailbox.port, server_hostname="mail.plant.example", ready_timeout=60)
    server.start()
    stack.callback(server.stop)
    return mailbox


@pytest.mark.parametrize("field", ["to", "cc", "bcc"])
def test_rejected_recipient_blocks_no_other_and_is_retried(mail, start_outputs, field):
    mail.refused = {"gone@plant.example"}
    others = "to=a@plant.example,b@plant.example"
    outputs = start_outputs(
        *create_notifiers([mail.make_url(f"{others}{',' if field == 'to' else f'&{field}='}gone@plant.example")])
    )
    for event, alarm in [("raised", make_alarm("m1")), ("cleared", make_alarm("m1", 1e9 + 60))]:
        for output in outputs:
            output.publish_alarm(event, alarm, True)
    expected = ["m1: ALARM", "m1: cleared"]

    wait_until(lambda: mail.received == {"a": expected, "b": expected} and outputs[2].problem)
    assert [output.problem for output in outputs[:2]] == ["", ""]
    assert "recipient 3 of notify.urls[1]" in outputs[2].problem
    mail.refused = set()
    wait_until(lambda: all(output.outbox.is_empty and not output.problem for output in outputs))
    assert mail.received == {"a": expected, "b": expected, "gone": expected}


def test_refused_message_blocks_only_its_alarm(mail, start_outputs):
    mail.refused = {"m1: ALARM"}
    [output] = start_outputs(*create_notifiers([mail.make_url("to=a@plant.example")]))
    output.publish_alarm("raised", make_alarm("m1"), True)
    output.publish_alarm("cleared", make_alarm("m1", 1e9 + 60), True)
    output.publish_alarm("raised", make_alarm("m2"), True)

    wait_until(lambda: mail.received == {"a": ["m2: ALARM"]})
    mail.refused = set()
    wait_until(lambda: output.outbox.is_empty)
    assert mail.received == {"a": ["m2: ALARM", "m1: ALARM", "m1: cleared"]}


def test_message_queued_for_a_whole_url_reaches_each_recipient(mail, writer, start_outputs):
    writer.enqueue_message(
        f"{1:020}-notify-1", "notify-1", True, {"title": "m1: ALARM", "body": "x", "notify_type": "failure"}
    )
    writer.wait_until_flushed(60)
    outputs = create_notifiers([mail.make_url("to=a@plant.example,b@plant.example")])
    start_outputs(*outputs)
    wait_until(
        lambda: mail.received == {"a": ["m1: ALARM"], "b": ["m1: ALARM"]} and not writer.query("SELECT * FROM outbox")
    )


@pytest.mark.parametrize(
    ("edited", "expected_recipients"),
    [(["a", "b"], []), (["b"], []), (["corrected", "a", "b"], ["corrected"]), (["a", "b", "typo"], ["typo"])],
    ids=["removed", "two removed", "corrected", "moved"],
)
def test_queued_message_follows_its_recipient_or_the_replacement(
    mail, writer, start_outputs, edited, expected_recipients
):
    def create_for_names(names):
        return create_notifiers([mail.make_url(f"to={','.join(f'{name}@plant.example' for name in names)}")])

    first = create_for_names(["typo", "a", "b"])[0]
    first.attach_store(writer)
    first.publish_alarm("raised", make_alarm("m1"), True)
    writer.wait_until_flushed(60)

    outputs = start_outputs(*create_for_names(edited))

    wait_until(lambda: all(output.outbox.is_empty for output in outputs))
    assert mail.received == {name: ["m1: ALARM"] for name in expected_recipients}


@pytest.mark.parametrize(
    ("url", "count"),
    [
        ("tgram://123456789:abcdefg_hijklmnop/1234/5678", 2),
        ("ntfy://127.0.0.1/a/b/c?mode=private", 3),
        ("mailto://me:secret@plant.example?bcc=boss@plant.example", 2),
        ("json://127.0.0.1/a/b", 1),
    ],
    ids=["Telegram", "ntfy", "mail with bcc", "webhook"],
)
def test_url_with_several_recipients_is_split(url, count):
    assert len({output.name for output in create_notifiers([url])}) == count


@pytest.fixture
def broker(program, tmp_path, stack):
    return stack.enter_context(Mosquitto(program, tmp_path))


def get_fields(received, topic, key):
    return [json.loads(payload)[key] for name, payload in received if name == f"machinear/{topic}"]


def test_broker_gets_only_the_latest_state_after_an_outage(broker, start_outputs):
    [output] = start_outputs(MqttOutput(MqttConfig(url=broker.url, timeout=2), "a"))
    wait_until(lambda: not output.problem)
    broker.freeze()
    output.publish_state({"name": "m1", "state": "watching", "detail": "", "models": []})
    output.publish_alarm("raised", make_alarm("m1"), True)
    wait_until(lambda: output.problem)
    output.publish_state({"name": "m1", "state": "deaf", "detail": "", "models": []})
    broker.kill()
    broker.start()

    wait_until(lambda: not output.problem and output.outbox.is_empty)
    _, received = broker.connect_admin()
    wait_until(lambda: len(received) == 2)
    assert get_fields(received, "m1/state", "state") == ["deaf"]
    assert ("machinear/status", b"online") in received


def test_denied_topic_is_reported_and_queued_and_blocks_no_other(broker, start_outputs, writer):
    broker.allow_topics("machinear/status", "machinear/m2/#")
    _, received = broker.connect_admin()
    [output] = start_outputs(MqttOutput(MqttConfig(url=broker.url), "a"))
    for sensor in ("m1", "m2"):
        output.publish_state({"name": sensor, "state": "watching", "detail": "", "models": []})
        output.publish_alarm("raised", make_alarm(sensor), True)
        output.publish_alarm("cleared", make_alarm(sensor, 1e9 + 60), True)
        for second in range(150):
            output.publish_row({"sensor": sensor, "model": "m", "label": "a", "start": second})

    wait_until(lambda: len(get_fields(received, "m2/rows", "start")) == 150)
    wait_until(
        lambda: output.problem == "the MQTT broker denies the topic machinear/m1/alarms and 2 more: Not authorized"
    )
    wait_until(lambda: len(writer.query("SELECT * FROM outbox")) == 152)
    broker.allow_topics("#")
    wait_until(lambda: not output.problem and not writer.query("SELECT * FROM outbox"))
    wait_until(lambda: len(set(get_fields(received, "m1/rows", "start"))) == 150)
    assert (
        get_fields(received, "m1/alarms", "event")
        == get_fields(received, "m2/alarms", "event")
        == ["raised", "cleared"]
    )
    assert get_fields(received, "m1/state", "state") == ["watching"]
    assert get_fields(received, "m2/rows", "start") == list(range(150))


@pytest.mark.parametrize("refusal", [b"\x20\x02\x00\x01", b""], ids=["CONNACK", "disconnect"])
def test_connection_falls_back_to_mqtt_3_1_1(broker, start_outputs, stack, refusal):
    class LegacyProxy(socketserver.BaseRequestHandler):
        def handle(self):
            connect_packet = self.request.recv(4096)
            if b"MQTT\x04" not in connect_packet:
                return self.request.sendall(refusal)
            with socket.create_connection(("127.0.0.1", broker.port)) as upstream:
                upstream.sendall(connect_packet)
                other = {upstream: self.request, self.request: upstream}
                while True:
                    source = select.select(list(other), [], [])[0][0]
                    data = source.recv(4096)
                    if not data:
                        return None
                    other[source].sendall(data)

    proxy_port = stack.enter_context(serve_tcp(LegacyProxy))
    _, received = broker.connect_admin()
    [output] = start_outputs(MqttOutput(MqttConfig(url=f"mqtt://127.0.0.1:{proxy_port}"), "a"))
    output.publish_alarm("raised", make_alarm("m1"), True)
    wait_until(
        lambda: (
            get_fields(received, "m1/alarms", "event") == ["raised"] and output.outbox.is_empty and not output.problem
        )
    )


@pytest.mark.parametrize(
    ("url", "key_field", "action_field", "resolve_action"),
    [
        ("pagerduty://routing@apikey", "dedup_key", "event_action", "resolve"),
        ("pagerduty://routing@apikey?dedup=plant", "dedup_key", "event_action", "resolve"),
        ("splunk://routing@apikey", "entity_id", "message_type", "RECOVERY"),
        ("signl4://secret", "X-S4-ExternalID", "X-S4-Status", "resolved"),
        ("pagertree://int_abcdefgh", "id", "event_type", "resolve"),
        ("ilert://apikey", "alertKey", "eventType", "RESOLVE"),
    ],
    ids=["PagerDuty", "PagerDuty with a key", "Splunk On-Call", "SIGNL4", "PagerTree", "ilert"],
)
def test_cleared_alarm_resolves_only_its_incident(
    start_outputs, monkeypatch, url, key_field, action_field, resolve_action
):
    payloads = []

    def record_request(_session, request, **_options):  # These services have fixed hosts, so nothing is sent.
        payloads.append(json.loads(request.body))
        response = requests.Response()
        response.status_code = 200
        return response

    monkeypatch.setattr(requests.Session, "send", record_request)
    monkeypatch.setattr("apprise.NotifyBase.throttle", lambda *_, **__: None)
    [output] = start_outputs(*create_notifiers([url]))
    output.publish_alarm("raised", make_alarm("m1"), True)
    output.publish_alarm("raised", make_alarm("m2"), True)
    output.publish_alarm("cleared", make_alarm("m1", 1e9 + 60), True)
    wait_until(lambda: output.outbox.is_empty)

    first, second, cleared = payloads
    assert first[key_field] == cleared[key_field] != second[key_field]
    assert [payload.get(action_field) == resolve_action for payload in payloads] == [False, False, True]


def test_mqtt_retains_cycle_counts_and_regressor_values(broker, start_outputs):
    _, received = broker.connect_admin()
    [output] = start_outputs(MqttOutput(MqttConfig(url=broker.url, rows=False), "a"))
    models = [{"name": "arm", "kind": "cycle"}, {"name": "feed", "kind": "regressor"}]
    output.publish_state({"name": "m1", "area": "Hall 1", "state": "watching", "detail": "", "models": models})
    output.publish_row({"sensor": "m1", "model": "arm", "program": 1, "label": "anomalous", "start": 0, "end": 5})
    output.publish_row({"sensor": "m1", "model": "arm", "program": 1, "label": "normal", "start": 5, "end": 9.5})
    output.publish_row({"sensor": "m1", "model": "feed", "label": "", "value": 100.0, "low": 95.0, "high": 106.0})

    wait_until(lambda: {"value": 100, "low": 95, "high": 106} in get_fields(received, "m1/values", "feed"))
    assert get_fields(received, "m1/values", "arm")[-1] == {"duration_s": 4.5, "count": 2, "anomalous_count": 1}
    assert get_fields(received, "m1/state", "area") == ["Hall 1"]
