/*
 * A running controller. The detection thread iterates in loop.h, and each request runs on its own
 * thread. A request may use detection's state between server_lock and server_unlock. It holds that
 * lock briefly, and never across disk or client I/O.
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "app/export/hooks/hooks.h"
#include "app/export/http.h"
#include "app/export/series.h"
#include "app/export/stream/exports.h"
#include "controller/controller.h"
#include "history/writer.h"
#include "incident/checkpoint.h"
#include "server/inventory_sources.h"
#include "server/outbox.h"
#include "server/page_url.h"
#include "server/state_log.h"
#include "server/store.h"
#include "server/subscriber.h"
#include "server/watermarks.h"

enum { EVENTS_PER_LOCK = 256 }; /* the most that a request handles without unlocking */

struct server_settings {
	const char *state, *listen;
	bool json, quiet, drop_net_admin;
	uint64_t deadline_ns, forget_after_ns;
	size_t group_memory;
	struct hook_settings hooks;
	struct history_settings history;
	struct http_settings http;
	struct inventory_settings inventory;
	struct export_settings exports;
	const char *page_url;
};

struct staged_watermark {
	uint32_t slot;
	uint64_t resume_ns;
};

struct server {
	const struct server_settings *settings;
	struct state_dir state;
	struct logger logger; /* to standard error, without blocking */
	struct hooks *hooks;
	struct buffer page_url; /* empty if there is no page */
	struct outbox outbox;
	struct exports *exports; /* NULL without --export; guarded by `lock` */
	struct history *history;
	struct state_log *state_log;
	struct series *series; /* NULL without --http */
	atomic_bool is_stopping;
	struct inventory_sources inventory;
	int stop_eventfd; /* readable once is_stopping is set */

	/* Held from planning a change until it is applied. It suffices for reading `catalog`. */
	pthread_mutex_t change_lock;
	struct database *store;
	struct cluster *cluster; /* NULL without --cluster */

	pthread_mutex_t turnstile, lock; /* see server_lock; they guard the members below */
	struct catalog catalog;
	struct controller *controller;
	struct incident_table *incidents; /* the controller's */
	struct buffer checkpoint_log;	  /* entries that are not yet in the state log */
	struct watermark_file *watermarks;
	VECTOR(struct staged_watermark) staged_watermarks; /* of this iteration */
	uint64_t update_period; /* of the last update of open incidents in the history */
	struct {
		struct buffer checkpoint_log;
		struct checkpoint checkpoint; /* points into checkpoint_log */
	} saved;	  /* by earlier controllers; empty once it is restored */
	bool has_started; /* the previous controller's state is fully restored */
	struct subscriber output;
	VECTOR(struct subscriber *) subscribers;
	VECTOR(struct watcher *) watchers; /* the clients of `tem watch` */
	uint64_t now_ns;		   /* Unix time of this iteration */
	uint64_t lines_lost;
	struct log_ratelimit loss_log_limit;
};

/* Returns -EINVAL for a usage error. Call server_close even after a failure. */
int server_open(struct server *server, const struct server_settings *settings,
		struct trumpet_error *error);
/* Runs detection until a stop signal, then tells running requests to end. */
void server_run(struct server *server);
/* Stores the last state, and releases the port and the state directory.  */
void server_close(struct server *server);
/* Call after server_close. Waits until standard output and standard error are drained. */
void server_drain(struct server *server);

void server_lock(struct server *server);
void server_unlock(struct server *server);

/*
 * Takes change_lock, for a caller that plans and stores a change. It fails, without the lock, if
 * changes are not possible now.
 */
int server_lock_changes(struct server *server, struct trumpet_error *error);
void server_unlock_changes(struct server *server);

/* Stores a planned change and then applies it. The caller holds change_lock. */
int server_apply(struct server *server, const struct change *change, struct trumpet_error *error);
/* Reads the hooks, the key and the inventory again. An error changes nothing. `user` is the server.
 */
int server_reload(void *user, struct trumpet_error *error);
