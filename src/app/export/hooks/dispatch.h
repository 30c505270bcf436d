/* The set of hooks, which hooks.c manages and dispatch.c fills. Private to this directory. */
#pragma once

#include "app/export/hooks/hook.h"

/* The context's lock protects the other members. */
struct hooks {
	struct hook_context context;
	struct hook_writer writer;
	struct hook_config config;
	TAILQ_HEAD(, hook) all;
	struct map reserved;	  /* notifications, by their incident */
	struct map dropped_opens; /* the ids of open incidents whose closes were not reserved */
};

/* Queues a stored notification again. The caller holds the lock. False when memory runs out. */
bool dispatch_restore(struct hooks *hooks, struct hook *hook,
		      const struct notification_record *record);
