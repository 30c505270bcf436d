/*
 * The hooks' undelivered notifications, in the SQLite database `notifications.db` of the state
 * directory. It implements struct hook_storage, for one thread at a time. The file is created at
 * the first write. A write survives kill -9 without waiting for the disk, so a power failure may
 * lose the latest ones.
 */
#pragma once

#include "app/export/hooks/storage.h"
#include "state.h"
#include "util/wire.h"

/* Zero-initialise it, and set `state`. */
struct outbox {
	const struct state_dir *state;
	struct database *database;
};

/* `argument` is a struct outbox. */
int outbox_load(void *argument, notification_visitor *visit, void *user,
		struct trumpet_error *error);
int outbox_write(void *argument, const struct notification_record *records, size_t count,
		 struct trumpet_error *error);
void outbox_close(struct outbox *outbox);

/* A record as bytes, for the state log. The decoded strings point into `in`, which may fail. */
void outbox_encode_record(struct buffer *out, const struct notification_record *record);
struct notification_record outbox_decode_record(struct wire_reader *in);
