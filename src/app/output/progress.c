#include "app/output/progress.h"

#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "util/buffer.h"

/* The bar is redrawn once a step, some tens of milliseconds of work. Shorter jobs show none. */
enum { STEP_BYTES = 64 << 20, STEP_PACKETS = 1 << 20, BAR_WIDTH = 30 };

static atomic_bool is_drawn;

void progress_update(uint64_t bytes, uint64_t total_bytes, uint64_t packets)
{
	static uint64_t last_bytes, last_packets;
	SCOPED_BUFFER line = {0};

	if (bytes - last_bytes < STEP_BYTES && packets - last_packets < STEP_PACKETS)
		return;
	last_bytes = bytes;
	last_packets = packets;
	if (!isatty(STDERR_FILENO))
		return;

	buffer_puts(&line, "\r");
	if (total_bytes) {
		const unsigned percent = (unsigned)min_u64(bytes * 100 / total_bytes, 100);

		buffer_puts(&line, "[");
		for (unsigned i = 0; i < BAR_WIDTH; i++)
			buffer_puts(&line, i < percent * BAR_WIDTH / 100 ? "#" : "-");
		buffer_printf(&line, "] %3u%%  ", percent);
	}
	fprintf(stderr, "%s%s packets\033[K", buffer_cstr(&line), COUNT_TEXT(packets));
	is_drawn = true;
}

void progress_clear(void)
{
	if (atomic_exchange(&is_drawn, false))
		fputs("\r\033[K", stderr);
}
