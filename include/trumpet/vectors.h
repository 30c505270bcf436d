/*
 * libtrumpet's packet vectors: a flow's key once, then the header fields of each of its packets,
 * and never payload. A monitor delivers them to a callback, and the decoder reads the stream that
 * `--export vectors=URL` writes. The conventions of trumpet.h apply.
 */
#ifndef TRUMPET_VECTORS_H
#define TRUMPET_VECTORS_H

#include <trumpet/trumpet.h>

#ifdef __cplusplus
extern "C" {
#endif

/* One direction of a connection. It has no padding. */
struct trumpet_flow {
	uint8_t src_ip[16], dst_ip[16]; /* network byte order; IPv4 has four bytes, then zeros */
	uint32_t vni;
	uint16_t src_port, dst_port, vlan;
	uint8_t protocol;
	uint8_t ip_version; /* 4 or 6 */
};

struct trumpet_packet {
	uint64_t time_ns;
	uint32_t volume, payload; /* the IP length, and the bytes after the transport header */
	uint32_t seq, ack; /* as on the wire; these, `window` and `tcp_flags` are 0 without TCP */
	uint16_t window;
	uint16_t ip_id; /* 0 for IPv6 */
	uint8_t ttl, traffic_class, tcp_flags;
	bool has_tcp; /* a TCP header was captured */
};

enum { TRUMPET_MAX_VECTOR_PACKETS = 256 };

/* Consecutive packets of one flow, in order of time. */
struct trumpet_vector {
	struct trumpet_flow flow;
	uint32_t packet_count; /* from 1 to TRUMPET_MAX_VECTOR_PACKETS */
	const struct trumpet_packet *packets;
};

typedef void trumpet_vector_fn(const struct trumpet_vector *vector, void *user);

/* From a monitor */

/* Zero or NULL selects each default. */
struct trumpet_vector_options {
	size_t size;	    /* sizeof(struct trumpet_vector_options) */
	const char *filter; /* what follows `where` in an event; default: every packet */
	/* Called about a second after a vector's first packet, in the order of those packets. */
	trumpet_vector_fn *on_vector;
	/* That many packets are in no vector: they were dropped, or on_vector was too slow. */
	void (*on_loss)(uint64_t packet_count, void *user);
	void *user;
};

/*
 * Starts the monitor's stream of vectors. Call it once, before the first core opens. trumpet_close
 * delivers the last vectors. With a controller, only one host of the fleet delivers each packet.
 */
TRUMPET_API int trumpet_stream_vectors(struct trumpet *monitor,
				       const struct trumpet_vector_options *options,
				       struct trumpet_error *error);

/*
 * From a stream, which is a sequence of blocks. These functions keep no state, so any thread may
 * call them. They fail with -EINVAL for invalid bytes or a later version of the format.
 */

struct trumpet_vector_totals {
	uint64_t size; /* in bytes */
	uint64_t vector_count, packet_count;
	uint64_t lost_packet_count; /* missing from the stream, before or between these blocks */
};

/* Sums the headers of the complete blocks at the start of `bytes`. An incomplete one may follow. */
TRUMPET_API int trumpet_vectors_scan(const void *bytes, size_t size,
				     struct trumpet_vector_totals *totals,
				     struct trumpet_error *error);

/* Calls `on_vector` for each vector in `bytes`, which must end with a complete block. */
TRUMPET_API int trumpet_vectors_decode(const void *bytes, size_t size, trumpet_vector_fn *on_vector,
				       void *user, struct trumpet_error *error);

/* 80 bytes, without padding. */
struct trumpet_packet_row {
	struct trumpet_packet packet;
	struct trumpet_flow flow;
	uint32_t vector; /* the index of its vector in `bytes` */
};

/* Fills a row for each packet in `bytes`. `row_count` must be at least their `packet_count`. */
TRUMPET_API int trumpet_vectors_decode_rows(const void *bytes, size_t size,
					    struct trumpet_packet_row *rows, size_t row_count,
					    struct trumpet_error *error);

#ifdef __cplusplus
}
#endif

#endif
