/*
 * A process's exports: it encodes each record for the targets of its kind, and marks in each stream
 * what was lost. One thread at a time gives it records. Every function but exports_open accepts
 * NULL, which stands for no export.
 */
#pragma once

#include "app/export/stream/transport.h"

struct exports;

/*
 * Copies `owner`, and sets *opened to NULL if its settings have no target. Flows and vectors come
 * from `monitor`, which has no core yet. Close that and then the exports, also after a failure.
 */
int exports_open(const struct export_owner *owner, struct trumpet *monitor, struct exports **opened,
		 struct trumpet_error *error);
/* Sends what is left. Fails if an export failed or lost records; -EPIPE for a closed pipe. */
int exports_close(struct exports *exports, struct trumpet_error *error);

void exports_add_firing(struct exports *exports, const struct trumpet_firing *firing);
void exports_add_incident(struct exports *exports, const struct trumpet_incident *incident);
/* Sends the firings and incidents so far. Those for Kafka are then in the state directory. */
void exports_commit(struct exports *exports);

/* From any thread. */
void exports_put_metrics(const struct exports *exports, struct buffer *out);
