/*
 * Symbols: interned strings that keys and filters hold as 64-bit ids. An id is a fixed hash of the
 * text, so it is the same in every process, and needs no coordination to be sent or stored.
 *
 * The table belongs to the process and has a lock, so any thread but a polling core may use it. A
 * group can outlive its symbols' last reference, so the text of an unreferenced symbol remains
 * until SYMBOL_RETENTION_BYTES of others have been released after it.
 */
#pragma once

#include <sys/queue.h>

#include "util/util.h"

enum { SYMBOL_RETENTION_BYTES = 64 << 20 };

struct symbol {
	uint64_t id;
	uint32_t size, references;
	TAILQ_ENTRY(symbol) in_released;
	char text[];
};

/* The id of the text. It is never 0, which stands for no value. */
uint64_t symbol_hash(const char *text, size_t size);

/* Returns a new reference; or NULL, with errno ENOMEM, or EEXIST if another text has the id. */
const struct symbol *symbol_intern(const char *text, size_t size);
const struct symbol *symbol_ref(const struct symbol *symbol);
/* Accepts NULL. */
void symbol_unref(const struct symbol *symbol);

/* NULL if the id is unknown. The call restarts the retention of an unreferenced symbol. */
const char *symbol_find_text(uint64_t id);
