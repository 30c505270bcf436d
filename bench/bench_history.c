/* Stores 10 million recorded packets and queries them. bench_history.py runs it. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "history/database.h"
#include "history/writer.h"
#include "util/clock.h"

enum { PACKET_COUNT = 10000000, FLOW_COUNT = 50, SPAN_MS = 100, QUEUE_BYTES = 8 << 20 };

static struct trumpet_error error;

static void exit_on_error(int rc)
{
	if (rc) {
		fprintf(stderr, "%s\n", error.message);
		exit(EXIT_FAILURE);
	}
}

/* Encodes one host's recording: TCP flows, each with `density` packets a millisecond. */
static void encode_recording(struct buffer *out, uint64_t start_ns, uint32_t density)
{
	const size_t count = (size_t)density * SPAN_MS;
	struct trumpet_packet *packets = calloc(count, sizeof(*packets));

	for (uint32_t flow = 0; packets && flow < FLOW_COUNT; flow++) {
		const struct flow_key key = {.src = 0x0a000001 + (flow << 8),
					     .dst = 0x0a800001,
					     .src_port = (uint16_t)random(),
					     .dst_port = 443,
					     .protocol = 6};
		uint32_t seq = (uint32_t)random();

		for (size_t i = 0; i < count; seq += packets[i++].payload) {
			const uint32_t payload = random() % 4 ? 1448 : random() % 1448;

			packets[i] = (struct trumpet_packet){
				.time_ns =
					start_ns + (i * NS_PER_MS + random() % NS_PER_MS) / density,
				.volume = payload + 52,
				.payload = payload,
				.seq = seq,
				.ack = 1,
				.window = 502,
				.ip_id = (uint16_t)(i + 1),
				.ttl = 64,
				.tcp_flags = 0x10,
				.has_tcp = true};
		}
		packet_vector_encode(out, &(struct packet_vector){key, "", packets, count});
	}
	free(packets);
}

/* Returns the elapsed time in seconds. */
static double store_recordings(const struct state_dir *state, const char *uri, uint32_t density,
			       uint64_t start_ns)
{
	const uint64_t recording_count = PACKET_COUNT / (FLOW_COUNT * SPAN_MS * density);
	struct buffer *recordings = calloc(recording_count, sizeof(*recordings));
	struct history *history;

	for (uint64_t i = 0; i < recording_count; i++)
		encode_recording(&recordings[i], start_ns + i * SPAN_MS * NS_PER_MS, density);
	exit_on_error(history_open(state, &(struct history_settings){.database = uri},
				   (struct logger){.on_log = cli_log}, &history, &error));
	exit_on_error(history_start(history, &error));

	const uint64_t begin_ns = clock_get_ns(CLOCK_MONOTONIC);

	for (uint64_t i = 0; i < recording_count; i++) {
		while (history_get_status(history).queued_bytes > QUEUE_BYTES)
			usleep(1000);
		history_add_recording(history, i + 1, "web1", false,
				      (uint8_t *)recordings[i].bytes.items,
				      recordings[i].bytes.count);
		buffer_clear(&recordings[i]);
		history_flush(history, &recordings[i]);
		buffer_free(&recordings[i]);
	}
	while (history_get_status(history).queued_bytes)
		usleep(1000);

	const uint64_t elapsed_ns = clock_get_ns(CLOCK_MONOTONIC) - begin_ns;

	history_stop(history);
	history_free(history);
	free(recordings);
	return (double)elapsed_ns / NS_PER_S;
}

static void time_query(struct database *database, const char *sql)
{
	const uint64_t begin_ns = clock_get_ns(CLOCK_MONOTONIC);
	uint64_t last;

	exit_on_error(
		database_queryf(database, SQL_VISIT(sql_store_u64, &last), &error, "%s", sql));
	printf(" %9.3f", (double)(clock_get_ns(CLOCK_MONOTONIC) - begin_ns) / NS_PER_S);
}

int main(int argc, char **argv)
{
	const uint64_t start_ns = round_down(clock_get_ns(CLOCK_REALTIME), NS_PER_S);
	const char *uri = argc > 3 ? argv[3] : "";
	struct database *database;
	struct buffer flows_query = {0};
	struct state_dir state;
	uint64_t packets, bytes;

	if (argc < 3)
		return fputs("usage: bench_history FOLDER PACKETS-A-MILLISECOND [URI]\n", stderr),
		       2;
	exit_on_error(state_open_exclusive(&state, argv[1], &error));

	const double seconds =
		store_recordings(&state, uri, (uint32_t)strtoul(argv[2], NULL, 10), start_ns);

	exit_on_error(database_open_readonly(&state, &database, &error));
	exit_on_error(database_queryf(database, SQL_VISIT(sql_store_u64, &packets), &error, "%s",
				      "SELECT sum(packets) FROM vectors"));
	exit_on_error(database_queryf(
		database, SQL_VISIT(sql_store_u64, &bytes), &error, "%s",
		*uri ? "SELECT pg_total_relation_size('vectors')"
		     : "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size"));
	printf(" %9.2f %9.1f", (double)packets / seconds / 1e6, (double)bytes / (double)packets);
	time_query(database, "SELECT time_ms / 1000, sum(bytes) FROM vectors GROUP BY 1");
	time_query(database,
		   "SELECT sum(packets) FROM vectors WHERE in_prefix(src, '10.0.16.0/20')");
	buffer_printf(&flows_query,
		      "SELECT DISTINCT src, src_port, dst, dst_port, protocol FROM vectors WHERE "
		      "time_ms BETWEEN %1$" PRIu64 " AND %1$" PRIu64 " + 4",
		      start_ns / NS_PER_MS + 1000);
	time_query(database, buffer_cstr(&flows_query));
	puts("");
	buffer_free(&flows_query);
	database_close(database);
	state_close(&state);
	return 0;
}
