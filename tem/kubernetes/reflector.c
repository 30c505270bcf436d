#include "kubernetes/reflector.h"

#include <curl/curl.h>
#include <errno.h>

enum { PAGE_OBJECTS = 1000, HTTP_OK = 200, HTTP_GONE = 410, HTTP_GATEWAY_TIMEOUT = 504 };

static const struct {
	const char *group, *name, *selector;
} resources[KUBE_KIND_COUNT] = {
	[KUBE_POD] = {"/api/v1", "pods", ""},
	[KUBE_NODE] = {"/api/v1", "nodes", ""},
	[KUBE_SERVICE] = {"/api/v1", "services", ""},
	/* The control plane's slices only repeat the selectors, and lag behind a reused address. */
	[KUBE_ENDPOINT_SLICE] = {"/apis/discovery.k8s.io/v1", "endpointslices",
				 "labelSelector=endpointslice.kubernetes.io%2Fmanaged-by%21%3D"
				 "endpointslice-controller.k8s.io&"},
};

const char *reflector_get_name(const struct reflector *reflector)
{
	return resources[reflector->kind].name;
}

static void set_text(struct buffer *buffer, const char *text)
{
	buffer_clear(buffer);
	buffer_puts(buffer, text);
}

/* Responses */

static bool fail_without_memory(struct reflector *reflector)
{
	reflector->needs_list = true;
	error_no_memory(&reflector->failure);
	return false;
}

static bool handle_status(struct reflector *reflector, const json_t *status)
{
	const char *code = json_get_text(status, "code");

	reflector->http_status = *code ? strtol(code, NULL, 10) : reflector->http_status;
	error_set(&reflector->failure, EIO, "status %ld: %.500s", reflector->http_status,
		  json_get_text(status, "message"));
	return false;
}

static bool handle_page(struct reflector *reflector, const json_t *page)
{
	const json_t *items = json_object_get(page, "items");

	if (reflector->has_page || !*json_get_text(page, "metadata.resourceVersion"))
		return false;
	for (size_t i = 0; i < json_array_size(items); i++)
		if (!kube_model_put(reflector->model, reflector->kind, json_array_get(items, i)))
			return fail_without_memory(reflector);
	reflector->has_page = true;
	set_text(&reflector->resource_version, json_get_text(page, "metadata.resourceVersion"));
	set_text(&reflector->continue_token, json_get_text(page, "metadata.continue"));
	if (reflector->continue_token.failed || reflector->continue_token.bytes.count)
		return !reflector->continue_token.failed || fail_without_memory(reflector);
	if (!kube_model_end_list(reflector->model, reflector->kind))
		return fail_without_memory(reflector);
	reflector->has_listed = true;
	return true;
}

static bool handle_event(struct reflector *reflector, const json_t *event)
{
	const char *type = json_get_text(event, "type");
	const json_t *object = json_object_get(event, "object");
	const char *version = json_get_text(object, "metadata.resourceVersion");

	if (!strcmp(type, "ERROR"))
		return handle_status(reflector, object);
	if (!*version)
		return false;
	if (!strcmp(type, "DELETED")
		    ? !kube_model_remove(reflector->model, reflector->kind, object)
		    : (!strcmp(type, "ADDED") || !strcmp(type, "MODIFIED")) &&
			      !kube_model_put(reflector->model, reflector->kind, object))
		return fail_without_memory(reflector);
	set_text(&reflector->resource_version, version);
	reflector->event_count++;
	return true;
}

static bool on_document(void *user, const json_t *document)
{
	struct reflector *reflector = user;

	if (reflector->http_status != HTTP_OK)
		return handle_status(reflector, document);
	return (reflector->is_watching ? handle_event : handle_page)(reflector, document);
}

/* Requests */

static void append_parameter(struct buffer *url, const char *name, struct buffer *value)
{
	char *escaped = curl_easy_escape(NULL, buffer_cstr(value), 0);

	buffer_printf(url, "&%s=%s", name, escaped ?: "");
	url->failed |= !escaped || value->failed;
	curl_free(escaped);
}

bool reflector_begin_request(struct reflector *reflector, unsigned timeout_s, struct buffer *url)
{
	buffer_printf(url, "%s/%s?%s", resources[reflector->kind].group,
		      resources[reflector->kind].name, resources[reflector->kind].selector);
	if (reflector->is_watching) {
		buffer_printf(url, "watch=true&allowWatchBookmarks=true&timeoutSeconds=%u",
			      timeout_s);
		append_parameter(url, "resourceVersion", &reflector->resource_version);
	} else {
		buffer_printf(url, "limit=%d", PAGE_OBJECTS);
		if (reflector->continue_token.bytes.count)
			append_parameter(url, "continue", &reflector->continue_token);
		else
			kube_model_begin_list(reflector->model, reflector->kind);
	}
	reflector->http_status = 0;
	reflector->has_page = false;
	reflector->needs_list = url->failed;
	reflector->event_count = 0;
	*reflector->failure.message = 0;
	reflector->filter = json_filter_new(on_document, reflector);
	return reflector->filter && !url->failed;
}

bool reflector_feed(struct reflector *reflector, long http_status, const void *bytes, size_t size)
{
	reflector->http_status = http_status;
	if (json_filter_feed(reflector->filter, bytes, size))
		return true;
	if (!*reflector->failure.message && http_status == HTTP_OK) {
		reflector->needs_list = true;
		error_set(&reflector->failure, EIO, "the response is not the API's JSON");
	}
	return false;
}

int reflector_end_request(struct reflector *reflector, long http_status)
{
	const long status = reflector->http_status = reflector->http_status ?: http_status;

	json_filter_free(reflector->filter);
	reflector->filter = NULL;
	/* 504 answers a version that is too new, as after etcd was restored from a backup. */
	if (reflector->needs_list || status == HTTP_GONE || status == HTTP_GATEWAY_TIMEOUT) {
		reflector->is_watching = false;
		buffer_free(&reflector->continue_token);
		buffer_free(&reflector->resource_version);
	} else if (reflector->has_page) {
		reflector->is_watching = !reflector->continue_token.bytes.count;
		return 0;
	}
	if (status == HTTP_GONE)
		return -ESTALE;
	if (*reflector->failure.message)
		return -EIO;
	if (status != HTTP_OK)
		return error_set(&reflector->failure, EIO, "status %ld", status);
	return reflector->is_watching
		       ? 0
		       : error_set(&reflector->failure, EIO, "the list is cut short");
}

void reflector_free(struct reflector *reflector)
{
	json_filter_free(reflector->filter);
	buffer_free(&reflector->resource_version);
	buffer_free(&reflector->continue_token);
}
