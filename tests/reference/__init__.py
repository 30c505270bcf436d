"""A slow, simple reference implementation of the event language, for differential tests.

It shares no code with the product. It keeps every packet and computes each value from scratch.
"""
