/*
 * Parses an inventory from CSV, as people and spreadsheets save it; docs/inventory.md has the
 * rules. Stateless, and linear in the size of the text.
 */
#pragma once

#include "inventory/inventory.h"

enum { INVENTORY_CSV_MAX_BYTES = 512 << 20 };

/*
 * Sets *inventory to a new reference. Returns 0, -ENOMEM, or -EINVAL with "ORIGIN:LINE: cause".
 * `text` need not be NUL-terminated.
 */
int inventory_csv_parse(const char *text, size_t size, const char *origin,
			struct inventory **inventory, struct trumpet_error *error);
