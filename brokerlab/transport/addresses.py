"""Where a broker is and how to log in. An address prints as its hosts alone, and no error repeats one."""

import os
import re
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal
from urllib.parse import parse_qsl, quote, unquote, urlencode

from brokerlab.errors import InputError

Broker = Literal["kafka", "rabbitmq"]
BROKERS: tuple[Broker, ...] = ("kafka", "rabbitmq")
Server = Broker | Literal["valkey"]
TITLES: dict[Server, str] = {"kafka": "Kafka", "rabbitmq": "RabbitMQ", "valkey": "Valkey"}

_HOST = r"(?:[\w.-]+|\[[0-9A-Fa-f:.]+\])(?::\d{1,5})?"
_URL = re.compile(
    rf"(?:(?P<scheme>\w+)://)?(?:(?P<user>[^:/?]*)(?::(?P<password>[^/?]*))?@)?"
    rf"(?P<hosts>{_HOST}(?:\s*,\s*{_HOST})*)(?P<path>/[^?@]*)?(?:\?(?P<query>[^@]*))?"
)
_TLS_FILES = ("cacertfile", "certfile", "keyfile")


def variable(broker: Server) -> str:
    return f"BROKERLAB_{broker.upper()}"


def from_environment(broker: Server) -> str | None:
    return os.environ.get(variable(broker), "").strip() or None


def _decode(part: str | None) -> str:
    """A user name or password. One whose escapes give no text, such as `50%ff`, was not percent-encoded at all."""
    try:
        return unquote(part or "", errors="strict")
    except UnicodeDecodeError:
        return part or ""


def _encode(part: str | None) -> str:
    """Clients parse a URL again, and would stumble over a bracket, quoting the password in their error."""
    return quote(_decode(part), safe="", errors="replace")


def with_encoded_login(url: str) -> str:
    """The same URL, with its user name and password in a form that any client reads."""
    if not (found := re.match(r"(\w+://)([^:/?]*)(?::([^/?]*))?@", url)):
        return url
    password = "" if found[3] is None else f":{_encode(found[3])}"
    return f"{found[1]}{_encode(found[2])}{password}@{url[found.end() :]}"


def _split(url: str, broker: Broker, schemes: tuple[str | None, ...], form: str) -> re.Match[str]:
    found = _URL.fullmatch(url.strip())
    if not found or (found["scheme"] and found["scheme"].lower()) not in schemes:
        raise InputError(
            f"the {TITLES[broker]} address must look like {form}, "
            "with any @, / or ? in a user, password or setting percent-encoded"
        )
    return found


@dataclass(frozen=True)
class KafkaAddress:
    hosts: str
    settings: Mapping[str, Any] = field(repr=False)

    def __str__(self) -> str:
        return f"Kafka at {self.hosts}"

    @classmethod
    def parse(cls, address: str, settings: Mapping[str, Any] | None = None) -> "KafkaAddress":
        form = "HOST:PORT[,HOST:PORT...] or kafka[s]://[USER:PASSWORD@]HOST:PORT[?SETTING=VALUE]"
        url = _split(address, "kafka", (None, "kafka", "kafkas"), form)
        tls = (url["scheme"] or "").lower() == "kafkas"
        hosts = re.sub(r"\s", "", url["hosts"])
        config: dict[str, Any] = {"bootstrap.servers": hosts}
        if url["user"]:
            config |= {
                "security.protocol": "sasl_ssl" if tls else "sasl_plaintext",
                "sasl.mechanism": "SCRAM-SHA-512",
                "sasl.username": _decode(url["user"]),
                "sasl.password": _decode(url["password"]),
            }
        elif tls:
            config["security.protocol"] = "ssl"
        given = dict(parse_qsl(url["query"] or "")) | dict(settings or {})
        if "sasl.mechanisms" in given:  # the client's other spelling
            config.pop("sasl.mechanism", None)
        return cls(hosts, config | given)


@dataclass(frozen=True)
class AmqpAddress:
    hosts: tuple[str, ...]
    urls: tuple[str, ...] = field(repr=False)
    """One for each host, in the form that pika reads."""
    tls_files: Mapping[str, str] = field(repr=False)

    def __str__(self) -> str:
        return f"RabbitMQ at {','.join(self.hosts)}"

    @classmethod
    def parse(cls, address: str, settings: Mapping[str, Any] | None = None) -> "AmqpAddress":
        form = "amqp[s]://[USER:PASSWORD@]HOST:PORT[/VHOST][?SETTING=VALUE]"
        hosts, urls = [], []
        tls_files: dict[str, str] = {}
        for part in re.split(r"\s*,\s*(?=amqps?://)", address):
            url = _split(part, "rabbitmq", ("amqp", "amqps"), form)
            scheme = url["scheme"].lower()
            query = {"heartbeat": "10"} | dict(parse_qsl(url["query"] or "")) | dict(settings or {})
            tls_files |= {name: str(query.pop(name)) for name in _TLS_FILES if name in query}
            if tls_files and scheme != "amqps":
                raise InputError("the RabbitMQ address names a certificate, so it must start with amqps://")
            login = f"{_encode(url['user'])}:{_encode(url['password'])}@" if url["user"] else ""
            for host in re.split(r"\s*,\s*", url["hosts"]):
                hosts.append(host)
                urls.append(f"{scheme}://{login}{host}{url['path'] or '/'}?{urlencode(query)}")
        return cls(tuple(hosts), tuple(urls), tls_files)

    def tls_context(self) -> ssl.SSLContext:
        """Verifies the certificate and the host name."""
        files = self.tls_files
        try:
            context = ssl.create_default_context(cafile=files.get("cacertfile"))
            if "certfile" in files:
                context.load_cert_chain(files["certfile"], files.get("keyfile"))
        except OSError as error:
            raise InputError(f"cannot load {' or '.join(files.values())}: {error}") from None
        return context
