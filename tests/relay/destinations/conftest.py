from tests.support.brokers import kafka, moto, nats_server, rabbitmq, redis_server

__all__ = ["kafka", "moto", "nats_server", "rabbitmq", "redis_server"]
