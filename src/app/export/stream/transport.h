/*
 * Carries one export's messages to a file, an IPFIX collector or Kafka. Live, sending never blocks:
 * messages wait in a bounded queue, and are refused past it. In a replay it blocks, and a receiver
 * that takes nothing for REPLAY_TIMEOUT_NS fails the transport. One thread at a time calls it.
 */
#pragma once

#include "app/export/stream/options.h"
#include "util/buffer.h"
#include "util/counter.h"
#include "util/log.h"

constexpr uint64_t REPLAY_TIMEOUT_NS = 30 * NS_PER_S;
/* How long a live transport that is closing waits for a receiver that takes nothing. */
constexpr uint64_t CLOSE_TIMEOUT_NS = 2 * NS_PER_S;

/* The process that exports. It must outlive its transports. */
struct export_owner {
	const struct export_settings *settings;
	struct logger logger;
	const char *host_name; /* for the records; NULL at a controller, and in a replay */
	bool is_replay;
	bool has_watchdog;	     /* as in struct live_settings */
	const char *state_directory; /* where results wait for Kafka; NULL keeps them in memory */
	void (*on_failure)(void);    /* an export has failed for good; any thread; may be NULL */
};

struct export_message {
	const struct buffer *key; /* NULL unless the scheme is Kafka */
	const struct buffer *value;
	uint32_t record_count; /* in the unit of `lost_count` */
};

struct transport {
	const struct transport_ops *ops;
	const struct export_target *target;
	const struct export_owner *owner;
	_Atomic uint64_t lost_count; /* of the records that were refused, or lost afterwards */
	bool needs_templates;	     /* the collector has probably restarted */
	struct log_ratelimit log_limit;
	/* After a failure, every message is refused. */
	int rc;
	struct trumpet_error error;
};

struct transport_ops {
	/* False if the message was refused. */
	bool (*send)(struct transport *transport, const struct export_message *message);
	/* Continues with the queued messages. */
	void (*flush)(struct transport *transport);
	/* Sends what it can, adds the rest to `lost_count`, and frees all but the struct itself. */
	void (*close)(struct transport *transport);
};

/* Each allocates a struct that begins with a copy of `base`. Close it, and then call free. */
int file_transport_open(const struct transport *base, struct transport **opened,
			struct trumpet_error *error);
int collector_transport_open(const struct transport *base, struct transport **opened,
			     struct trumpet_error *error);
int kafka_transport_open(const struct transport *base, struct transport **opened,
			 struct trumpet_error *error);
/* Over Kafka, at least once. A value is one line of text, and so is a key. */
int outbox_transport_open(const struct transport *base, struct transport **opened,
			  struct trumpet_error *error);

/* Waits until Kafka has answered every message, and returns whether it has. */
bool kafka_transport_wait(struct transport *transport, uint64_t timeout_ns);

static inline size_t transport_get_queue_size(const struct transport *transport)
{
	return transport->owner->settings->queue_size ?: 64 << 20;
}

/* Logs a rate-limited warning that names the export. */
void transport_warn(struct transport *transport, const char *format, ...) PRINTF_LIKE(2, 3);
/* Records the first failure, and notifies the owner. */
void transport_fail(struct transport *transport, int code, const char *format, ...)
	PRINTF_LIKE(3, 4);
