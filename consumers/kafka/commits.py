"""What a Kafka commit holds: the next offset to read, and metadata of up to three words."""

import re
from dataclasses import dataclass
from typing import Self

from confluent_kafka import TopicPartition

NOTE_LIMIT = 3900
"""Kafka's default limit on the metadata is 4,096 characters, and the other two words need some."""


@dataclass(frozen=True)
class Commit:
    offset: int
    note: str = ""
    """What is unfinished beyond the offset, as `OffsetTracker` writes it."""
    topic_id: str | None = None
    """`CLUSTER/TOPIC` by their ids. A consumer that outlives its topic can commit to a new one of the same name."""
    holding_since: float | None = None

    @classmethod
    def read(cls, stored: TopicPartition) -> Self | None:
        """None if nothing is committed. Another program's metadata says nothing."""
        if stored.offset < 0:
            return None
        metadata = stored.metadata or ""
        note = re.match(r"brokerlab/\S+", metadata)
        topic_id = re.search(r"(?:^| )brokerlab-topic=(\S+)", metadata)
        holding = re.search(r"(?:^| )brokerlab-holding=(\d+\.\d+)", metadata)
        return cls(
            stored.offset,
            note[0] if note else "",
            topic_id[1] if topic_id else None,
            float(holding[1]) if holding else None,
        )

    def to(self, topic: str, partition: int) -> TopicPartition:
        words = [
            self.note,
            f"brokerlab-topic={self.topic_id}" if self.topic_id else "",
            "" if self.holding_since is None else f"brokerlab-holding={self.holding_since:.3f}",
        ]
        return TopicPartition(topic, partition, self.offset, " ".join(filter(None, words)))

    def is_stale(self, topic_id: str | None) -> bool:
        """Whether it was made for a deleted topic. One that was mirrored from another cluster still counts."""
        if not self.topic_id or not topic_id:
            return False
        same_cluster = self.topic_id.partition("/")[0] == topic_id.partition("/")[0]  # a topic's id can hold a slash
        return same_cluster and self.topic_id != topic_id
