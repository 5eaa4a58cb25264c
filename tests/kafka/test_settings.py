"""Kafka's settings: what is translated and refused, and each way of logging in to a real broker."""

import base64
import contextlib
import json
import os
import pickle
import subprocess
import sys
import time
import traceback
import uuid
from urllib.parse import parse_qs, urlsplit

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition

from cluster.kafka import new_identity
from dedup_transforms.kafka.client import preflight as preflight_module
from dedup_transforms.kafka.client.preflight import Preflight
from dedup_transforms.kafka.client.properties import NotOnThisMachine, read_properties
from dedup_transforms.kafka.client.settings import ClientSettings

SERVERS = "127.0.0.1:1"
SECRET = "hunter2"
MODULE = "org.apache.kafka.common.security.scram.ScramLoginModule required"
OAUTH = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "OAUTHBEARER"}
MSK = {
    "security.protocol": "SASL_PLAINTEXT",
    "sasl.mechanism": "AWS_MSK_IAM",
    "sasl.jaas.config": "software.amazon.msk.auth.iam.IAMLoginModule required;",
    "sasl.client.callback.handler.class": "software.amazon.msk.auth.iam.IAMClientCallbackHandler",
}


def jaas(password):
    return f'{MODULE} username="dedup" password="{password}";'


def sasl(password, mechanism="PLAIN", protocol="SASL_PLAINTEXT"):
    return {"security.protocol": protocol, "sasl.mechanism": mechanism, "sasl.jaas.config": jaas(password)}


def refusal(kind, call, *arguments):
    """The error's one line, once it is clear that a log of it would hold no secret."""
    with pytest.raises(kind) as raised:
        call(*arguments)
    assert SECRET not in "".join(traceback.format_exception(raised.value))
    (line,) = str(raised.value).splitlines()
    return line


def test_each_kind_of_client_gets_its_own_settings_and_warns_of_none(capfd):
    config = {
        "bootstrap.servers": "overridden:1",
        "client.id": "payments ",
        "group.id": "lag",
        "fetch.max.wait.ms": 50,
        "max.partition.fetch.bytes": "2000000",
        "check.crcs": True,
        "linger.ms": "20",
        "max.request.size": "64000000",
        "buffer.memory": "33554432",
        "request.timeout.ms": "9000",
        "send.buffer.bytes": "-1",
        "receive.buffer.bytes": "65536",
        "acks": "ALL",
        "isolation.level": "read_committed",
        "config.providers": "file",
        "config.providers.file.class": "org.apache.kafka.common.config.provider.FileConfigProvider",
    }
    settings = ClientSettings(SERVERS, config)
    common = {"bootstrap.servers": SERVERS, "client.id": "payments", "socket.receive.buffer.bytes": "65536"}
    assert settings.admin() == common
    assert settings.consumer() == common | {
        "group.id": "lag",
        "fetch.wait.max.ms": "50",
        "max.partition.fetch.bytes": "2000000",
    }
    assert settings.producer() == common | {
        "linger.ms": "20",
        "message.max.bytes": "64000000",
        "queue.buffering.max.kbytes": "32768",
        "request.timeout.ms": "9000",
    }
    assert settings.group_id == "lag"
    assert ClientSettings(SERVERS).group_id is None
    Consumer(settings.consumer() | {"bootstrap.servers": ""}).close()
    Producer(settings.producer() | {"bootstrap.servers": ""})
    assert "will be ignored" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "password"),
    [
        ('username="dedup" password="a b;c=d";', "a b;c=d"),
        ("password='it\"s'\n  username = 'dedup' ;", 'it"s'),
        (r'username="dedup" password="a\"b\\";', 'a"b\\'),
        ('username=dedup password="username=x $y";', "username=x $y"),
    ],
)
def test_a_login_is_read_as_java_reads_it(options, password):
    made = ClientSettings(SERVERS, {"sasl.jaas.config": f"{MODULE} {options}"}).admin()
    assert (made["sasl.username"], made["sasl.password"]) == ("dedup", password)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"sasl.pasword": SECRET}, "'sasl.pasword' is not librdkafka's"),
        ({"sasl.pasword": "${env:X}"}, "'sasl.pasword' is not librdkafka's"),
        ({"interceptor.classes": SECRET}, "'interceptor.classes' is not"),
        ({"ssl.truststore.password": SECRET}, "'ssl.truststore.password' is not"),
        ({"error_cb": SECRET}, "'error_cb' is not"),
        ({"default.topic.config": {"acks": 0}}, "'default.topic.config' must be text"),
        ({"default.topic.config": SECRET}, "'default.topic.config' is not"),
        ({"security.protocol": SECRET}, "'security.protocol' has a value"),
        ({"fetch.max.wait.ms": SECRET}, "'fetch.max.wait.ms' has a value"),
        ({"buffer.memory": SECRET}, "'buffer.memory' must be a number"),
        ({"ssl.truststore.location": SECRET}, "'ssl.truststore.type' must be PEM"),
        ({"ssl.keystore.type": "JKS"}, "'ssl.keystore.type' must be PEM or PKCS12"),
        ({"sasl.jaas.config": f'Krb5LoginModule required keyTab="{SECRET}";'}, "for PLAIN or SCRAM"),
        ({"sasl.jaas.config": jaas(SECRET), "sasl.password": SECRET}, "sets what 'sasl.jaas.config' sets"),
        ({"sasl.password": f"${{vault:{SECRET}:key}}"}, "'sasl.password' may refer only to"),
        ({"sasl.password": f"${{file:{SECRET}}}"}, "'sasl.password' may refer only to"),
        ({"isolation.level": "read_uncommitted"}, "'isolation.level' is one that the guarantee"),
        ({"enable.auto.commit": True}, "'enable.auto.commit' is one that"),
        ({"auto.offset.reset": "latest"}, "'auto.offset.reset' is one that"),
        ({"transactional.id": SECRET}, "'transactional.id' is one that"),
        ({"enable.idempotence": "false"}, "'enable.idempotence' is one that"),
        ({"enable.partition.eof": "false"}, "'enable.partition.eof' is one that"),
        ({"acks": "${env:ACKS}"}, "'acks' is one that"),
        ({"topic.request.required.acks": "1"}, "'topic.request.required.acks' is one that"),
        ({"oauth_cb": print}, "'oauth_cb' needs sasl.mechanism=OAUTHBEARER"),
        (OAUTH | {"oauth_cb": SECRET}, "'oauth_cb' must be a function"),
        (MSK | {"sasl.jaas.config": f'IAMLoginModule required awsRoleArn="{SECRET}";'}, "with AWS_PROFILE"),
        ({"retries": "0"}, "`retries` must be"),
        ({"max.in.flight.requests.per.connection": "6"}, "`max.in.flight` must be"),
        ({"delivery.timeout.ms": "120000"}, "`transaction.timeout.ms`"),
        ({"partition.assignment.strategy": SECRET}, "partition.assignment.strategy"),
    ],
)
def test_a_setting_is_refused_by_name(config, cause):
    assert cause in refusal(ValueError, ClientSettings, SERVERS, config)


