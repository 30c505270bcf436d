#include "util/symbol.h"

#include <errno.h>
#include <sodium.h>
#include <stdlib.h>

#include "util/hash.h"
#include "util/map.h"
#include "util/thread.h"

static pthread_mutex_t table_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct map symbols_by_id;
/* The symbols without references, the least recently used first. */
static TAILQ_HEAD(, symbol) released_symbols = TAILQ_HEAD_INITIALIZER(released_symbols);
static size_t released_bytes;

uint64_t symbol_hash(const char *text, size_t size)
{
	/* The key is part of the protocol and of the stored state. */
	static const unsigned char key[crypto_shorthash_siphash24_KEYBYTES] = {0};
	uint64_t hash;

	crypto_shorthash_siphash24((unsigned char *)&hash, (const unsigned char *)text, size, key);
	return le64toh(hash) ?: 1;
}

static void acquire_locked(struct symbol *symbol)
{
	if (symbol->references++)
		return;
	TAILQ_REMOVE(&released_symbols, symbol, in_released);
	released_bytes -= sizeof(*symbol) + symbol->size;
}

static void release_locked(struct symbol *symbol)
{
	if (--symbol->references)
		return;
	TAILQ_INSERT_TAIL(&released_symbols, symbol, in_released);
	released_bytes += sizeof(*symbol) + symbol->size;
}

static void evict_released_symbols(void)
{
	for (struct symbol *oldest = TAILQ_FIRST(&released_symbols), *next;
	     released_bytes > SYMBOL_RETENTION_BYTES; oldest = next) {
		next = TAILQ_NEXT(oldest, in_released);
		acquire_locked(oldest);
		map_delete_id(&symbols_by_id, oldest->id);
	}
}

const struct symbol *symbol_intern(const char *text, size_t size)
{
	const uint64_t id = symbol_hash(text, size);

	LOCK_GUARD(&table_mutex);
	struct symbol *symbol = map_find_by_id(&symbols_by_id, id);

	if (symbol && (symbol->size != size || memcmp(symbol->text, text, size) != 0)) {
		errno = EEXIST;
		return NULL;
	}
	if (symbol) {
		acquire_locked(symbol);
		return symbol;
	}
	symbol = map_get_or_add_id(&symbols_by_id, id, sizeof(*symbol) + size + 1);
	if (!symbol)
		return NULL;
	symbol->size = size;
	symbol->references = 1;
	memcpy(symbol->text, text, size);
	return symbol;
}

const struct symbol *symbol_ref(const struct symbol *symbol)
{
	LOCK_GUARD(&table_mutex);
	acquire_locked((struct symbol *)symbol);
	return symbol;
}

void symbol_unref(const struct symbol *symbol)
{
	if (!symbol)
		return;

	LOCK_GUARD(&table_mutex);
	release_locked((struct symbol *)symbol);
	evict_released_symbols();
}

const char *symbol_find_text(uint64_t id)
{
	LOCK_GUARD(&table_mutex);
	struct symbol *symbol = map_find_by_id(&symbols_by_id, id);

	if (!symbol)
		return NULL;
	acquire_locked(symbol);
	release_locked(symbol);
	return symbol->text;
}
