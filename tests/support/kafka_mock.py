"""librdkafka's mock cluster as a program. Prints its address, then obeys one command a line.

The Python client has no controls for the mock, so these call the C library that it has loaded.
"""

import ctypes
import sys

import confluent_kafka
import psutil

PRODUCE = 0


def load_library():
    confluent_kafka.libversion()
    paths = [mapping.path for mapping in psutil.Process().memory_maps() if "librdkafka" in mapping.path]
    library = ctypes.CDLL(paths[0])
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    return library


def main():
    library = load_library()
    client = ctypes.c_void_p(library.rd_kafka_new(0, None, None, 0))
    cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(client, 1))
    print(library.rd_kafka_mock_cluster_bootstraps(cluster).decode(), flush=True)
    for line in sys.stdin:
        match line.split():
            case ["down"]:
                library.rd_kafka_mock_broker_set_down(cluster, 1)
            case ["up"]:
                library.rd_kafka_mock_broker_set_up(cluster, 1)
            case ["create", topic, partitions]:
                library.rd_kafka_mock_topic_create(cluster, topic.encode(), int(partitions), 1)
            case ["topic-error", topic, code]:
                library.rd_kafka_mock_topic_set_error(cluster, topic.encode(), int(code))
            case ["produce-errors", *codes]:
                errors = (ctypes.c_int * len(codes))(*map(int, codes))
                count = ctypes.c_size_t(len(codes))
                library.rd_kafka_mock_push_request_errors_array(cluster, PRODUCE, count, errors)
            case ["no-produce-errors"]:
                library.rd_kafka_mock_clear_request_errors(cluster, PRODUCE)
            case ["leader", topic, partition, broker]:  # the mock crashes if it gets records for leader -1
                library.rd_kafka_mock_partition_set_leader(
                    cluster, topic.encode(), int(partition), int(broker)
                )
            case ["advertise", host, port]:
                library.rd_kafka_mock_broker_set_host_port(cluster, 1, host.encode(), int(port))
            case _:
                sys.exit(f"unknown command: {line}")
        print("done", flush=True)


if __name__ == "__main__":
    main()
