from tests.support.brokers import kafka, mosquitto, moto, nats_server, rabbitmq, redis_server

__all__ = ["kafka", "mosquitto", "moto", "nats_server", "rabbitmq", "redis_server"]
