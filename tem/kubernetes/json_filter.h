/*
 * Parses a stream of JSON documents from the API server, and builds only the members that the
 * inventory reads. Those are a few percent of a pod, and building all would take several times as
 * long. One thread at a time uses a filter.
 */
#pragma once

#include <jansson.h>

#include "util/util.h"

struct json_filter;

/* Borrows the document. Returns false to stop the stream. */
typedef bool json_document_fn(void *user, const json_t *document);

/* NULL when memory runs out. */
struct json_filter *json_filter_new(json_document_fn *on_document, void *user);
/* Accepts NULL. */
void json_filter_free(struct json_filter *filter);
/* Accepts any bytes. False if they are not JSON, exceed a limit, or the callback stopped it. */
bool json_filter_feed(struct json_filter *filter, const void *bytes, size_t size);

/* The string at a path of member names, such as "metadata.name"; or "". */
const char *json_get_text(const json_t *object, const char *path);
/* The value there, or NULL. */
const json_t *json_get_path(const json_t *object, const char *path);
