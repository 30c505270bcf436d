#include "packet/interfaces.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "util/map.h"
#include "util/symbol.h"

struct interface_entry {
	_Atomic uint64_t symbol; /* stored with release, after `name` */
	char name[INTERFACE_NAME_BYTES];
	const struct symbol *held_symbol;
	uint32_t references;
};

static struct interface_entry entries[UINT16_MAX + 1];
static struct map entries_by_symbol;
static uint16_t last_id;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

uint64_t interface_get_symbol(uint16_t id)
{
	return atomic_load_explicit(&entries[id].symbol, memory_order_acquire);
}

const char *interface_get_name(uint16_t id)
{
	return interface_get_symbol(id) ? entries[id].name : NULL;
}

static bool has_symbol(const void *entry, const void *symbol)
{
	return ((const struct interface_entry *)entry)->held_symbol == symbol;
}

/* Gives `symbol` the next id that has no references. NULL if there is none, or memory runs out. */
static struct interface_entry *add_entry(const struct symbol *symbol)
{
	uint32_t tried_count = 0;

	while (!++last_id || entries[last_id].references)
		if (++tried_count > UINT16_MAX)
			return NULL;

	struct interface_entry *entry = &entries[last_id];

	if (entry->held_symbol)
		map_remove(&entries_by_symbol, entry->held_symbol->id, entry);
	symbol_unref(entry->held_symbol);
	entry->held_symbol = NULL;
	if (!map_add(&entries_by_symbol, symbol->id, entry))
		return NULL;
	entry->held_symbol = symbol_ref(symbol);
	memcpy(entry->name, symbol->text, symbol->size + 1);
	atomic_store_explicit(&entry->symbol, symbol->id, memory_order_release);
	return entry;
}

uint16_t trumpet_interface_open(const char *name)
{
	const struct symbol *symbol = symbol_intern(name, strnlen(name, INTERFACE_NAME_BYTES - 1));

	if (!symbol)
		return 0;
	pthread_mutex_lock(&lock);

	struct interface_entry *entry =
		map_find(&entries_by_symbol, symbol->id, has_symbol, symbol) ?: add_entry(symbol);

	if (entry)
		entry->references++;
	pthread_mutex_unlock(&lock);
	symbol_unref(symbol);
	return entry ? entry - entries : 0;
}

void trumpet_interface_close(uint16_t id)
{
	pthread_mutex_lock(&lock);
	entries[id].references -= entries[id].references != 0;
	pthread_mutex_unlock(&lock);
}
