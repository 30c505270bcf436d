/*
 * Encodes the state that outlives a controller as a log of keyed entries. A later entry replaces an
 * earlier one with the same key, so saving a change costs one entry. The caller stores the log's
 * bytes. Not thread-safe. The values of checkpoint_kind are a stored format.
 */
#pragma once

#include "util/map.h"
#include "util/wire.h"

enum checkpoint_kind {
	CHECKPOINT_NEXT_ID,	 /* of an incident */
	CHECKPOINT_INCIDENT,	 /* by its number */
	CHECKPOINT_INSTANCE,	 /* by the installed event's name */
	CHECKPOINT_GAP,		 /* by host and cause */
	CHECKPOINT_EVENT,	 /* by name: from the controller's `save_event` */
	CHECKPOINT_WATERMARK,	 /* by name: the end of the last window that was judged */
	CHECKPOINT_NOTIFICATION, /* by id: one that the hooks' storage may lack */
};

struct checkpoint_key {
	enum checkpoint_kind kind;
	const char *name; /* "" if `number` alone identifies the entry */
	uint64_t number;
};

#define CHECKPOINT_NEXT_ID_KEY ((struct checkpoint_key){CHECKPOINT_NEXT_ID, "", 0})

/* A value of size 0 removes the key. */
void checkpoint_put(struct buffer *log, struct checkpoint_key key, const void *value, size_t size);
void checkpoint_put_number(struct buffer *log, struct checkpoint_key key, uint64_t value);
/* Appends the contents of `value`, and clears it. */
void checkpoint_put_buffer(struct buffer *log, struct checkpoint_key key, struct buffer *value);

struct checkpoint_entry {
	struct checkpoint_key key;
	struct wire_reader value; /* empty if a later entry replaced or removed it */
};

/* Describes a checkpoint whose latest entries were lost, as on a full disk. All zeros is no loss.
 */
struct checkpoint_loss {
	uint64_t until_ns; /* the time of the last lost entry */
	/* Whether a lost entry is known to have closed the incident. */
	bool (*is_closed)(void *user, uint64_t incident_id);
	void *user;
};

static inline bool checkpoint_loss_has_closed(const struct checkpoint_loss *loss, uint64_t id)
{
	return loss->is_closed && loss->is_closed(loss->user, id);
}

/* A zeroed checkpoint is empty. */
struct checkpoint {
	VECTOR(struct checkpoint_entry) entries; /* in the order of the log */
	struct map by_key;
	struct checkpoint_loss loss; /* the owner's to set */
};

/*
 * Indexes `log` up to its first corrupt entry. The log's bytes must outlive the checkpoint. Returns
 * false when memory runs out. Free the checkpoint in either case.
 */
bool checkpoint_load(struct checkpoint *checkpoint, const struct buffer *log);
void checkpoint_free(struct checkpoint *checkpoint);
/* Returns 0 if there is no such entry. */
uint64_t checkpoint_get_number(const struct checkpoint *checkpoint, struct checkpoint_key key);
/* Visits the current entries of one kind, in the order in which they were last put. */
void checkpoint_visit(const struct checkpoint *checkpoint, enum checkpoint_kind kind,
		      void (*visit)(void *user, struct checkpoint_entry entry), void *user);
