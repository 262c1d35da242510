"""Options and output that the commands share."""

import base64
import json
import sys
from datetime import date, time
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from brokerlab.brokers import lookup
from brokerlab.errors import InputError, Unreachable
from brokerlab.lanes.catalogue import LANES, promises_of
from brokerlab.lanes.topic import Topic, check_name
from brokerlab.reports.progress import to_stderr
from brokerlab.schemas.avro import AvroCodec
from brokerlab.schemas.codecs import BytesCodec, Codec, JsonCodec
from brokerlab.schemas.orders import order_codec
from brokerlab.transport.addresses import TITLES

Json = Annotated[bool, Option("--json", help="Print JSON.")]
Kafka = Annotated[str | None, Option(metavar="ADDRESS", help="Your own Kafka. Default: $BROKERLAB_KAFKA.")]
RabbitMQ = Annotated[str | None, Option(metavar="URL", help="Your own RabbitMQ. Default: $BROKERLAB_RABBITMQ.")]
LaneName = Annotated[str, Option("--lane", metavar="LANE", help=f"One of {', '.join(LANES)}.")]
TopicName = Annotated[str, Option("--topic", metavar="TOPIC")]
GroupName = Annotated[str, Option("--group", metavar="GROUP")]
Events = Annotated[Path | None, Option(metavar="FILE", help="Send this CSV, TSV, JSON or Avro file's events.")]
Key = Annotated[str | None, Option(metavar="COLUMN", help="Its column, or dotted path, that holds the key.")]
Encoding = Annotated[str, Option(metavar="NAME", help="The file's text encoding.")]
HandlerSpec = Annotated[str | None, Option("--handler", metavar="MODULE:FUNCTION", help="Your function, as the work.")]
Format = Annotated[str, Option("--format", metavar="avro|json|bytes", help="How values are encoded.")]
Schemas = Annotated[
    list[Path] | None,
    Option("--schema", metavar="FILE", help="Your .avsc file. Repeat it for other versions to read."),
]
Suffix = Annotated[str, Option("--dlt-suffix", metavar="SUFFIX", help="Ends the name of Kafka's dead-letter topic.")]


say = to_stderr


def _jsonable(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    return value.isoformat() if isinstance(value, date | time) else str(value)


def print_json(value: Any, indent: int | None = None) -> None:
    """One write, so that the lines of handlers that run at once do not mix."""
    sys.stdout.write(json.dumps(value, indent=indent, default=_jsonable) + "\n")
    sys.stdout.flush()


def codec_for(form: str, schemas: list[Path] | None) -> Codec:
    if form == "avro":
        return AvroCodec(schemas[0], versions=schemas[1:]) if schemas else order_codec()
    if form not in ("json", "bytes"):
        raise InputError(f"unknown --format {form!r}: choose from avro, json, bytes")
    if schemas:
        raise InputError(f"--schema is for Avro, not --format {form}")
    return JsonCodec() if form == "json" else BytesCodec()


def open_topic(name: str, lane: str, kafka: str | None, rabbitmq: str | None, **options: Any) -> Topic:
    broker = promises_of(lane).broker
    check_name(name, "topic", 140)
    endpoint = lookup.find(broker, kafka if broker == "kafka" else rabbitmq)
    if endpoint is None:
        raise Unreachable(f"no {TITLES[broker]} is running: run `brokerlab up`, or give --{broker}")
    return Topic(name, lane, kafka=endpoint.address, rabbitmq=endpoint.address, **options)
