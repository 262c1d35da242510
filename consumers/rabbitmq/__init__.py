"""Sources and dead letters for RabbitMQ: queues and streams."""
