from urllib.parse import quote, unquote, urlsplit

import pika
import pytest

from brokerlab.transport.addresses import AmqpAddress, KafkaAddress, with_encoded_login


@pytest.mark.parametrize("password", ["se[cr]et", "se[cret", "secret]", "50%off", "100%", "50%ff", "a#b@c:d", "a℀b"])
@pytest.mark.parametrize("write", [str, lambda password: quote(password, safe="")])
def test_a_password_reaches_the_client_whole_encoded_or_not(password, write):
    login = f"me:{write(password)}@127.0.0.1:1"
    assert pika.URLParameters(AmqpAddress.parse(f"amqp://{login}/").urls[0]).credentials.password == password
    assert KafkaAddress.parse(f"kafka://{login}").settings["sasl.password"] == password
    assert unquote(urlsplit(with_encoded_login(f"valkey://{login}/0")).password) == password
