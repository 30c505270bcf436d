/*
 * Keeps one kind of object current in a model, by the API's list and watch protocol: a paged list,
 * then watches that each resume from the latest resource version or bookmark, and a new list once
 * the server no longer has that version. It does no I/O and reads no clock; its owner makes the
 * requests. One thread at a time uses a reflector.
 */
#pragma once

#include "kubernetes/json_filter.h"
#include "kubernetes/model.h"
#include "util/buffer.h"

/* Set the first two members, and the others to zeros. */
struct reflector {
	struct kube_model *model;
	enum kube_kind kind;
	bool has_listed; /* a list has been completed */
	bool is_watching;
	struct buffer resource_version, continue_token;

	/* The current request */
	struct json_filter *filter;
	long http_status;
	bool has_page, needs_list;
	size_t event_count;
	struct trumpet_error failure; /* the message is empty unless the response had an error */
};

/* The resource's plural name, such as "pods". */
const char *reflector_get_name(const struct reflector *reflector);

/* Appends the next request's path and query. A watch lasts `timeout_s`. False without memory. */
bool reflector_begin_request(struct reflector *reflector, unsigned timeout_s, struct buffer *url);
/* Takes part of the response's body. False if the request must be aborted. */
bool reflector_feed(struct reflector *reflector, long http_status, const void *bytes, size_t size);
/*
 * `http_status` is 0 if there was no response. Returns 0, -ESTALE if the server has dropped the
 * version and a new list follows, or -EIO with the cause in `failure`.
 */
int reflector_end_request(struct reflector *reflector, long http_status);
void reflector_free(struct reflector *reflector);
