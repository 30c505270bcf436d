#include "app/export/stream/exports.h"

#include <errno.h>

#include "app/export/prometheus.h"
#include "app/export/stream/ipfix.h"
#include "app/export/stream/record_json.h"
#include "host/export/exporter.h"
#include "monitor/monitor.h"
#include "protocol/vector_stream.h"

constexpr uint64_t DEFAULT_TEMPLATE_REFRESH_NS = 10 * NS_PER_S;

enum { FILE_MESSAGE_BYTES = 256 << 10 };
/* A datagram fits IPv6's minimum MTU of 1280, so that it is never fragmented. */
enum { UDP_MESSAGE_BYTES = 1232, STREAM_MESSAGE_BYTES = 32 << 10 };
enum { BLOCK_HEADER_BYTES = sizeof(struct vector_block_header) };

/* One target. Its records are packets if its kind is vectors. */
struct export_stream {
	const struct export_target *target;
	struct transport *transport;
	struct ipfix_encoder *ipfix;
	uint64_t template_due_ns, refreshed_count; /* `total_count` at the last templates */

	struct buffer key, message; /* of the open message; for Kafka it has one record or vector */
	uint32_t record_count, vector_count;
	_Atomic uint64_t total_count; /* of records, including the lost ones */
	/* The losses that the stream has marked: of the transport, and of the monitor. */
	uint64_t marked_record_count, marked_packet_count;
	uint64_t flushed_total_count;
	bool has_refused; /* the transport refused the latest message */
};

struct exports {
	struct export_owner owner;
	struct export_stream streams[MAX_EXPORT_TARGETS];
	size_t stream_count;
	_Atomic uint64_t lost_packet_count; /* before they reached any export */
	struct buffer attributes;
};

#define FOR_EACH_STREAM(stream, exports)        \
	for (auto(stream) = (exports)->streams; \
	     (stream) < (exports)->streams + (exports)->stream_count; (stream)++)

static bool is_keyed(const struct export_stream *stream)
{
	return stream->target->scheme == SCHEME_KAFKA;
}

/* Messages */

static bool try_send(struct export_stream *stream, const struct buffer *key,
		     const struct buffer *value, uint32_t record_count)
{
	struct transport *transport = stream->transport;
	const bool ok =
		!transport->rc && !key->failed && !value->failed &&
		transport->ops->send(transport, &(struct export_message){key, value, record_count});

	counter_add(&stream->total_count, record_count);
	if (!ok && record_count) {
		transport->lost_count += record_count;
		if (!transport->rc)
			transport_warn(transport,
				       "records are being lost, since their queue is full");
	}
	return ok;
}

static void on_ipfix_message(void *user, const struct buffer *message, uint32_t flow_count)
{
	struct export_stream *stream = user;

	if (!try_send(stream, &stream->key, message, flow_count))
		stream->has_refused = true;
}

/* Sends a marker if more has been lost since the last. It precedes the open message. */
static void mark_losses(const struct exports *exports, struct export_stream *stream)
{
	const uint64_t record_total = stream->transport->lost_count;
	const uint64_t packet_total =
		export_kind_is_result(stream->target->kind) ? 0 : exports->lost_packet_count;
	const uint64_t record_count = record_total - stream->marked_record_count;
	const uint64_t packet_count = packet_total - stream->marked_packet_count;

	if (LIKELY(!record_count && !packet_count))
		return;

	SCOPED_BUFFER key = {0};
	SCOPED_BUFFER marker = {0};

	buffer_puts(&key, "lost");
	if (stream->ipfix) {
		stream->has_refused = false;
		ipfix_add_losses(stream->ipfix, packet_total, record_total);
		ipfix_flush(stream->ipfix);
	} else if (stream->target->kind == EXPORT_VECTORS) {
		const struct vector_block_header header = vector_block_make_header((
			struct trumpet_vector_totals){
			BLOCK_HEADER_BYTES, .lost_packet_count = record_count + packet_count});

		buffer_append(&marker, &header, sizeof(header));
	} else {
		format_loss_json(&marker, record_count, packet_count, exports->owner.host_name);
		buffer_puts(&marker, is_keyed(stream) ? "" : "\n");
	}
	if (stream->ipfix ? !stream->has_refused : try_send(stream, &key, &marker, 0)) {
		stream->marked_record_count = record_total;
		stream->marked_packet_count = packet_total;
	}
}

static void end_message(const struct exports *exports, struct export_stream *stream)
{
	struct buffer *message = &stream->message;

	if (!stream->record_count)
		return;
	if (stream->vector_count && !message->failed) {
		const struct vector_block_header header = vector_block_make_header(
			(struct trumpet_vector_totals){message->bytes.count, stream->vector_count,
						       stream->record_count, 0});

		memcpy(message->bytes.items, &header, sizeof(header));
	}
	/* While the queue is full, the marker waits too, so that markers do not fill it. */
	if (!stream->has_refused)
		mark_losses(exports, stream);
	stream->has_refused = !try_send(stream, &stream->key, message, stream->record_count);
	stream->record_count = stream->vector_count = 0;
	buffer_clear(&stream->key);
	buffer_clear(message);
	stream->key.failed = message->failed = false;
}

