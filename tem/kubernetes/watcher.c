#include "kubernetes/watcher.h"

#include <curl/curl.h>
#include <errno.h>
#include <sodium.h>
#include <stdatomic.h>

#include "kubernetes/config.h"
#include "kubernetes/reflector.h"
#include "util/thread.h"

constexpr uint64_t MIN_BACKOFF_NS = 200 * NS_PER_MS;
constexpr uint64_t MAX_BACKOFF_NS = 15 * NS_PER_S;

/* Watches end at random times, so that several controllers do not renew theirs together. */
enum { MIN_WATCH_S = 300, REQUEST_TIMEOUT_S = 90, CONNECT_TIMEOUT_S = 10, KEEPALIVE_S = 5 };
enum { MAX_RETRY_AFTER_S = 300, RECEIVE_BUFFER_BYTES = 256 << 10 };
enum { HTTP_OK = 200, HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404 };

/* The series of requests for one resource. Times are monotonic. */
struct request_loop {
	struct reflector reflector;
	CURL *curl;
	struct curl_slist *connect_to;
	char curl_error[CURL_ERROR_SIZE];
	bool is_running;
	bool is_unavailable; /* the server refused its list, and the inventory does without it */
	uint64_t started_ns, retry_ns, backoff_ns;
	struct log_ratelimit warning;
};

struct kube_watcher {
	struct kube_watcher_settings settings;
	struct kube_config config;
	struct kube_model *model;
	CURLM *multi;
	struct request_loop loops[KUBE_KIND_COUNT];
	pthread_t thread;
	atomic_bool is_stopping, is_current;
	bool has_published;
	uint64_t published_digest, started_ns;
};

/* Requests */

static long get_http_status(CURL *curl)
{
	long status = 0;

	curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
	return status;
}

static size_t on_response_data(char *bytes, size_t, size_t size, void *user)
{
	struct request_loop *loop = user;

	return reflector_feed(&loop->reflector, get_http_status(loop->curl), bytes, size) ? size
											  : 0;
}

static void set_pem(CURL *curl, CURLoption option, const struct buffer *pem)
{
	struct curl_blob blob = {pem->bytes.items, pem->bytes.count, CURL_BLOB_COPY};

	if (blob.len)
		curl_easy_setopt(curl, option, &blob);
}

static bool is_loopback_host(const char *host)
{
	return !strcasecmp(host, "localhost") || !strcmp(host, "[::1]") ||
	       (!strncmp(host, "127.", 4) && !host[strspn(host, "0123456789.")]);
}

/* Sets the URL, and the options that depend on its host. */
static bool set_destination(struct request_loop *loop, struct kube_config *config, const char *text)
{
	CURLU *url = curl_url();
	char *host = NULL, *final_text = NULL;
	SCOPED_BUFFER route = {0};
	bool ok = url && !curl_url_set(url, CURLUPART_URL, text, 0) &&
		  !curl_url_get(url, CURLUPART_HOST, &host, 0);
	const bool is_loopback = ok && is_loopback_host(host);
	const bool is_private = is_loopback || !strncmp(text, "https:", 6);

	curl_slist_free_all(loop->connect_to);
	loop->connect_to = NULL;
	if (ok && config->tls_server_name.bytes.count) {
		buffer_printf(&route, "::%s:", host);
		ok = (loop->connect_to = curl_slist_append(NULL, buffer_cstr(&route))) &&
		     !curl_url_set(url, CURLUPART_HOST, buffer_cstr(&config->tls_server_name), 0);
	}
	ok = ok && !curl_url_get(url, CURLUPART_URL, &final_text, 0) &&
	     !curl_easy_setopt(loop->curl, CURLOPT_URL, final_text);
	curl_easy_setopt(loop->curl, CURLOPT_CONNECT_TO, loop->connect_to);
	/* As kubectl does, it uses the environment's proxy except for loopback. */
	curl_easy_setopt(loop->curl, CURLOPT_PROXY,
			 config->proxy_url.bytes.count || is_loopback
				 ? buffer_cstr(&config->proxy_url)
				 : NULL);
	curl_easy_setopt(loop->curl, CURLOPT_XOAUTH2_BEARER,
			 is_private && config->token.bytes.count ? buffer_cstr(&config->token)
								 : NULL);
	curl_free(final_text);
	curl_free(host);
	curl_url_cleanup(url);
	return ok;
}

