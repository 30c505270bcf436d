/* Packet vectors from a host or a database. Whatever decodes must round-trip unchanged. */
#include "fuzz.h"
#include "incident/flow_ranking.h"
#include "incident/recording_pcapng.h"

static void encode_recording(const struct recording *recording, struct buffer *out)
{
	for (size_t i = 0; i < recording->vectors.count; i++)
		packet_vector_encode(out, &recording->vectors.items[i]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct recording first = {0}, second = {0};
	struct buffer bytes = {0}, captures[2] = {0};
	struct flow_ranking ranking;

	recording_decode(&first, "host", data, size);
	encode_recording(&first, &bytes);
	const int rc = recording_decode(&second, "host", (const uint8_t *)buffer_cstr(&bytes),
					bytes.bytes.count);
	REQUIRE(!rc);
	recording_to_pcapng(&captures[0], &first, NULL);
	recording_to_pcapng(&captures[1], &second, NULL);
	REQUIRE(captures[0].bytes.count == captures[1].bytes.count &&
		!memcmp(captures[0].bytes.items, captures[1].bytes.items, captures[0].bytes.count));
	REQUIRE(flow_ranking_build(&first, &ranking) && ranking.packets == first.packet_count);
	flow_ranking_free(&ranking);
	recording_free(&first);
	recording_free(&second);
	buffer_free(&bytes);
	buffer_free(&captures[0]);
	buffer_free(&captures[1]);
	return 0;
}
