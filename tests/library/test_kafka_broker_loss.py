"""A Kafka consumer's checks of its login and topics must not mistake a lost broker for either."""

import time

import pytest
from support import lanes, numbers, running, send, until


@lanes("kafka")
@pytest.mark.parametrize("fault", ["kill", "freeze"])
def test_a_consumer_outlasts_its_brokers_absence(breakable, cluster, topic, fault):
    send(topic, [1])
    handled = []
    with running(topic, handled.append):
        until(lambda: handled and topic.observe("g")[0])
        getattr(cluster, fault)(0)
        time.sleep(7)  # longer than a fault must last to be believed
        cluster.thaw(0)
        cluster.start()
        send(topic, [2])
        until(lambda: 2 in numbers(handled) and topic.observe("g")[0] == 1)
