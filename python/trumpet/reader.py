"""Opens a stream of packet vectors by its URL, and passes its blocks to the decoder."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Generator, Mapping
from contextlib import closing

from trumpet.decoder import DecodedBlocks, Packets, decode_blocks

type Source = str | os.PathLike[str] | io.BufferedIOBase | io.RawIOBase
type KafkaConfig = Mapping[str, str] | str | os.PathLike[str]

READ_BYTES = 64 << 10  # so that the decoded rows of small blocks fit in the cache


class PacketLossWarning(RuntimeWarning):
    """The stream marks packets as missing, and read_vectors was given no `on_loss`."""


def warn_of_loss(packet_count: int) -> None:
    message = f"{packet_count} packets are missing from the vector stream"
    warnings.warn(message, PacketLossWarning, stacklevel=3)


def read_stream(stream: io.BufferedIOBase | io.RawIOBase) -> Generator[DecodedBlocks]:
    # Unlike a buffered read(), these return as soon as a pipe has any bytes.
    read = stream.read1 if isinstance(stream, io.BufferedIOBase) else stream.read
    pending = b""
    while data := read(READ_BYTES):
        pending += data
        while pending and (blocks := decode_blocks(pending)).byte_count:
            pending = pending[blocks.byte_count :]
            yield blocks
    if pending:
        raise ValueError(f"the vector stream is truncated {len(pending)} bytes into a block")


def read_blocks(
    source: Source, kafka_config: KafkaConfig, follow: bool
) -> Generator[DecodedBlocks]:
    if not isinstance(source, str | os.PathLike):
        yield from read_stream(source)
    elif source in ("-", "file:-"):
        with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as stream:
            yield from read_stream(stream)
    elif isinstance(source, str) and source.startswith("kafka://"):
        from trumpet.kafka import read_topic  # needs the optional confluent-kafka

        yield from read_topic(source, kafka_config, follow)
    elif isinstance(source, str) and "://" in source and not source.startswith("file:"):
        raise ValueError(f"unknown URL {source!r}: use file:PATH or kafka://HOST:PORT/TOPIC")
    else:
        path = source.removeprefix("file:") if isinstance(source, str) else source
        with open(path, "rb", buffering=0) as stream:
            yield from read_stream(stream)


def read_vectors(
    source: Source,
    *,
    on_loss: Callable[[int], object] = warn_of_loss,
    kafka_config: KafkaConfig | None = None,
    follow: bool = True,
) -> Generator[Packets]:
    """Yields non-empty arrays of PACKET_DTYPE, with one row for each packet. The caller owns them.

    An array holds whole vectors. Each flow's packets are in order of time, but different flows'
    packets are not; see split_intervals.

    source: `file:PATH`, `file:-`, `kafka://HOST:PORT/TOPIC`, a path, or a binary file object.
    on_loss: is called with the number of packets that the stream marks as missing.
    kafka_config: librdkafka's settings, or a file of `name=value` lines. With a `group.id`, the
        readers share the partitions, and an array is committed once the next one is requested.
    follow: whether to wait for further messages at the end of a Kafka topic.

    Raises ValueError for an invalid URL or stream, and OSError if the source cannot be read.
    """
    with closing(read_blocks(source, kafka_config or {}, follow)) as batches:
        for blocks in batches:
            if blocks.lost_packet_count:
                on_loss(blocks.lost_packet_count)
            if len(blocks.packets):
                yield blocks.packets
