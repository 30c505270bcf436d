/* A Kafka topic, through librdkafka, whose own threads connect, batch and retry. */
#include <errno.h>
#include <librdkafka/rdkafka.h>
#include <stdio.h>

#include "app/export/stream/transport.h"
#include "util/byte_order_mark.h"
#include "util/clock.h"

#define CHECK_HINT "check that the brokers are up and that the topic exists"

enum { POLL_TIMEOUT_MS = 20, MAX_CONFIG_BYTES = 1 << 20 };
/* librdkafka's memory for a queued message of flow records or vectors, with its bookkeeping. */
enum { BYTES_PER_MESSAGE = 512 };

struct kafka_transport {
	struct transport base;
	rd_kafka_t *producer;
	rd_kafka_topic_t *topic;
	uint64_t answered_count;	     /* of messages */
	uint64_t checked_count, progress_ns; /* see check_progress */
	struct trumpet_error last_error;
};

/* The next two run inside rd_kafka_poll. */

static void on_delivery(rd_kafka_t *, const rd_kafka_message_t *message, void *user)
{
	struct kafka_transport *kafka = user;

	kafka->answered_count++;
	if (!message->err)
		return;
	kafka->base.lost_count += (uintptr_t)message->_private;
	if (message->err != RD_KAFKA_RESP_ERR__PURGE_QUEUE &&
	    message->err != RD_KAFKA_RESP_ERR__PURGE_INFLIGHT)
		transport_warn(&kafka->base, "%s", rd_kafka_err2str(message->err));
}

static void on_error(rd_kafka_t *, int code, const char *reason, void *user)
{
	struct kafka_transport *kafka = user;

	/* That summary follows an error that names the cause. */
	if (code == RD_KAFKA_RESP_ERR__ALL_BROKERS_DOWN)
		return;
	error_set(&kafka->last_error, EIO, "%s", reason);
	if (code == RD_KAFKA_RESP_ERR__FATAL)
		transport_fail(&kafka->base, EIO, "%s", reason);
	else
		transport_warn(&kafka->base, "%s", reason);
}

/* librdkafka reports nothing while it waits for a topic, or for a broker that is silent. */
static void check_progress(struct kafka_transport *kafka)
{
	const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);

	if (kafka->checked_count != kafka->answered_count || !rd_kafka_outq_len(kafka->producer) ||
	    !kafka->progress_ns)
		kafka->progress_ns = now_ns;
	else if (now_ns - kafka->progress_ns > REPLAY_TIMEOUT_NS)
		transport_warn(&kafka->base, "no message has been acknowledged for %s; %s",
			       DURATION_TEXT(round_down(now_ns - kafka->progress_ns, NS_PER_S)),
			       CHECK_HINT);
	kafka->checked_count = kafka->answered_count;
}

static void poll_producer(struct transport *transport)
{
	struct kafka_transport *kafka = (struct kafka_transport *)transport;

	rd_kafka_poll(kafka->producer, 0);
	check_progress(kafka);
}

/* Returns whether Kafka answered a message within the timeout. */
static bool wait_for_answer(struct kafka_transport *kafka, uint64_t timeout_ns)
{
	const uint64_t deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + timeout_ns;
	const uint64_t answered_count = kafka->answered_count;

	while (kafka->answered_count == answered_count && rd_kafka_outq_len(kafka->producer)) {
		if (clock_get_ns(CLOCK_MONOTONIC) > deadline_ns || kafka->base.rc)
			return false;
		rd_kafka_poll(kafka->producer, POLL_TIMEOUT_MS);
		check_progress(kafka);
	}
	return true;
}

static void fail_on_timeout(struct kafka_transport *kafka)
{
	transport_fail(&kafka->base, ETIMEDOUT, "no broker took a message within %s: %s",
		       DURATION_TEXT(REPLAY_TIMEOUT_NS),
		       *kafka->last_error.message ? kafka->last_error.message : CHECK_HINT);
}

bool kafka_transport_wait(struct transport *transport, uint64_t timeout_ns)
{
	struct kafka_transport *kafka = (struct kafka_transport *)transport;

	while (rd_kafka_outq_len(kafka->producer))
		if (!wait_for_answer(kafka, timeout_ns))
			return false;
	return true;
}

static bool send_message(struct transport *transport, const struct export_message *message)
{
	struct kafka_transport *kafka = (struct kafka_transport *)transport;

	while (rd_kafka_produce(kafka->topic, RD_KAFKA_PARTITION_UA, RD_KAFKA_MSG_F_COPY,
				message->value->bytes.items, message->value->bytes.count,
				message->key->bytes.items, message->key->bytes.count,
				(void *)(uintptr_t)message->record_count)) {
		const rd_kafka_resp_err_t code = rd_kafka_last_error();

		if (code != RD_KAFKA_RESP_ERR__QUEUE_FULL) {
			transport_warn(transport, "%s", rd_kafka_err2str(code));
			return false;
		}
		if (!transport->owner->is_replay)
			return false;
		if (!rd_kafka_outq_len(kafka->producer) ||
		    !wait_for_answer(kafka, REPLAY_TIMEOUT_NS)) {
			fail_on_timeout(kafka);
			return false;
		}
	}
	return true;
}

