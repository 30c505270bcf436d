/*
 * An incident as JSON, shared by all the notifications that carry it. A message is immutable and
 * reference-counted, and any thread may use it. Private to this directory.
 */
#pragma once

#include <stdatomic.h>

#include "util/util.h"

struct hook_message {
	atomic_uint reference_count;
	size_t size;
	char text[];
};

/* Each returns NULL when memory runs out. */
struct hook_message *hook_message_new(const char *text);
/* `page_url` may be NULL. */
struct hook_message *hook_message_format(const struct trumpet_incident *incident,
					 const char *page_url);
/*
 * Returns a reference to a message whose state is "closed". That is `message` itself, unless the
 * incident's close was never reported, and `message` is therefore still that of its open.
 */
struct hook_message *hook_message_as_closed(struct hook_message *message, uint64_t closed_ns);

struct hook_message *hook_message_ref(struct hook_message *message);
/* `message` may be NULL. */
void hook_message_unref(struct hook_message *message);

/* Computes notification_record.subject, which is the same in every process. False on ENOMEM. */
bool hook_compute_subject(const struct trumpet_incident *incident, uint64_t *subject);