static void end_records(const struct exports *exports, struct export_stream *stream, uint32_t count)
{
	stream->record_count += count;
	if (is_keyed(stream) || stream->message.bytes.count >= FILE_MESSAGE_BYTES)
		end_message(exports, stream);
}

static void end_json_record(const struct exports *exports, struct export_stream *stream)
{
	if (!is_keyed(stream)) {
		buffer_puts(&stream->message, "\n");
		buffer_clear(&stream->key);
	}
	end_records(exports, stream, 1);
}

static void flush_stream(const struct exports *exports, struct export_stream *stream)
{
	if (stream->ipfix)
		ipfix_flush(stream->ipfix);
	end_message(exports, stream);
	stream->transport->ops->flush(stream->transport);
	if (!stream->has_refused || stream->flushed_total_count == stream->total_count)
		mark_losses(exports, stream);
	stream->flushed_total_count = stream->total_count;
}

/* Results */

void exports_add_firing(struct exports *exports, const struct trumpet_firing *firing)
{
	if (!exports)
		return;
	FOR_EACH_STREAM(stream, exports)
	{
		if (stream->target->kind != EXPORT_FIRINGS)
			continue;
		format_exported_firing(&stream->message, &stream->key, firing,
				       exports->owner.host_name);
		end_json_record(exports, stream);
	}
}

void exports_add_incident(struct exports *exports, const struct trumpet_incident *incident)
{
	if (!exports)
		return;
	FOR_EACH_STREAM(stream, exports)
	{
		if (stream->target->kind != EXPORT_INCIDENTS)
			continue;
		format_exported_incident(&stream->message, &stream->key, incident,
					 exports->owner.host_name);
		end_json_record(exports, stream);
	}
}

void exports_commit(struct exports *exports)
{
	if (!exports)
		return;
	FOR_EACH_STREAM(stream, exports)
	if (export_kind_is_result(stream->target->kind))
		flush_stream(exports, stream);
}

/* The exporter's callbacks */

static void on_record(void *user, const struct flow_record *record)
{
	struct exports *exports = user;

	buffer_clear(&exports->attributes);
	format_flow_attributes_json(&exports->attributes, record);
	FOR_EACH_STREAM(stream, exports)
	{
		if (stream->target->kind != EXPORT_FLOWS)
			continue;
		if (stream->ipfix) {
			ipfix_add_flow(stream->ipfix, record, &exports->attributes);
			continue;
		}
		if (is_keyed(stream))
			format_connection_key(&stream->key, &record->flow);
		format_flow_record_json(&stream->message, record, &exports->attributes,
					exports->owner.host_name);
		end_json_record(exports, stream);
	}
}

static void on_vector(void *user, const struct encoded_vector *vector)
{
	struct exports *exports = user;

	FOR_EACH_STREAM(stream, exports)
	{
		if (stream->target->kind != EXPORT_VECTORS)
			continue;
		if (!stream->vector_count++)
			buffer_append(&stream->message, &(struct vector_block_header){0},
				      BLOCK_HEADER_BYTES);
		if (is_keyed(stream))
			format_connection_key(&stream->key, vector->flow);
		vector_block_add(&stream->message, vector);
		end_records(exports, stream, vector->packet_count);
	}
}

static void on_loss(void *user, uint64_t packet_count)
{
	struct exports *exports = user;

	counter_add(&exports->lost_packet_count, packet_count);
}

static void on_flush(void *user, uint64_t now_ns)
{
	struct exports *exports = user;
	const uint64_t refresh_ns =
		exports->owner.settings->template_refresh_ns ?: DEFAULT_TEMPLATE_REFRESH_NS;

	FOR_EACH_STREAM(stream, exports)
	{
		flush_stream(exports, stream);
		if (!stream->ipfix || stream->target->scheme != SCHEME_UDP)
			continue;
		/* A replay's idle time passes at once, so only data makes the templates due. */
		if (stream->transport->needs_templates ||
		    (now_ns >= stream->template_due_ns &&
		     (!exports->owner.is_replay ||
		      stream->total_count != stream->refreshed_count))) {
			stream->transport->needs_templates = false;
			stream->template_due_ns = now_ns + refresh_ns;
			stream->refreshed_count = stream->total_count;
			ipfix_send_templates(stream->ipfix);
		}
	}
}

static int attach_monitor(struct exports *exports, struct trumpet *monitor,
			  struct trumpet_error *error)
{
	if (!export_settings_have_packets(exports->owner.settings))
		return 0;

