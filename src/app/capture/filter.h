/* A tcpdump expression, which libpcap compiles once for each link type, on first use. */
#pragma once

#include "app/capture/reader.h"

/* Set `expression`, and leave the rest zero. */
struct capture_filter {
	const char *expression;
	VECTOR(struct filter_program) programs;
};

/* Fails with -EINVAL if the expression does not compile for `type`. */
int capture_filter_check(struct capture_filter *filter, struct link_type type,
			 struct trumpet_error *error);
/*
 * Removes the frames that do not match from the reader's batch. If the expression does not compile
 * for a supported link type, it fails, and the batch ends before that frame.
 */
int capture_filter_apply(struct capture_filter *filter, struct capture_reader *reader,
			 uint64_t *filtered_count, struct trumpet_error *error);
void capture_filter_free(struct capture_filter *filter);
