#include "kubernetes/json_filter.h"

#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_parse.h>

/* The API server stores no object above 3 MiB, and a page of pods keeps some 30,000 values. */
enum {
	MAX_DEPTH = 32,
	MAX_KEY_BYTES = 512,
	MAX_STRING_BYTES = 8 << 20,
	MAX_KEPT_VALUES = 10000000
};

struct json_filter {
	yajl_handle parser;
	json_document_fn *on_document;
	void *user;
	struct {
		json_t *value; /* the first owns the others */
		bool keeps_all;
	} open[MAX_DEPTH];
	size_t depth, kept_count;
	size_t skip_depth; /* the open containers of a value that is being skipped */
	size_t bytes_since_value;
	bool skips_next;
	char key[MAX_KEY_BYTES];
};

static bool is_kept_member(const char *key)
{
	/* Sorted, for bsearch. */
	static const char names[][20] = {
		"address",
		"addresses",
		"clusterIP",
		"clusterIPs",
		"code",
		"continue",
		"controller",
		"creationTimestamp",
		"deletionTimestamp",
		"endpoints",
		"externalIPs",
		"hostNetwork",
		"ingress",
		"ip",
		"items",
		"kind",
		"labels",
		"loadBalancer",
		"message",
		"metadata",
		"name",
		"namespace",
		"nodeName",
		"object",
		"ownerReferences",
		"phase",
		"podIP",
		"podIPs",
		"resourceVersion",
		"selector",
		"spec",
		"status",
		"type",
	};

	return bsearch(key, names, ARRAY_SIZE(names), sizeof(*names),
		       (int (*)(const void *, const void *))strcmp);
}

/* Whether the value that starts here is left out. */
static bool skip_value(struct json_filter *filter)
{
	const bool is_skipped = filter->skip_depth || filter->skips_next;

	filter->skips_next = false;
	filter->bytes_since_value = 0;
	return is_skipped;
}

/* Takes the reference to `value`, and adds it to the innermost open container. */
static bool add_value(struct json_filter *filter, json_t *value)
{
	json_t *parent = filter->depth ? filter->open[filter->depth - 1].value : NULL;

	if (!parent || ++filter->kept_count > MAX_KEPT_VALUES) {
		json_decref(value);
		return false;
	}
	return !(json_is_array(parent) ? json_array_append_new(parent, value)
				       : json_object_set_new_nocheck(parent, filter->key, value));
}

static int on_null(void *filter)
{
	return skip_value(filter) || add_value(filter, json_null());
}

static int on_boolean(void *filter, int value)
{
	return skip_value(filter) || add_value(filter, json_boolean(value));
}

/* The only number that is read is a status code, so numbers are kept as text. */
static int on_number(void *filter, const char *text, size_t size)
{
	return skip_value(filter) || add_value(filter, json_stringn(text, size));
}

static int on_string(void *filter, const unsigned char *text, size_t size)
{
	return on_number(filter, (const char *)text, size);
}

static int on_key(void *user, const unsigned char *text, size_t size)
{
	struct json_filter *filter = user;

	if (filter->skip_depth)
		return true;
	*(char *)mempcpy(filter->key, text, size < MAX_KEY_BYTES ? size : 0) = 0;
	filter->skips_next =
		!filter->open[filter->depth - 1].keeps_all && !is_kept_member(filter->key);
	return true;
}

static bool open_container(struct json_filter *filter, json_t *(*create)(void))
{
	if (skip_value(filter))
		return ++filter->skip_depth < MAX_KEPT_VALUES;

	json_t *value = filter->depth < MAX_DEPTH ? create() : NULL;

	if (!value || (filter->depth && !add_value(filter, value)))
		return false;
	filter->open[filter->depth].value = value;
	filter->open[filter->depth].keeps_all = filter->depth && (!strcmp(filter->key, "labels") ||
								  !strcmp(filter->key, "selector"));
	filter->depth++;
	return true;
}

static int on_object_start(void *filter)
{
	return open_container(filter, json_object);
}

static int on_array_start(void *filter)
{
	return open_container(filter, json_array);
}

static int on_container_end(void *user)
{
	struct json_filter *filter = user;

	if (filter->skip_depth) {
		filter->skip_depth--;
		return true;
	}
	if (--filter->depth)
		return true;

	const bool continues = filter->on_document(filter->user, filter->open[0].value);

	json_decref(filter->open[0].value);
	filter->kept_count = 0;
	return continues;
}

struct json_filter *json_filter_new(json_document_fn *on_document, void *user)
{
	static const yajl_callbacks callbacks = {.yajl_null = on_null,
						 .yajl_boolean = on_boolean,
						 .yajl_number = on_number,
						 .yajl_string = on_string,
						 .yajl_start_map = on_object_start,
						 .yajl_map_key = on_key,
						 .yajl_end_map = on_container_end,
						 .yajl_start_array = on_array_start,
						 .yajl_end_array = on_container_end};
	struct json_filter *filter = calloc(1, sizeof(*filter));

	if (!filter || !(filter->parser = yajl_alloc(&callbacks, NULL, filter))) {
		free(filter);
		return NULL;
	}
	filter->on_document = on_document;
	filter->user = user;
	yajl_config(filter->parser, yajl_allow_multiple_values, 1);
	yajl_config(filter->parser, yajl_dont_validate_strings,
		    1); /* Jansson checks those it keeps */
	return filter;
}

void json_filter_free(struct json_filter *filter)
{
	if (!filter)
		return;
	if (filter->depth)
		json_decref(filter->open[0].value);
	yajl_free(filter->parser);
	free(filter);
}

bool json_filter_feed(struct json_filter *filter, const void *bytes, size_t size)
{
	filter->bytes_since_value += size;
	return yajl_parse(filter->parser, bytes, size) == yajl_status_ok &&
	       filter->bytes_since_value <= MAX_STRING_BYTES;
}

const json_t *json_get_path(const json_t *object, const char *path)
{
	const size_t size = strcspn(path, ".");
	const json_t *member = json_object_getn(object, path, size);

	return path[size] ? json_get_path(member, path + size + 1) : member;
}

const char *json_get_text(const json_t *object, const char *path)
{
	return json_string_value(json_get_path(object, path)) ?: "";
}
