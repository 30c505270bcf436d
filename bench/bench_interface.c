/*
 * The sender of bench_interface.py. Usage: bench_interface ADDRESS COUNT
 *
 * Sends COUNT UDP datagrams in 64-byte frames to port 9000 of an IPv4 address, from 64 source
 * ports, and prints its CPU time in nanoseconds.
 */
#include <arpa/inet.h>
#include <err.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "util/clock.h"

enum { FLOW_COUNT = 64, BATCH_SIZE = 16, PAYLOAD_SIZE = 18, PORT = 9000 };

int main(int argc, char **argv)
{
	struct sockaddr_in destination = {.sin_family = AF_INET, .sin_port = htons(PORT)};
	struct iovec payload = {(char[PAYLOAD_SIZE]){0}, PAYLOAD_SIZE};
	struct mmsghdr messages[BATCH_SIZE];
	int sockets[FLOW_COUNT];

	if (argc != 3 || inet_pton(AF_INET, argv[1], &destination.sin_addr) != 1)
		errx(2, "usage: bench_interface ADDRESS COUNT");
	for (size_t i = 0; i < FLOW_COUNT; i++) {
		sockets[i] = socket(AF_INET, SOCK_DGRAM, 0);
		if (sockets[i] < 0 ||
		    connect(sockets[i], (const struct sockaddr *)&destination, sizeof(destination)))
			err(1, "cannot connect to %s", argv[1]);
	}
	for (size_t i = 0; i < BATCH_SIZE; i++)
		messages[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &payload, .msg_iovlen = 1}};

	const uint64_t start_ns = clock_get_ns(CLOCK_THREAD_CPUTIME_ID);

	for (uint64_t remaining = strtoull(argv[2], NULL, 10), batch = 0; remaining; batch++) {
		const int sent_count = sendmmsg(sockets[batch % FLOW_COUNT], messages,
						(unsigned)min_u64(remaining, BATCH_SIZE), 0);

		if (sent_count < 0)
			err(1, "cannot send to %s", argv[1]);
		remaining -= (uint64_t)sent_count;
	}
	printf("%" PRIu64 "\n", clock_get_ns(CLOCK_THREAD_CPUTIME_ID) - start_ns);
	return 0;
}
