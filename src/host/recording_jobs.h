/*
 * Copies an incident's packets out of the cores' recorder rings: those present when the incident
 * opens, and then new ones until the job's end. It belongs to the thread that calls host_gather.
 * Each job scans every recorded packet of its time span once.
 */
#pragma once

#include "host/host.h"
#include "protocol/recording.h"

/* How far a recording extends before and after the window that opened its incident. */
constexpr uint64_t RECORDING_MARGIN_NS = 50 * NS_PER_MS;
enum { MAX_RECORDING_JOBS = 16, MAX_RECORDING_PACKETS = 250000 };

struct recording_request {
	uint64_t incident;
	const struct event_def *event; /* NULL if this host does not have it */
	struct flow_key group;
	uint64_t opened_ns;
	/* The group's symbol, or 0, for each attribute among the event's `per` keys, in their
	 * order. */
	uint64_t attribute_keys[FIELD_SLICE - FIELD_ATTRIBUTE];
	/*
	 * A capture has no group or incident. It takes the packets in [from_ns, until_ns) that pass
	 * the event's entire `where`, in one direction, and delivers them in parts.
	 */
	struct {
		uint64_t from_ns, until_ns; /* 0 for an incident */
		uint32_t event_id;
		bool is_last_part; /* set for `on_done` */
	} capture;
};

/* Set all members but `active`, which starts as zeros. */
struct recording_jobs {
	struct host *host;
	/* Called for each request or part. `recording` is valid until it returns. */
	void (*on_done)(void *user, const struct recording_request *request,
			const struct recording *recording);
	void *user;
	VECTOR(struct recording_job *) active;
};

void recording_jobs_start(struct recording_jobs *jobs, const struct recording_request *request);
/* Copies the new packets, and finishes the jobs that end by `watermark_ns` (packet time). */
void recording_jobs_advance(struct recording_jobs *jobs, uint64_t watermark_ns);
/* Ends the captures for which `is_obsolete` holds, without a callback. Returns how many remain. */
size_t recording_jobs_cancel_captures(struct recording_jobs *jobs,
				      bool (*is_obsolete)(void *user,
							  const struct recording_request *request));
/* Fails with -EINVAL if the event's `where` reads something that is not recorded. */
int recording_check_capture(const struct event_def *event, struct trumpet_error *error);
void recording_jobs_free(struct recording_jobs *jobs);