@pytest.mark.parametrize(
    "config",
    [
        {"sasl.password": "${env:KAFKA_SECRET}"},
        {"sasl.jaas.config": jaas("${env:KAFKA_SECRET}")},
        {"sasl.jaas.config": jaas("${file:FOLDER/secrets:password}")},
        {"sasl.jaas.config": jaas("${directory:FOLDER:password}")},
        {"sasl.jaas.config": "${env:KAFKA_LOGIN}"},
    ],
)
def test_a_secret_is_read_only_when_a_client_is_made(config, tmp_path, monkeypatch):
    config = {name: value.replace("FOLDER", str(tmp_path)) for name, value in config.items()}
    settings = ClientSettings(SERVERS, config)
    assert f"'{next(iter(config))}' needs" in refusal(NotOnThisMachine, settings.producer)

    for secret in (SECRET, SECRET + "${env:HOME}"):
        monkeypatch.setenv("KAFKA_SECRET", secret)
        monkeypatch.setenv("KAFKA_LOGIN", jaas(secret))
        (tmp_path / "secrets").write_text(f"password={secret}\n")
        (tmp_path / "password").write_text(f"{secret}\n")
        assert settings.consumer()["sasl.password"] == secret
        stored = pickle.dumps(settings)
        assert SECRET.encode() not in stored
        assert pickle.loads(stored).admin()["sasl.password"] == secret


def test_a_secret_is_in_no_repr_and_no_later_error(tmp_path, monkeypatch):
    assert SECRET not in repr(ClientSettings(SERVERS, sasl(SECRET)))
    monkeypatch.setenv("KAFKA_SECRET", SECRET)
    misplaced = ClientSettings(SERVERS, {"security.protocol": "${env:KAFKA_SECRET}"})
    assert "'security.protocol' has a value" in refusal(ValueError, misplaced.admin)
    (tmp_path / "binary").write_bytes(SECRET.encode() + b"\xff")
    unreadable = ClientSettings(SERVERS, {"sasl.password": f"${{directory:{tmp_path}:binary}}"})
    assert "needs the file 'binary'" in refusal(NotOnThisMachine, unreadable.admin)


