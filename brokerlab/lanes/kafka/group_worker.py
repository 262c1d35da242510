"""The program that `GroupProcess` runs. It reads one JSON request a line, and prints one answer for each.

It imports nothing of brokerlab, so that it starts quickly.
"""

import json
import sys
from typing import Any

from confluent_kafka import KafkaException
from confluent_kafka.admin import AdminClient


def _outcome(future: Any) -> dict[str, Any]:
    try:
        members = getattr(future.result(), "members", ())
    except KafkaException as failure:
        return {"code": failure.args[0].code(), "reason": failure.args[0].str()}
    held = (member.assignment.topic_partitions for member in members)
    return {"members": [[(each.topic, each.partition) for each in partitions] for partitions in held]}


def main() -> None:
    client: Any = None
    token: list[Any] = []
    for line in sys.stdin:
        request = json.loads(line)
        token[:] = request["token"] or ()
        if client is None:
            oauth = {"oauth_cb": lambda _: tuple(token)} if token else {}
            client = AdminClient(request["settings"] | oauth)
        client.poll(0)
        futures = getattr(client, request["call"])([request["group_id"]], request_timeout=request["seconds"])
        print(json.dumps(_outcome(futures[request["group_id"]])), flush=True)


if __name__ == "__main__":
    main()
