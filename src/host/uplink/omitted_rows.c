#include "host/uplink/omitted_rows.h"

static ALWAYS_INLINE struct row *get_row(const struct omitted_rows *omitted, uint32_t index)
{
	return (struct row *)(omitted->bytes + (size_t)index * omitted->row_size);
}

static ALWAYS_INLINE void append_rows(struct omitted_rows *omitted, uint32_t cell_count,
				      struct unmerged_rows rows, const uint8_t *owners,
				      uint32_t first, uint32_t end)
{
	enum { PREFETCH_BYTES = 1024 };
	const size_t source_size = rows.table->row_size, size = omitted->row_size;
	const char *source = (const char *)row_table_at(rows.table, first);
	char *next = (char *)get_row(omitted, omitted->count);

	for (uint32_t i = first; i < end; i++, source += source_size, next += size) {
		const struct row *from = (const struct row *)source;
		struct row *row = (struct row *)next;

		prefetch(next + PREFETCH_BYTES);
		row->key = from->key;
		for (uint32_t cell = 0; cell < cell_count; cell++)
			row->cells[cell] = from->cells[rows.from[cell]];
	}
	memcpy(omitted->owners + omitted->count, owners + first, end - first);
	omitted->count += end - first;
}

CLONED struct omitted_rows *omitted_rows_new(const struct row_schema *schema,
					     struct unmerged_rows rows, const uint8_t *owners,
					     const struct bound_filter *filter)
{
	const size_t count = rows.table->count - filter->passed.count;
	const size_t row_size = sizeof(struct row) + schema->cell_count * sizeof(union cell);
	const size_t size = sizeof(struct omitted_rows) + count * (row_size + 1);
	struct omitted_rows *omitted = malloc(size);

	if (!omitted)
		return NULL;
	*omitted = (struct omitted_rows){size, .row_size = row_size,
					 .owners = (uint8_t *)omitted->bytes + count * row_size};
	for (uint32_t i = 0, first = 0; i <= filter->passed.count; i++) {
		const uint32_t end =
			i < filter->passed.count ? filter->passed.items[i] : rows.table->count;

		append_rows(omitted, schema->cell_count, rows, owners, first, end);
		first = end + 1;
	}
	omitted->has_shared_groups = memchr(omitted->owners, GROUP_SHARED, count);
	return omitted;
}

static bool has_presence(const struct row_schema *schema, const struct row *row)
{
	for (uint32_t i = 0; i < schema->presence_count; i++)
		if (row->cells[i].number != 0)
			return true;
	return false;
}

void omitted_rows_merge(const struct omitted_rows *omitted, enum group_owner owner,
			struct row_table *table)
{
	for (uint32_t i = 0; i < omitted->count; i++) {
		const struct row *row = get_row(omitted, i);
		const struct flow_key key =
			key_masked(&row->key, &table->schema->masks[row->key.family]);

		if (omitted->owners[i] == owner && has_presence(table->schema, row))
			row_table_merge(table, &key, row);
	}
}
