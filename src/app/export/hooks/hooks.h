/*
 * Delivers incidents to the programs and URLs that an operator's settings name. An event can only
 * name a hook, never say what it does.
 *
 * Each hook has a thread of its own, so one that hangs does not delay detection. Memory for an
 * incident's closes is reserved before its opens are queued: a hook at its memory limit drops new
 * opens, and never the close of an open that was queued. queue.h has the order of delivery.
 * Delivery is at least once.
 *
 * The functions from hooks_notify to hooks_commit are for one thread at a time, and never wait for
 * I/O. Any thread may call the other functions between hooks_open and hooks_close. New threads
 * inherit the CPU affinity of the caller of hooks_open or hooks_swap_config.
 */
#pragma once

#include "app/export/hooks/config.h"
#include "app/export/hooks/storage.h"
#include "util/buffer.h"
#include "util/log.h"

struct hooks;

/* Its pointers must stay valid until hooks_close. */
struct hook_owner {
	struct logger logger;	     /* called on any thread */
	const char *instance;	     /* the `instance` label of alerts, or NULL for none */
	struct hook_storage storage; /* all zeros: notifications do not outlive the process */
	const char *page_url; /* an incident's link is this, `#` and its number; NULL for none */
};

/* Fails with -EINVAL for a definition that cannot work. Stored notifications are queued again. */
int hooks_open(const struct hook_settings *settings, const struct hook_owner *owner,
	       struct hooks **opened, struct trumpet_error *error);
/*
 * Delivers for up to two seconds more. Without storage it continues, for up to a minute, while
 * closes are queued and being delivered. `hooks` may be NULL.
 */
void hooks_close(struct hooks *hooks);

/*
 * Exchanges the hooks' configuration with `config`, or fails and changes neither. Queued
 * notifications go to the new target of their hook's name, or to its last one if it has none.
 * Exchanging them back cannot fail.
 */
int hooks_swap_config(struct hooks *hooks, struct hook_config *config, struct trumpet_error *error);
/* As hook_config_check_event, for the present configuration. */
int hooks_check_event(struct hooks *hooks, const struct event_def *event,
		      struct trumpet_error *error);

/* Call it for every incident that opens or closes. */
void hooks_notify(struct hooks *hooks, const struct trumpet_incident *incident);
/*
 * Call it for an incident that an earlier process opened and that is still open. It runs no program
 * or webhook, renews the incident's alerts, and reserves its closes.
 */
void hooks_resume(struct hooks *hooks, const struct trumpet_incident *incident);
/*
 * Call it once, after the last hooks_resume and before any incident opens. It delivers the stored
 * closes of the incidents that were not resumed, since nothing else will close them.
 */
void hooks_close_orphans(struct hooks *hooks);

/*
 * These two keep the notifications consistent with the incidents that the owner saves, whenever it
 * is killed. It saves the visited records atomically with its incidents, and then commits. Only
 * then are they stored, which their opens wait for. Before the next hooks_open, it passes to the
 * storage's `write` those that it saved with a `sequence` of at least `stored_sequence`.
 *
 * The visit covers the changes since the last commit, or with `is_snapshot` all that are not
 * stored.
 */
void hooks_visit_unstored(struct hooks *hooks, bool is_snapshot, notification_visitor *visit,
			  void *user);
void hooks_commit(struct hooks *hooks);

/* Appends each hook's counters in Prometheus's text format. */
void hooks_expose_metrics(struct hooks *hooks, struct buffer *out);
