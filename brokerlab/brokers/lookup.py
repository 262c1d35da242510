"""Which broker a command uses: the one named, else the environment's, else that of `brokerlab up`."""

from dataclasses import dataclass, field

from brokerlab.brokers import standing
from brokerlab.transport.addresses import AmqpAddress, Broker, KafkaAddress, from_environment


@dataclass(frozen=True)
class Endpoint:
    address: str = field(repr=False)
    version: str | None = None
    """Known for a broker that brokerlab started."""


def find(broker: Broker, given: str | None) -> Endpoint | None:
    address = given or from_environment(broker)
    local = standing.running().get(broker)
    if local and address in (None, local.address):
        return Endpoint(local.address, local.version)
    if address:
        (KafkaAddress if broker == "kafka" else AmqpAddress).parse(address)
        return Endpoint(address)
    return None
