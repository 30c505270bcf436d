"""Fixtures that several integration tests share."""

from kafka import kafka_broker  # noqa: F401
