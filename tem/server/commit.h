/*
 * Stores the changes of a loop iteration, which restore.h reads after a restart. Call these between
 * server_lock and server_unlock. None waits for the disk.
 */
#pragma once

#include "server/server.h"

/* Sets the watermark of the event in `slot` at the next commit. */
void server_stage_watermark(struct server *server, uint32_t slot, uint64_t resume_ns);
/* Keeps later controllers from reusing the id. Call it before the id leaves the process. */
void server_reserve_id(struct server *server, uint64_t incident_id);
/* Stores what has changed since the last call. */
void server_commit(struct server *server);
/* Stores a full snapshot, at shutdown. */
void server_commit_final(struct server *server);
