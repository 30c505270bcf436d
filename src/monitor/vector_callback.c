/* trumpet_stream_vectors: an export whose vectors are decoded for the program's callback. */
#include <errno.h>

#include "host/export/exporter.h"
#include "monitor/monitor.h"

static void on_vector(void *user, const struct encoded_vector *encoded)
{
	const struct trumpet_vector_options *options = user;
	struct trumpet_packet packets[TRUMPET_MAX_VECTOR_PACKETS];
	struct wire_reader in = wire_reader_init(encoded->packets, encoded->size);

	vector_read_packets(&in, packets, encoded->packet_count);
	options->on_vector(&(struct trumpet_vector){*encoded->flow, encoded->packet_count, packets},
			   options->user);
}

static void on_loss(void *user, uint64_t packet_count)
{
	const struct trumpet_vector_options *options = user;

	if (options->on_loss)
		options->on_loss(packet_count, options->user);
}

int trumpet_stream_vectors(struct trumpet *monitor, const struct trumpet_vector_options *options,
			   struct trumpet_error *error)
{
	if (!options || options->size != sizeof(*options) || !options->on_vector)
		return error_set(error, EINVAL,
				 "options needs on_vector, and a size of %zu, which is "
				 "sizeof(struct trumpet_vector_options)",
				 sizeof(*options));

	struct trumpet_vector_options *copy = malloc(sizeof(*copy));

	if (!copy)
		return error_no_memory(error);
	*copy = *options;

	const struct exporter_settings settings = {.filter = options->filter,
						   .on_vector = on_vector,
						   .on_loss = on_loss,
						   .free_user = free,
						   .user = copy};
	const int rc = monitor_start_export(monitor, &settings, error);

	if (rc)
		free(copy);
	return rc;
}