static void set_options(struct request_loop *loop, const struct kube_config *config, long timeout_s)
{
	CURL *curl = loop->curl;

	set_pem(curl, CURLOPT_CAINFO_BLOB, &config->authority);
	set_pem(curl, CURLOPT_SSLCERT_BLOB, &config->certificate);
	set_pem(curl, CURLOPT_SSLKEY_BLOB, &config->key);
	if (config->authority.bytes.count)
		curl_easy_setopt(curl, CURLOPT_CAPATH, NULL);
	curl_easy_setopt(curl, CURLOPT_SSL_VERIFYPEER, config->skips_verification ? 0L : 1L);
	curl_easy_setopt(curl, CURLOPT_SSL_VERIFYHOST, config->skips_verification ? 0L : 2L);
	curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
	/* With a connection for each request, a long list does not delay another resource's watch.
	 */
	curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
	curl_easy_setopt(curl, CURLOPT_USERAGENT, "trumpet/" TRUMPET_VERSION);
	curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
	curl_easy_setopt(curl, CURLOPT_TIMEOUT, timeout_s);
	curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, (long)CONNECT_TIMEOUT_S);
	curl_easy_setopt(curl, CURLOPT_TCP_KEEPALIVE, 1L);
	curl_easy_setopt(curl, CURLOPT_TCP_KEEPIDLE, (long)KEEPALIVE_S);
	curl_easy_setopt(curl, CURLOPT_TCP_KEEPINTVL, (long)KEEPALIVE_S);
	curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BUFFER_BYTES);
	curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, loop->curl_error);
	curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_response_data);
	curl_easy_setopt(curl, CURLOPT_WRITEDATA, loop);
	curl_easy_setopt(curl, CURLOPT_PRIVATE, loop);
}

/* Tokens and certificates are rotated in their files. Resource versions belong to one server. */
static void reload_credentials(struct kube_watcher *watcher)
{
	struct kube_config config = {0};

	if (!kube_config_load(watcher->settings.kubeconfig_path, &config, NULL) &&
	    !strcmp(buffer_cstr(&config.server), buffer_cstr(&watcher->config.server))) {
		const struct kube_config previous = watcher->config;

		watcher->config = config;
		config = previous;
	}
	kube_config_free(&config);
}

static void schedule_retry(struct request_loop *loop, uint64_t now_ns)
{
	curl_off_t retry_after_s = 0;

	curl_easy_getinfo(loop->curl, CURLINFO_RETRY_AFTER, &retry_after_s);
	loop->backoff_ns = min_u64(max_u64(2 * loop->backoff_ns, MIN_BACKOFF_NS), MAX_BACKOFF_NS);
	loop->retry_ns =
		now_ns +
		max_u64(min_u64(retry_after_s, MAX_RETRY_AFTER_S) * NS_PER_S,
			loop->backoff_ns / 2 +
				randombytes_uniform(loop->backoff_ns / 2 / NS_PER_MS) * NS_PER_MS);
}

static void finish_request(struct kube_watcher *watcher, struct request_loop *loop, CURLcode result)
{
	struct reflector *reflector = &loop->reflector;
	const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);
	const bool was_watch = reflector->is_watching;
	const bool has_transport_error = result && result != CURLE_WRITE_ERROR;
	const int rc = reflector_end_request(reflector, get_http_status(loop->curl));
	const long status = reflector->http_status;

	loop->is_running = false;
	loop->is_unavailable |= reflector->kind != KUBE_POD &&
				(status == HTTP_FORBIDDEN || status == HTTP_NOT_FOUND);
	if (was_watch && get_http_status(loop->curl) == HTTP_OK &&
	    (reflector->event_count || now_ns > loop->started_ns + NS_PER_S))
		loop->backoff_ns = 0;
	else if (was_watch || rc)
		schedule_retry(loop, now_ns);
	if (rc == -ESTALE)
		logger_printf(
			watcher->settings.logger, TRUMPET_LOG_INFO,
			"Kubernetes: the resource version of %s has expired; listing them again",
			reflector_get_name(reflector));
	else if (rc || has_transport_error)
		logger_warn_ratelimited(watcher->settings.logger, &loop->warning, now_ns,
					"Kubernetes: cannot %s %s at %s: %s",
					was_watch ? "watch" : "list", reflector_get_name(reflector),
					buffer_cstr(&watcher->config.server),
					!has_transport_error ? reflector->failure.message
					: *loop->curl_error  ? loop->curl_error
							     : curl_easy_strerror(result));
	if (rc == -EIO && loop->retry_ns <= now_ns)
		schedule_retry(loop, now_ns);
}

static void start_request(struct kube_watcher *watcher, struct request_loop *loop)
{
	const unsigned watch_s = MIN_WATCH_S + randombytes_uniform(MIN_WATCH_S);
	SCOPED_BUFFER url = {0};

	reload_credentials(watcher);
	curl_easy_reset(loop->curl);
	*loop->curl_error = 0;
	loop->started_ns = clock_get_ns(CLOCK_MONOTONIC);
	set_options(loop, &watcher->config,
		    REQUEST_TIMEOUT_S + (loop->reflector.is_watching ? watch_s : 0));
	buffer_puts(&url, buffer_cstr(&watcher->config.server));
	loop->is_running = reflector_begin_request(&loop->reflector, watch_s, &url) &&
			   set_destination(loop, &watcher->config, buffer_cstr(&url)) &&
			   !curl_multi_add_handle(watcher->multi, loop->curl);
	if (!loop->is_running)
		finish_request(watcher, loop,
			       url.failed ? CURLE_OUT_OF_MEMORY : CURLE_URL_MALFORMAT);
}

/* The thread */

