/*
 * The thread that reads the capture. It passes each record through the tracker, gives the frames
 * that count to the workers, advances the monitor's time and reports every gap.
 *
 * The kernel keeps the records and their times, so the thread sleeps between passes, and wakes when
 * a window ends. It never allocates, locks or logs.
 */
#pragma once

#include "guest_detector.h"
#include "netdev_watcher.h"
#include "tracker.h"
#include "workers.h"

struct ring_reader;

/* What the interfaces of one --interface option have counted, copies included. */
struct pattern_counters {
	_Atomic uint64_t received_count; /* only the reader writes it */
	_Atomic uint64_t dropped_count;
};

/* What these point to must outlive the reader. */
struct ring_reader_settings {
	struct iface_capture *capture;
	struct netdev_watcher *watcher;
	struct worker_pool *workers;
	struct pattern_counters *counters; /* one for each pattern */
	size_t ring_size;
	struct guest_detector *detector; /* NULL unless the host derives which addresses it owns */
	const struct port_roles *roles;
};

/* Starts the capture and the reader's thread. */
int ring_reader_start(const struct ring_reader_settings *settings, struct ring_reader **started,
		      struct trumpet_error *error);
/*
 * Measures the frames up to now, ends the thread and frees the reader. Fails if the thread had
 * already ended, in which case it has called stop_request.
 */
int ring_reader_stop(struct ring_reader *reader, struct trumpet_error *error);

/* Any thread may call these. */

/* NICs have dropped `count` frames since the CLOCK_MONOTONIC time `from_ns`. */
void ring_reader_report_drops(struct ring_reader *reader, uint64_t count, uint64_t from_ns);
uint64_t ring_reader_get_cpu_time_ns(const struct ring_reader *reader);