def test_the_check_imports_no_beam():
    code = "import sys, dedup_transforms.kafka.client.preflight; sys.exit('apache_beam' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def topic(kafka):
    name = f"settings-{uuid.uuid4().hex[:8]}"
    kafka.create_topics({name: 1}, {"message.timestamp.type": "LogAppendTime"})
    return name


@pytest.fixture
def tls(kafka):
    return {
        "security.protocol": "SSL",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": str(kafka.identity.certificate),
    }


def round_trip(address, config, topic):
    """What a consumer reads after a transaction, with all three kinds of client on these settings."""
    settings = ClientSettings(address, config)
    preflight = Preflight(settings)
    preflight.require([topic])
    assert preflight.checked
    producer = Producer(settings.producer() | {"transactional.id": topic})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, b"paid")
    producer.commit_transaction(60)
    with contextlib.closing(Consumer(settings.consumer() | {"group.id": topic})) as consumer:
        consumer.assign([TopicPartition(topic, 0, 0)])
        return consumer.poll(60).value()


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_sasl(kafka, topic, mechanism, monkeypatch):
    monkeypatch.setenv("KAFKA_SECRET", kafka.password)
    assert round_trip(kafka.sasl_address, sasl("${env:KAFKA_SECRET}", mechanism), topic) == b"paid"


def test_sasl_over_tls_in_librdkafkas_words(kafka, topic):
    config = {
        "security.protocol": "sasl_ssl",
        "ssl.ca.location": str(kafka.identity.certificate),
        "sasl.mechanisms": "SCRAM-SHA-512",
        "sasl.username": "dedup",
        "sasl.password": kafka.password,
    }
    assert round_trip(kafka.sasl_tls_address, config, topic) == b"paid"


def unsigned_token(seconds):
    now = time.time()
    parts = {"alg": "none"}, {"sub": "dedup", "iat": now - 1, "exp": now + int(seconds)}
    encoded = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in parts)
    return ".".join([*encoded, ""]), parts[1]["exp"]


def test_a_token_from_a_function(kafka, topic):
    assert (
        round_trip(kafka.sasl_address, OAUTH | {"oauth_cb": lambda _: unsigned_token(600)}, topic) == b"paid"
    )


def test_a_function_that_gives_no_token_is_named_with_its_error(kafka, caplog):
    assert not Preflight(ClientSettings(kafka.sasl_address, OAUTH | {"oauth_cb": unsigned_token})).checked
    assert "no token can be had here (TypeError: " in caplog.text


@pytest.fixture
def aws(monkeypatch, tmp_path):
    """With dummy keys, and nowhere else to look."""
    pytest.importorskip("aws_msk_iam_sasl_signer")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    return monkeypatch


@pytest.mark.parametrize(
    ("servers", "region"),
    [
        ("b-1.pay.abc123.c2.kafka.eu-west-1.amazonaws.com:9098", "eu-west-1"),
        ("boot-abc.c1.kafka-serverless.us-east-2.amazonaws.com:9098", "us-east-2"),
        (SERVERS, "ap-south-1"),
    ],
)
def test_msk_s_token_is_signed_for_the_brokers_region(aws, servers, region):
    """No client is made, so none of these servers is asked."""
    aws.setenv("AWS_REGION", "ap-south-1")
    stored = pickle.dumps(ClientSettings(servers, MSK))
    made = pickle.loads(stored).producer()
    assert SECRET.encode() not in stored
    assert made.keys() == {"bootstrap.servers", "security.protocol", "sasl.mechanism", "oauth_cb"}
    assert made["sasl.mechanism"] == "OAUTHBEARER"
    token, expiry = made["oauth_cb"](None)
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(token + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].split("/")[::2] == ["dummy", region, "aws4_request"]
    assert 0 < expiry - time.time() <= 900


def test_msk_s_login_says_what_it_lacks_and_reaches_the_broker(aws, kafka, complaint):
    tokens = ClientSettings(kafka.sasl_address, MSK).tokens
    assert "set AWS_REGION" in refusal(NotOnThisMachine, tokens, None)
    aws.setenv("AWS_REGION", "eu-west-1")
    assert "refused the login" in complaint(kafka.sasl_address, MSK)  # it takes only its own tokens
    aws.delenv("AWS_ACCESS_KEY_ID")
    assert "credentials were not found" in refusal(NotOnThisMachine, tokens, None)


