#include "util/gap.h"

void gap_describe(struct buffer *out, const char *cause, const char *host, uint64_t event_count)
{
	static const char *const phrases[GAP_CAUSE_COUNT] = {
		[GAP_DOWN] = "is down or behind",
		[GAP_DROPS] = "is dropping packets",
		[GAP_CLOCK] = "has a stepped clock",
		[GAP_FLOW_TABLE] = "has a full flow table",
		[GAP_GROUP_MEMORY] = "has used up --group-memory",
		[GAP_BACKLOG] = "discarded windows that were not collected",
		[GAP_ADDRESS_CHANGE] = "has an address that the map lags behind",
		[GAP_INCIDENT_LIMIT] = "has too many incidents",
		[GAP_INVENTORY] = "has a stale inventory",
	};
	const char *phrase = NULL;

	for (enum gap_cause candidate = 0; candidate < GAP_CAUSE_COUNT; candidate++)
		if (!strcmp(cause, gap_cause_name(candidate)))
			phrase = phrases[candidate];
	buffer_put_escaped(out, *host ? host : "the controller");
	buffer_puts(out, " ");
	buffer_put_escaped(out, phrase ?: cause);
	buffer_printf(out, "; %s event%s may fail to fire", COUNT_TEXT(event_count),
		      PLURAL_SUFFIX(event_count));
}