	const struct export_settings *options = exports->owner.settings;
	const struct exporter_settings settings = {
		.filter = options->filter,
		.flow_memory = options->flow_memory,
		.active_timeout_ns = options->active_timeout_ns,
		.idle_timeout_ns = options->idle_timeout_ns,
		.on_record = export_settings_have_kind(options, EXPORT_FLOWS) ? on_record : NULL,
		.on_vector = export_settings_have_kind(options, EXPORT_VECTORS) ? on_vector : NULL,
		.on_loss = on_loss,
		.on_flush = on_flush,
		.user = exports,
	};

	return error_add_context(error, monitor_start_export(monitor, &settings, error),
				 options->filter ? "--export-where" : "--export");
}

/* Opening and closing */

static int add_stream_context(struct trumpet_error *error, int rc,
			      const struct export_target *target)
{
	return error_add_context(error, rc, "cannot export %s to %s",
				 export_kind_get_name(target->kind), target->url);
}

static int open_stream(struct exports *exports, const struct export_target *target,
		       struct trumpet_error *error)
{
	struct export_stream *stream = &exports->streams[exports->stream_count];
	const struct transport base = {.target = target, .owner = &exports->owner};
	const struct ipfix_settings ipfix = {
		target->scheme == SCHEME_UDP ? UDP_MESSAGE_BYTES : STREAM_MESSAGE_BYTES,
		exports->owner.settings->enterprise_number, on_ipfix_message, stream};
	auto open_transport = target->scheme == SCHEME_FILE	    ? file_transport_open
			      : target->scheme != SCHEME_KAFKA	    ? collector_transport_open
			      : export_kind_is_result(target->kind) ? outbox_transport_open
								    : kafka_transport_open;
	const int rc = open_transport(&base, &stream->transport, error);

	if (rc)
		return rc;
	stream->target = target;
	exports->stream_count++;
	return target->is_ipfix ? ipfix_encoder_new(&ipfix, &stream->ipfix, error) : 0;
}

int exports_open(const struct export_owner *owner, struct trumpet *monitor, struct exports **opened,
		 struct trumpet_error *error)
{
	const struct export_settings *settings = owner->settings;

	*opened = NULL;
	if (!settings->target_count)
		return 0;

	struct exports *exports = calloc(1, sizeof(*exports));

	if (!exports)
		return error_no_memory(error);
	exports->owner = *owner;
	*opened = exports;

	/* First, so that an invalid filter replaces no file. */
	int rc = attach_monitor(exports, monitor, error);

	for (size_t i = 0; !rc && i < settings->target_count; i++)
		rc = add_stream_context(error, open_stream(exports, &settings->targets[i], error),
					&settings->targets[i]);
	return rc;
}

static int close_stream(struct exports *exports, struct export_stream *stream,
			struct trumpet_error *error)
{
	struct transport *transport = stream->transport;
	int rc = 0;

	flush_stream(exports, stream);
	mark_losses(exports, stream);
	transport->ops->close(transport);
	if (transport->rc)
		rc = error_set(error, -transport->rc, "%s", transport->error.message);
	else if (transport->lost_count)
		rc = error_set(error, ENOBUFS, "%s of %s %s were lost",
			       COUNT_TEXT(transport->lost_count), COUNT_TEXT(stream->total_count),
			       stream->target->kind == EXPORT_VECTORS ? "packets" : "records");
	free(transport);
	ipfix_encoder_free(stream->ipfix);
	buffer_free(&stream->key);
	buffer_free(&stream->message);
	return add_stream_context(error, rc, stream->target);
}

int exports_close(struct exports *exports, struct trumpet_error *error)
{
	int rc = 0;

	if (!exports)
		return 0;
	FOR_EACH_STREAM(stream, exports)
	{
		const bool has_error = rc && rc != -EPIPE;
		struct trumpet_error stream_error;
		const int stream_rc = close_stream(exports, stream, &stream_error);

		if (stream_rc && !has_error)
			rc = error_set(error, -stream_rc, "%s", stream_error.message);
	}
	buffer_free(&exports->attributes);
	free(exports);
	return rc;
}

void exports_put_metrics(const struct exports *exports, struct buffer *out)
{
	static const struct prom_family families[] = {
		{"export_records_total", "records given to an export; for vectors, packets"},
		{"export_lost_records_total", "those that its queue or its receiver refused"},
	};

	for (size_t i = 0; exports && i < ARRAY_SIZE(families); i++) {
		prom_put_family(out, families[i].name, families[i].help);
		FOR_EACH_STREAM(stream, exports)
		{
			SCOPED_BUFFER labels = {0};

			prom_add_label(&labels, "kind", export_kind_get_name(stream->target->kind));
			prom_add_label(&labels, "url", stream->target->url);
			prom_put_sample(
				out, families[i].name, buffer_cstr(&labels),
				(double)(i ? stream->transport->lost_count : stream->total_count));
		}
	}
	if (exports && export_settings_have_packets(exports->owner.settings))
		prom_put_scalar(out, "export_lost_packets_total",
				"packets that are in no flow record or vector",
				(double)exports->lost_packet_count);
}
