#include "plugin/core_memory.h"

#include <sys/mman.h>

#include "datapath/core.h"

/* One transparent huge page. Populating more at once would keep mmap waiting in other threads. */
enum { CHUNK_SIZE = 2 << 20 };

/* The tables follow struct trumpet_core, in the same mapping. */
static char *get_first_chunk(struct trumpet_core *core)
{
	return (char *)next_multiple((uintptr_t)(core + 1), CHUNK_SIZE);
}

static bool has_chunk(const struct trumpet_core *core, const char *chunk)
{
	return (uintptr_t)chunk + CHUNK_SIZE <= (uintptr_t)(core + 1) + core->settings.memory;
}

bool core_memory_release(struct trumpet_core *core)
{
	bool is_released = false;

	/* After mlockall, only the second advice works. It needs Linux 5.18. */
	for (char *chunk = get_first_chunk(core); has_chunk(core, chunk); chunk += CHUNK_SIZE)
		is_released = !*chunk && !memcmp(chunk, chunk + 1, CHUNK_SIZE - 1) &&
			      (!madvise(chunk, CHUNK_SIZE, MADV_DONTNEED) ||
			       !madvise(chunk, CHUNK_SIZE, MADV_DONTNEED_LOCKED));
	return is_released;
}

bool core_memory_is_resident(struct trumpet_core *core)
{
	char *chunk = get_first_chunk(core);
	unsigned char status;

	while (has_chunk(core, chunk + CHUNK_SIZE))
		chunk += CHUNK_SIZE;
	return !has_chunk(core, chunk) || mincore(chunk, 1, &status) || status & 1;
}

void core_memory_populate(struct trumpet_core *core)
{
	for (char *chunk = get_first_chunk(core); has_chunk(core, chunk); chunk += CHUNK_SIZE)
		madvise(chunk, CHUNK_SIZE, MADV_POPULATE_WRITE);
}