def test_tls(kafka, topic, tls):
    assert round_trip(kafka.tls_address, tls, topic) == b"paid"


@pytest.mark.parametrize(
    ("store", "convert"),
    [("PEM", "pkcs8 -topk8 -in {key}"), ("PKCS12", "pkcs12 -export -inkey {key} -in {certificate}")],
)
def test_tls_with_an_encrypted_key_store(kafka, topic, tls, tmp_path, store, convert):
    client = kafka.client_identity
    command = ["openssl", *convert.format(**client._asdict()).split(), "-passout", f"pass:{SECRET}"]
    content = subprocess.run(command, check=True, capture_output=True).stdout
    (tmp_path / "store").write_bytes(content + client.certificate.read_bytes() * (store == "PEM"))
    password = "ssl.key.password" if store == "PEM" else "ssl.keystore.password"
    config = tls | {"ssl.keystore.type": store, "ssl.keystore.location": str(tmp_path / "store")}
    assert round_trip(kafka.mutual_tls_address, config | {password: SECRET}, topic) == b"paid"
    wrong = ClientSettings(kafka.mutual_tls_address, config | {password: SECRET * 2})
    assert "can't start with these settings" in refusal(ValueError, Preflight, wrong)


def test_tls_with_certificates_in_the_properties_file(kafka, topic, tmp_path):
    def continued(*files):
        return " \\\n  ".join(line for file in files for line in file.read_text().splitlines())

    client = kafka.client_identity
    (tmp_path / "client.properties").write_text(
        "security.protocol=SSL\nssl.truststore.type=PEM\nssl.keystore.type=PEM\n"
        f"ssl.truststore.certificates={continued(client.certificate, kafka.identity.certificate)}\n"
        f"ssl.keystore.certificate.chain={continued(client.certificate)}\n"
        f"ssl.keystore.key=${{directory:{client.key.parent}:{client.key.name}}}\n"
    )
    config = read_properties(tmp_path / "client.properties")
    assert round_trip(kafka.mutual_tls_address, config, topic) == b"paid"


@pytest.fixture
def complaint(monkeypatch):
    def check(address, config):
        with monkeypatch.context() as patch:
            patch.setattr(preflight_module, "TIMEOUT_SECONDS", 2)
            return refusal(ConnectionError, Preflight, ClientSettings(address, config))

    return check


def test_the_brokers_name_is_verified_unless_that_is_turned_off(kafka, topic, tls, complaint):
    other_name = kafka.tls_address.replace("127.0.0.1", "localhost")
    config = tls | {"broker.address.family": "v4"}
    assert "is for another host" in complaint(other_name, config)
    assert round_trip(other_name, config | {"ssl.endpoint.identification.algorithm": ""}, topic) == b"paid"


def test_a_wrong_password_gets_one_line(kafka, complaint):
    line = complaint(kafka.sasl_address, sasl(SECRET, "SCRAM-SHA-256"))
    assert line == f"Kafka at {kafka.sasl_address} refused the login"


def test_an_untrusted_broker_gets_one_line(kafka, tls, complaint):
    config = tls | {"ssl.truststore.location": str(kafka.client_identity.certificate)}
    assert "is not trusted" in complaint(kafka.tls_address, config)


def test_a_missing_or_untrusted_client_certificate_gets_one_line(kafka, tls, complaint, tmp_path):
    stranger = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(new_identity(tmp_path, "client").key_store),
    }
    for config in (tls, tls | stranger):
        assert "wants a client certificate" in complaint(kafka.mutual_tls_address, config)


def test_the_wrong_protocol_gets_one_line(kafka, tls, complaint):
    assert "check the port and security.protocol" in complaint(kafka.address, tls)
    assert "check the port and security.protocol" in complaint(kafka.sasl_address, {})


@pytest.mark.parametrize(
    "config",
    [sasl("${env:ONLY_ON_WORKERS}"), {"security.protocol": "SSL", "ssl.ca.location": "/only/on/workers"}],
)
def test_what_only_the_workers_have_gets_a_warning(kafka, config, caplog):
    preflight = Preflight(ClientSettings(kafka.sasl_address, config))
    assert not preflight.checked
    assert "can't be read here. The workers must have it" in caplog.text


def test_a_missing_topic_gets_one_line(kafka, topic):
    preflight = Preflight(ClientSettings(kafka.sasl_address, sasl(kafka.password)))
    assert "has no topic 'absent'" in refusal(ValueError, preflight.require, [topic, "absent"])
