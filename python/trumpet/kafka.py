"""Reads a Kafka topic in which each message is one block of packet vectors."""

import os
import re
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from trumpet.decoder import DecodedBlocks, decode_blocks

try:
    from confluent_kafka import (
        OFFSET_BEGINNING,
        Consumer,
        KafkaError,
        KafkaException,
        Message,
        TopicPartition,
    )
except ImportError as error:
    raise ImportError("kafka:// needs confluent-kafka: pip install './python[kafka]'") from error

METADATA_TIMEOUT_SECONDS = 10
POLL_TIMEOUT_SECONDS = 0.05
MAX_BATCH_MESSAGES = 1024


def parse_config_file(path: str | os.PathLike[str]) -> dict[str, str]:
    """Parses the `name=value` lines that `tpm --kafka-config` also takes."""
    config = {}
    for number, line in enumerate(Path(path).read_text("utf-8-sig").splitlines(), 1):
        name, separator, value = (part.strip() for part in line.partition("="))
        if name.startswith("#") or not line.strip():
            continue
        if not separator:
            raise ValueError(f"{path}:{number}: expected name=value")
        config[name] = value
    return config


def list_partitions(consumer: Consumer, topic: str) -> list[int]:
    metadata = consumer.list_topics(topic, METADATA_TIMEOUT_SECONDS).topics[topic]
    if metadata.error:
        raise KafkaException(metadata.error)
    return list(metadata.partitions)


def store_offsets(consumer: Consumer) -> None:
    """Lets the next commit cover every message that has been consumed."""
    positions = consumer.position(consumer.assignment())
    if offsets := [position for position in positions if position.offset >= 0]:
        consumer.store_offsets(offsets=offsets)


def decode_messages(messages: list[Message], ended_partitions: set[int | None]) -> DecodedBlocks:
    """Adds the partitions whose end was reached to `ended_partitions`."""
    values = []
    for message in messages:
        if (error := message.error()) is None:
            values.append(message.value() or b"")
        elif error.code() == KafkaError._PARTITION_EOF:
            ended_partitions.add(message.partition())
        elif not error.retriable():
            raise KafkaException(error)
    data = b"".join(values)
    blocks = decode_blocks(data)
    if blocks.byte_count < len(data):
        raise ValueError("a Kafka message is not a complete block of packet vectors")
    return blocks


def consume_topic(
    consumer: Consumer, topic: str, is_in_group: bool, follow: bool
) -> Generator[DecodedBlocks]:
    ended_partitions: set[int | None] = set()
    assigned_partitions: set[int] | None = None

    def on_assign(_: Consumer, partitions: list[TopicPartition]) -> None:
        nonlocal assigned_partitions
        assigned_partitions = {partition.partition for partition in partitions}

    indexes = list_partitions(consumer, topic)
    if is_in_group:
        consumer.subscribe([topic], on_assign=on_assign)
    else:
        consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in indexes])
        assigned_partitions = set(indexes)
    while follow or assigned_partitions is None or not assigned_partitions <= ended_partitions:
        if messages := consumer.consume(MAX_BATCH_MESSAGES, POLL_TIMEOUT_SECONDS):
            yield decode_messages(messages, ended_partitions)
            if is_in_group:
                store_offsets(consumer)


def read_topic(
    url: str, config: Mapping[str, str] | str | os.PathLike[str], follow: bool
) -> Generator[DecodedBlocks]:
    if not (match := re.fullmatch(r"kafka://([^/]+)/([\w.-]+)", url, re.ASCII)):
        raise ValueError(f"invalid URL {url!r}: expected kafka://HOST:PORT/TOPIC")
    brokers, topic = match.groups()
    config = config if isinstance(config, Mapping) else parse_config_file(config)
    is_in_group = "group.id" in config
    settings: dict[str, Any] = {
        "bootstrap.servers": brokers,
        # librdkafka requires an id. Without the user's, no group is joined or committed to.
        "group.id": "trumpet-unused",
        "enable.auto.commit": is_in_group,
        "auto.offset.reset": "earliest",
        "fetch.queue.backoff.ms": 10,  # the default idles for 1 s whenever the queue was full
        **config,
        "enable.auto.offset.store": False,
        "enable.partition.eof": not follow,
    }
    try:
        with closing(Consumer(settings)) as consumer:
            yield from consume_topic(consumer, topic, is_in_group, follow)
    except KafkaException as error:
        raise OSError(f"cannot read {url}: {error.args[0].str()}") from error
