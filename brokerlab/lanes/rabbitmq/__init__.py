"""The RabbitMQ lanes: their exchanges, queues, streams and dead letters."""
