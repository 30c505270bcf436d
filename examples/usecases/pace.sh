#!/bin/sh
# A hook that paces what a server sends. Here the server is a network namespace; a real hook would
# take the server's address from the incident on standard input, and ask its hypervisor.
exec tc -netns "$SERVER_NAMESPACE" qdisc replace dev eth0 root tbf rate 16mbit burst 3k limit 1m