static void close_producer(struct transport *transport)
{
	struct kafka_transport *kafka = (struct kafka_transport *)transport;
	const bool is_replay = transport->owner->is_replay;

	/* An outbox has done its own waiting. */
	if (!export_kind_is_result(transport->target->kind) &&
	    !kafka_transport_wait(transport, is_replay ? REPLAY_TIMEOUT_NS : CLOSE_TIMEOUT_NS) &&
	    is_replay)
		fail_on_timeout(kafka);
	rd_kafka_purge(kafka->producer, RD_KAFKA_PURGE_F_QUEUE | RD_KAFKA_PURGE_F_INFLIGHT);
	rd_kafka_poll(kafka->producer, 0);
	rd_kafka_topic_destroy(kafka->topic);
	rd_kafka_destroy(kafka->producer);
}

/* Settings */

static int set_property(rd_kafka_conf_t *config, const char *name, const char *value,
			struct trumpet_error *error)
{
	char reason[512];

	if (rd_kafka_conf_set(config, name, value, reason, sizeof(reason)) == RD_KAFKA_CONF_OK)
		return 0;
	return error_set(error, EINVAL, "%s", reason);
}

static char *trim_blanks(char *text)
{
	static const char BLANKS[] = " \t\r";
	char *end = text + strlen(text);

	text += count_leading_blanks(text, BLANKS);
	while (end > text && strchr(BLANKS, end[-1]))
		*--end = '\0';
	return text;
}

/* The line is never quoted in a message, since it may hold a password. */
static int parse_config_line(rd_kafka_conf_t *config, char *line, struct trumpet_error *error)
{
	char *value = trim_blanks(line);

	if (!*value || *value == '#')
		return 0;

	char *name = strsep(&value, "=");

	return value ? set_property(config, trim_blanks(name), trim_blanks(value), error)
		     : error_set(error, EINVAL, "expected NAME=VALUE");
}

static int read_config(rd_kafka_conf_t *config, const char *path, struct trumpet_error *error)
{
	SCOPED_BUFFER text = {0};
	int rc = buffer_read_file(&text, path, MAX_CONFIG_BYTES, error);

	if (rc)
		return rc;
	if (text.bytes.count > MAX_CONFIG_BYTES || memchr(text.bytes.items, 0, text.bytes.count))
		return error_set(error, EINVAL, "%s is not UTF-8 text of up to 1 MiB", path);

	char *rest = text.bytes.items;

	for (size_t number = 1; !rc && rest; number++)
		rc = error_add_context(error, parse_config_line(config, strsep(&rest, "\n"), error),
				       "%s:%zu", path, number);
	explicit_bzero(text.bytes.items, text.bytes.count);
	return rc;
}

static int configure_producer(rd_kafka_conf_t *config, struct kafka_transport *kafka,
			      struct trumpet_error *error)
{
	const size_t queue_size =
		min_u64(transport_get_queue_size(&kafka->base), UINT64_C(1) << 39);
	const char *path = kafka->base.owner->settings->kafka_config_path;
	const struct short_text kilobytes = short_text_format(buffer_put_uint, queue_size >> 10);
	const struct short_text message_count =
		short_text_format(buffer_put_uint, queue_size / BYTES_PER_MESSAGE);
	const char *const defaults[][2] = {
		{"client.id", "trumpet"},
		{"enable.idempotence", "true"},	   /* a retry keeps each partition's order */
		{"message.timeout.ms", "0"},	   /* only a full queue loses messages */
		{"partitioner", "murmur2_random"}, /* as Java's clients hash keys */
		/* Wait for a topic to be created. From 2^31 us on, librdkafka 2.0 does not wait. */
		{"topic.metadata.propagation.max.ms", "1800000"},
		{"topic.metadata.refresh.interval.ms", "10000"},
		{"reconnect.backoff.max.ms", "1000"},
		{"queue.buffering.max.kbytes", kilobytes.chars},
		{"queue.buffering.max.messages", message_count.chars},
	};
	int rc = 0;

	for (size_t i = 0; !rc && i < ARRAY_SIZE(defaults); i++)
		rc = set_property(config, defaults[i][0], defaults[i][1], error);
	if (!rc && path)
		rc = read_config(config, path, error);
	rd_kafka_conf_set_opaque(config, kafka);
	rd_kafka_conf_set_dr_msg_cb(config, on_delivery);
	rd_kafka_conf_set_error_cb(config, on_error);
	rd_kafka_conf_set_log_cb(config, NULL);
	return rc ?: set_property(config, "bootstrap.servers", kafka->base.target->address, error)
		  ?: set_property(config, "delivery.report.only.error", "false", error);
}

int kafka_transport_open(const struct transport *base, struct transport **opened,
			 struct trumpet_error *error)
{
	static const struct transport_ops ops = {send_message, poll_producer, close_producer};
	struct kafka_transport *kafka = malloc(sizeof(*kafka));
	char reason[512];

	if (!kafka)
		return error_no_memory(error);
	*kafka = (struct kafka_transport){.base = *base};
	kafka->base.ops = &ops;

	rd_kafka_conf_t *config = rd_kafka_conf_new();
	int rc = configure_producer(config, kafka, error);

	/* A producer owns its configuration. */
	if (!rc &&
	    !(kafka->producer = rd_kafka_new(RD_KAFKA_PRODUCER, config, reason, sizeof(reason))))
		rc = error_set(error, EINVAL, "%s", reason);
	if (rc) {
		rd_kafka_conf_destroy(config);
	} else if (!(kafka->topic =
			     rd_kafka_topic_new(kafka->producer, base->target->name, NULL))) {
		rc = error_set(error, EINVAL, "%s", rd_kafka_err2str(rd_kafka_last_error()));
		rd_kafka_destroy(kafka->producer);
	}
	if (rc)
		free(kafka);
	else
		*opened = &kafka->base;
	return rc;
}