static void collect_finished_requests(struct kube_watcher *watcher)
{
	int queued_count;

	for (const CURLMsg *message;
	     (message = curl_multi_info_read(watcher->multi, &queued_count));) {
		const CURLcode result = message->data.result;
		struct request_loop *loop;

		curl_easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, (char **)&loop);
		curl_multi_remove_handle(watcher->multi, loop->curl);
		finish_request(watcher, loop, result);
	}
}

static void publish_changes(struct kube_watcher *watcher)
{
	const struct inventory *inventory = kube_model_get_inventory(watcher->model);
	bool is_complete = true, is_current = true;

	for (const struct request_loop *loop = watcher->loops;
	     loop < watcher->loops + KUBE_KIND_COUNT; loop++) {
		is_complete &= loop->reflector.has_listed || loop->is_unavailable;
		is_current &= loop->is_running && loop->reflector.is_watching &&
			      get_http_status(loop->curl) == HTTP_OK;
	}
	watcher->is_current = is_current;
	if (!is_complete || (watcher->has_published &&
			     inventory_get_digest(inventory) == watcher->published_digest))
		return;
	watcher->settings.on_inventory(watcher->settings.user, inventory);
	watcher->published_digest = inventory_get_digest(inventory);
	if (!watcher->has_published)
		logger_printf(watcher->settings.logger, TRUMPET_LOG_INFO,
			      "Kubernetes: loaded %zu pods, %zu services and %zu nodes in %.2f s",
			      kube_model_count_objects(watcher->model, KUBE_POD),
			      kube_model_count_objects(watcher->model, KUBE_SERVICE),
			      kube_model_count_objects(watcher->model, KUBE_NODE),
			      (double)(clock_get_ns(CLOCK_MONOTONIC) - watcher->started_ns) /
				      NS_PER_S);
	watcher->has_published = true;
}

/* Returns the ms until a request is next due. */
static int start_due_requests(struct kube_watcher *watcher)
{
	const uint64_t now_ns = clock_get_ns(CLOCK_MONOTONIC);
	uint64_t wait_ns = MAX_BACKOFF_NS;

	for (struct request_loop *loop = watcher->loops; loop < watcher->loops + KUBE_KIND_COUNT;
	     loop++) {
		if (!loop->is_running && loop->retry_ns <= now_ns)
			start_request(watcher, loop);
		if (!loop->is_running)
			wait_ns = min_u64(wait_ns, sub_saturate_u64(loop->retry_ns, now_ns));
	}
	return (int)(wait_ns / NS_PER_MS) + 1;
}

static void *run_watcher(void *argument)
{
	struct kube_watcher *watcher = argument;
	int running_count;

	watcher->started_ns = clock_get_ns(CLOCK_MONOTONIC);
	while (!watcher->is_stopping) {
		curl_multi_poll(watcher->multi, NULL, 0, start_due_requests(watcher), NULL);
		curl_multi_perform(watcher->multi, &running_count);
		collect_finished_requests(watcher);
		publish_changes(watcher);
	}
	return NULL;
}

int kube_watcher_new(const struct kube_watcher_settings *settings, struct kube_watcher **result,
		     struct trumpet_error *error)
{
	struct kube_watcher *watcher = calloc(1, sizeof(*watcher));

	if (!watcher)
		return error_no_memory(error);
	curl_global_init(CURL_GLOBAL_DEFAULT);
	watcher->settings = *settings;

	bool ok = (watcher->model = kube_model_new()) && (watcher->multi = curl_multi_init());

	for (enum kube_kind kind = 0; ok && kind < KUBE_KIND_COUNT; kind++) {
		watcher->loops[kind].reflector = (struct reflector){watcher->model, .kind = kind};
		ok = (watcher->loops[kind].curl = curl_easy_init());
	}

	const int rc = ok ? kube_config_load(settings->kubeconfig_path, &watcher->config, error)
			  : error_no_memory(error);

	if (rc)
		kube_watcher_free(watcher);
	else
		*result = watcher;
	return rc;
}

int kube_watcher_start(struct kube_watcher *watcher, struct trumpet_error *error)
{
	return thread_start(&watcher->thread, "tem-kubernetes", run_watcher, watcher, error);
}

void kube_watcher_free(struct kube_watcher *watcher)
{
	if (!watcher)
		return;
	watcher->is_stopping = true;
	if (watcher->thread)
		curl_multi_wakeup(watcher->multi);
	thread_join(&watcher->thread);
	for (struct request_loop *loop = watcher->loops; loop < watcher->loops + KUBE_KIND_COUNT;
	     loop++) {
		if (loop->is_running)
			curl_multi_remove_handle(watcher->multi, loop->curl);
		curl_easy_cleanup(loop->curl);
		curl_slist_free_all(loop->connect_to);
		reflector_free(&loop->reflector);
	}
	curl_multi_cleanup(watcher->multi);
	kube_model_free(watcher->model);
	kube_config_free(&watcher->config);
	free(watcher);
}

bool kube_watcher_is_current(const struct kube_watcher *watcher)
{
	return watcher->is_current;
}
