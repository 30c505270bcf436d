#include "host/uplink/gap_report.h"

void gap_report_free(struct gap_report *report)
{
	gap_report_expire(report, NEVER);
	for (enum gap_cause cause = 0; cause < GAP_CAUSE_COUNT; cause++)
		time_set_free(&report->unsent[cause]);
	VECTOR_FREE(&report->stale_maps);
}

void gap_report_add(struct gap_report *report, enum gap_cause cause, uint64_t from_ns,
		    uint64_t until_ns)
{
	time_set_add(&report->retained[cause], from_ns, until_ns);
	time_set_add(&report->unsent[cause], from_ns, until_ns);
	report->has_unsent = true;
}

bool gap_report_add_stale_map(struct gap_report *report, struct time_range time,
			      struct owned_ranges *ranges, bool is_map_late)
{
	struct stale_map_gap *last =
		report->stale_maps.count ? &report->stale_maps.items[report->stale_maps.count - 1]
					 : NULL;

	if (last && !is_map_late && !last->is_map_late && last->time.from_ns == time.from_ns) {
		time.until_ns = max_u64(time.until_ns, last->time.until_ns);
		owned_ranges_free(&last->ranges);
		report->stale_maps.count--;
	}
	if (!VECTOR_PUSH(&report->stale_maps,
			 (struct stale_map_gap){time, *ranges, is_map_late, false}))
		return false;
	*ranges = (struct owned_ranges){0};
	report->has_unsent = true;
	return true;
}

void gap_report_merge(struct gap_report *report, const struct gap_report *source)
{
	for (enum gap_cause cause = 0; cause < GAP_CAUSE_COUNT; cause++) {
		const struct time_set *set = &source->retained[cause];

		for (size_t i = 0; cause != GAP_BACKLOG && i < time_set_count(set); i++)
			gap_report_add(report, cause, time_set_get(set, i).from_ns,
				       time_set_get(set, i).until_ns);
	}
	VECTOR_FOR_EACH (gap, &source->stale_maps) {
		struct owned_ranges ranges = {0};

		if (!owned_ranges_append(&ranges, &gap->ranges) ||
		    !gap_report_add_stale_map(report, gap->time, &ranges, gap->is_map_late))
			gap_report_add(report, GAP_ADDRESS_CHANGE, gap->time.from_ns,
				       gap->time.until_ns);
		owned_ranges_free(&ranges);
	}
}

void gap_report_send(struct gap_report *report, struct channel *channel, uint64_t released_ns)
{
	const bool is_resend = report->is_resend_due;

	if (!report->has_unsent)
		return;
	for (enum gap_cause cause = 0; cause < GAP_CAUSE_COUNT; cause++) {
		const struct time_set *set =
			&(is_resend ? report->retained : report->unsent)[cause];

		for (size_t i = 0; i < time_set_count(set); i++) {
			const struct time_range time = time_set_get(set, i);

			CHANNEL_WRITE(channel, MESSAGE_GAP, cause, time.from_ns, time.until_ns,
				      is_resend && time.until_ns <= released_ns);
		}
		time_set_free(&report->unsent[cause]);
	}
	VECTOR_FOR_EACH (gap, &report->stale_maps) {
		const struct time_range time = gap->time;

		if (is_resend || !gap->is_sent)
			owned_ranges_encode(CHANNEL_WRITE(channel, MESSAGE_STALE_MAP, time.from_ns,
							  time.until_ns,
							  time.until_ns <= released_ns,
							  gap->is_map_late),
					    &gap->ranges, ENCODING_MAP);
		gap->is_sent = true;
	}
	report->has_unsent = report->is_resend_due = false;
}

void gap_report_expire(struct gap_report *report, uint64_t time_ns)
{
	size_t kept_count = 0;

	for (enum gap_cause cause = 0; cause < GAP_CAUSE_COUNT; cause++)
		time_set_expire(&report->retained[cause], time_ns);
	VECTOR_FOR_EACH (gap, &report->stale_maps) {
		if (gap->time.until_ns > time_ns)
			report->stale_maps.items[kept_count++] = *gap;
		else
			owned_ranges_free(&gap->ranges);
	}
	report->stale_maps.count = kept_count;
}

void gap_report_end_session(struct gap_report *report)
{
	report->has_unsent = report->is_resend_due = true;
}
