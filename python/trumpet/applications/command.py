"""The options and the error handling that the applications share."""

import argparse
import math
import signal
import sys
from collections.abc import Callable, Generator

from trumpet import Packets, read_vectors


def create_parser(description: str | None, can_follow: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("url", help="file:PATH, file:- or kafka://HOST:PORT/TOPIC")
    parser.add_argument("--kafka-config", metavar="FILE", help="librdkafka's name=value lines")
    if can_follow:
        parser.add_argument("--follow", action="store_true", help="wait at a Kafka topic's end")
    return parser


def parse_positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def read_url(url: str, options: argparse.Namespace, follow: bool = False) -> Generator[Packets]:
    return read_vectors(url, kafka_config=options.kafka_config, follow=follow)


def run_command(main: Callable[[], None]) -> None:
    """Runs `main` as a filter, which reports bad input in one line and ends quietly on SIGPIPE."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        main()
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
