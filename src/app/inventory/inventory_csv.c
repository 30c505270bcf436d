#include "app/inventory/inventory_csv.h"

#include <csv.h>
#include <errno.h>

#include "language/filter_value.h"
#include "language/sets.h"
#include "util/buffer.h"
#include "util/byte_order_mark.h"

#define DELIMITERS ",;\t|"
#define NO_BREAK_SPACE "\xc2\xa0"

/* A spreadsheet may write all of its 16,384 columns, and a title above the header. */
enum { MAX_CELLS = 16384, MAX_HEADER_LINE = 100, NO_COLUMN = MAX_CELLS };

/* Records */

struct csv_reader {
	/* Returns 0 to continue. */
	int (*on_record)(struct csv_reader *reader);
	struct trumpet_error *error;
	int rc;
	size_t line_number; /* on which the record starts */
	bool is_between_records;
	struct buffer text; /* the record's cells, each with a terminator */
	VECTOR(uint32_t) offsets;

	/* The header */
	size_t header_line_number, prefix_column, vni_column, column_count;
	struct {
		size_t index;
		const struct symbol *name;
	} columns[INVENTORY_MAX_ATTRIBUTES];
	struct buffer header_text;

	struct inventory *inventory;
};

static struct span get_cell(const struct csv_reader *reader, size_t column)
{
	const char *text = column < reader->offsets.count
				   ? reader->text.bytes.items + reader->offsets.items[column]
				   : "";

	return (struct span){text, strlen(text)};
}

static struct span trim_blanks(struct span text)
{
	static const char *const blanks[] = {" ",  "\t",	   "\r",
					     "\n", NO_BREAK_SPACE, BYTE_ORDER_MARK};

	for (size_t i = 0; text.size && i < ARRAY_SIZE(blanks);) {
		const size_t size = strlen(blanks[i]);
		const bool is_leading = size <= text.size && !memcmp(text.start, blanks[i], size);

		if (is_leading || (size <= text.size &&
				   !memcmp(text.start + text.size - size, blanks[i], size))) {
			text = (struct span){text.start + (is_leading ? size : 0),
					     text.size - size};
			i = 0;
		} else {
			i++;
		}
	}
	return text;
}

static void on_cell(void *bytes, size_t size, void *user)
{
	struct csv_reader *reader = user;
	const struct span cell = trim_blanks((struct span){bytes ?: "", size});

	if (reader->rc)
		return;
	if (reader->offsets.count == MAX_CELLS)
		reader->rc = error_set(reader->error, EINVAL, "the row has more than %d cells",
				       MAX_CELLS);
	else if (memchr(cell.start, 0, cell.size))
		reader->rc = error_set(reader->error, EINVAL, "the row has a NUL byte");
	else if (!VECTOR_PUSH(&reader->offsets, reader->text.bytes.count))
		reader->rc = error_no_memory(reader->error);
	buffer_append(&reader->text, cell.start, cell.size);
	buffer_append(&reader->text, "", 1);
}

static void on_record_end(int, void *user)
{
	struct csv_reader *reader = user;
	const bool is_blank = reader->text.bytes.count == reader->offsets.count;

	if (!reader->rc && reader->text.failed)
		reader->rc = error_no_memory(reader->error);
	if (!reader->rc && !is_blank)
		reader->rc = reader->on_record(reader);
	buffer_clear(&reader->text);
	reader->offsets.count = 0;
	reader->is_between_records = true;
}

/* libcsv would also take a tab, which may be the delimiter. */
static int is_space(unsigned char character)
{
	return character == ' ';
}

/* With its end, which is LF, CR or both. */
static size_t get_line_size(struct span text)
{
	size_t size = 0;

	while (size < text.size && text.start[size] != '\n' && text.start[size] != '\r')
		size++;
	if (size + 1 < text.size && !memcmp(text.start + size, "\r\n", 2))
		size++;
	return min_u64(size + 1, text.size);
}

static int get_csv_error(struct csv_parser *parser, struct trumpet_error *error)
{
	return csv_error(parser) == CSV_EPARSE
		       ? error_set(error, EINVAL,
				   "a quotation mark is not closed or not at the edge of its cell; "
				   "quote the cell, and double the marks inside it")
		       : error_no_memory(error);
}

/* Feeds libcsv one line at a time, since it does not count lines. Returns reader->rc. */
static int read_records(struct csv_reader *reader, struct span text, char delimiter,
			size_t first_line_number, size_t last_line_number)
{
	struct csv_parser parser;

	csv_init(&parser, CSV_STRICT | CSV_STRICT_FINI | CSV_REPALL_NL);
	csv_set_delim(&parser, delimiter);
	csv_set_space_func(&parser, is_space);
	csv_set_blk_size(&parser, 16 << 10); /* its buffer grows by this much at a time */
	reader->rc = 0;
	reader->is_between_records = true;
	for (size_t number = first_line_number;
	     text.size && !reader->rc && number <= last_line_number; number++) {
		struct span line = {text.start, get_line_size(text)};

		text = (struct span){text.start + line.size, text.size - line.size};
		if (reader->is_between_records) {
			const size_t mark_size = strlen(BYTE_ORDER_MARK);

			if (line.size >= mark_size &&
			    !memcmp(line.start, BYTE_ORDER_MARK, mark_size))
				line = (struct span){line.start + mark_size, line.size - mark_size};
			reader->line_number = number;
			if (reader->header_line_number && !reader->prefix_column && line.size &&
			    *line.start == '#')
				continue;
		}
		reader->is_between_records = false;
		if (csv_parse(&parser, line.start, line.size, on_cell, on_record_end, reader) !=
			    line.size &&
		    !reader->rc)
			reader->rc = get_csv_error(&parser, reader->error);
	}
	if (!reader->rc && csv_fini(&parser, on_cell, on_record_end, reader))
		reader->rc = get_csv_error(&parser, reader->error);
	csv_free(&parser);
	buffer_clear(&reader->text);
	reader->offsets.count = 0;
	return reader->rc;
}

/* The header */

/* "Cost Center" becomes "cost_center". Other characters than ASCII are kept, for the error. */
static void normalize_name(struct span cell, struct buffer *name)
{
	bool needs_separator = false;

	buffer_clear(name);
	for (size_t i = 0; i < cell.size; i++) {
		const char character = cell.start[i] >= 'A' && cell.start[i] <= 'Z'
					       ? (char)(cell.start[i] - 'A' + 'a')
					       : cell.start[i];

		if (!(character & 0x80) && !attribute_is_valid_name(&character, 1)) {
			needs_separator = name->bytes.count;
			continue;
		}
		buffer_append(name, "_", needs_separator);
		buffer_append(name, &character, 1);
		needs_separator = false;
	}
}

/* Returns 1 for a record with a `prefix` cell. */
static int match_header(struct csv_reader *reader)
{
	SCOPED_BUFFER name = {0};

	for (size_t column = 0; column < reader->offsets.count; column++) {
		normalize_name(get_cell(reader, column), &name);
		if (!strcmp(buffer_cstr(&name), "prefix"))
			return 1;
	}
	return 0;
}

static bool has_column(const struct csv_reader *reader, const char *name)
{
	for (size_t i = 0; i < reader->column_count; i++)
		if (!strcmp(reader->columns[i].name->text, name))
			return true;
	return (!strcmp(name, "prefix") && reader->prefix_column != NO_COLUMN) ||
	       (!strcmp(name, "vni") && reader->vni_column != NO_COLUMN);
}

static int add_column(struct csv_reader *reader, size_t column, const char *name)
{
	if (!attribute_is_valid_name(name, strlen(name)))
		return error_set(
			reader->error, EINVAL,
			"the column name `%.*s` must have at most %d characters, all ASCII",
			SPAN_FORMAT(get_cell(reader, column)), ATTRIBUTE_MAX_NAME_BYTES);
	if (has_column(reader, name))
		return error_set(reader->error, EINVAL, "two columns are named `%s`", name);
	if (!strcmp(name, "prefix") || !strcmp(name, "vni")) {
		*(*name == 'p' ? &reader->prefix_column : &reader->vni_column) = column;
		return 0;
	}
	if (reader->column_count == INVENTORY_MAX_ATTRIBUTES)
		return error_set(reader->error, EINVAL, "an inventory has at most %d attributes",
				 INVENTORY_MAX_ATTRIBUTES);

	const struct symbol *symbol = symbol_intern(name, strlen(name));

	if (!symbol)
		return error_no_memory(reader->error);
	reader->columns[reader->column_count].index = column;
	reader->columns[reader->column_count++].name = symbol;
	return 0;
}

static int parse_header(struct csv_reader *reader)
{
	SCOPED_BUFFER name = {0};
	int rc = 0;

	reader->header_line_number = reader->line_number;
	buffer_append(&reader->header_text, reader->text.bytes.items, reader->text.bytes.count);
	for (size_t column = 0; !rc && column < reader->offsets.count; column++) {
		normalize_name(get_cell(reader, column), &name);
		if (name.bytes.count)
			rc = add_column(reader, column, buffer_cstr(&name));
	}
	return rc;
}

/* Rows */

static int parse_prefix(const struct csv_reader *reader, struct inventory_prefix *prefix)
{
	const struct span text = get_cell(reader, reader->prefix_column),
			  vni_text = get_cell(reader, reader->vni_column);
	struct filter_value value, vni = {.range.low = INVENTORY_ANY_VNI};

	if (!text.size)
		return error_set(reader->error, EINVAL, "the row has no prefix");
	if (!strpbrk(text.start, ".:") || strchr(text.start, '-') ||
	    (!strchr(text.start, ':') && !is_digit(*text.start)))
		return error_set(reader->error, EINVAL,
				 "`%.*s` is not an address or a prefix, such as 10.0.0.0/24",
				 SPAN_FORMAT(text));

	const int rc = filter_value_parse(text, &value, reader->error);

	if (rc)
		return rc;
	/* A data frame writes 7 as 7.0 in a column that has empty cells. */
	const struct span digits = {
		vni_text.start,
		vni_text.size -
			(vni_text.size > 2 && !strcmp(vni_text.start + vni_text.size - 2, ".0")
				 ? 2
				 : 0)};

	if (vni_text.size && (filter_value_parse(digits, &vni, NULL) ||
			      vni.kind != FILTER_VALUE_NUMBER || vni.range.low > INVENTORY_MAX_VNI))
		return error_set(reader->error, EINVAL,
				 "the vni `%.*s` must be only digits, from 0 to %d",
				 SPAN_FORMAT(vni_text), INVENTORY_MAX_VNI);
	*prefix = (struct inventory_prefix){
		{value.range.low, value.family, (uint32_t)vni.range.low},
		range_get_first_prefix(value.range, address_bits(value.family))};
	return 0;
}

static int check_unnamed_cells(const struct csv_reader *reader)
{
	for (size_t column = 0, named_index = 0; column < reader->offsets.count; column++)
		if (named_index < reader->column_count &&
		    reader->columns[named_index].index == column)
			named_index++;
		else if (column != reader->prefix_column && column != reader->vni_column &&
			 get_cell(reader, column).size)
			return error_set(reader->error, EINVAL,
					 "`%.*s` is in column %zu, which has no name in line %zu",
					 SPAN_FORMAT(get_cell(reader, column)), column + 1,
					 reader->header_line_number);
	return 0;
}

/* `earlier` has the attributes that earlier rows gave the prefix. */
static int add_value(const struct csv_reader *reader, const struct symbol *name, struct span value,
		     const struct attribute_set *earlier, struct attribute_builder *builder)
{
	const struct symbol *earlier_value = attribute_set_find(earlier, name);

	if (value.size > ATTRIBUTE_MAX_VALUE_BYTES)
		return error_set(reader->error, EINVAL, "the %s `%.*s...` is longer than %d bytes",
				 name->text, SPAN_FORMAT(value), ATTRIBUTE_MAX_VALUE_BYTES);
	if (!text_is_utf8(value.start))
		return error_set(reader->error, EINVAL,
				 "the %s `%.*s` is not UTF-8; save the file as CSV UTF-8",
				 name->text, SPAN_FORMAT(value));
	if (value.size && earlier_value && strcmp(earlier_value->text, value.start) != 0)
		return error_set(reader->error, EINVAL,
				 "the %s of %s is `%.*s` here and `%.60s` in an earlier row",
				 name->text, get_cell(reader, reader->prefix_column).start,
				 SPAN_FORMAT(value), earlier_value->text);

	const int rc = attribute_builder_put_text(builder, name, value.start, value.size);

	if (rc == -EEXIST)
		return error_set(
			reader->error, EINVAL,
			"the %s `%.*s` has the same 64-bit hash as another value; rename it",
			name->text, SPAN_FORMAT(value));
	return rc ? error_no_memory(reader->error) : 0;
}

static int add_row(struct csv_reader *reader, const struct inventory_prefix *prefix)
{
	const struct attribute_set *earlier = inventory_get(reader->inventory, prefix), *set = NULL;
	CLEANUP(attribute_builder_free) struct attribute_builder builder = {0};
	int rc = attribute_builder_put_all(&builder, earlier);

	for (size_t i = 0; !rc && i < reader->column_count; i++)
		rc = add_value(reader, reader->columns[i].name,
			       get_cell(reader, reader->columns[i].index), earlier, &builder);
	if (!rc && (attribute_builder_finish(&builder, &set) ||
		    inventory_set(&reader->inventory, prefix, set)))
		rc = error_no_memory(reader->error);
	attribute_set_unref(set);
	if (!rc && inventory_count_prefixes(reader->inventory) > INVENTORY_MAX_PREFIXES)
		rc = error_set(reader->error, EINVAL, "an inventory has at most %d prefixes",
			       INVENTORY_MAX_PREFIXES);
	return rc;
}

static int parse_record(struct csv_reader *reader)
{
	const struct buffer *header = &reader->header_text;
	struct inventory_prefix prefix = {0};

	if (!reader->header_line_number)
		return parse_header(reader);
	/* The first is a comment, and the second is from files that were concatenated. */
	if ((*get_cell(reader, 0).start == '#' && !get_cell(reader, reader->prefix_column).size) ||
	    (reader->text.bytes.count == header->bytes.count &&
	     !memcmp(reader->text.bytes.items, header->bytes.items, header->bytes.count)))
		return 0;
	return parse_prefix(reader, &prefix) ?: check_unnamed_cells(reader) ?: add_row(reader, &prefix);
}

/* Skips the lines above the header, and finds the delimiter that gives it a `prefix` cell. */
static int parse_table(struct csv_reader *reader, struct span text)
{
	for (size_t number = 1; text.size && number <= MAX_HEADER_LINE; number++) {
		const size_t line_size = get_line_size(text);

		for (const char *delimiter = DELIMITERS; *delimiter; delimiter++) {
			reader->on_record = match_header;
			if (read_records(reader, text, *delimiter, number, number) != 1)
				continue;
			reader->on_record = parse_record;
			return read_records(reader, text, *delimiter, number, SIZE_MAX);
		}
		text = (struct span){text.start + line_size, text.size - line_size};
	}
	reader->line_number = 1;
	return error_set(reader->error, EINVAL,
			 "no header has a column named `prefix`; start with a line such as "
			 "`prefix,service,tenant`");
}

int inventory_csv_parse(const char *text, size_t size, const char *origin,
			struct inventory **inventory, struct trumpet_error *error)
{
	struct csv_reader reader = {
		.error = error, .prefix_column = NO_COLUMN, .vni_column = NO_COLUMN};

	if (size > INVENTORY_CSV_MAX_BYTES)
		return error_set(error, EINVAL, "%s is larger than %d MiB", origin,
				 INVENTORY_CSV_MAX_BYTES >> 20);
	if (is_utf16(text, size))
		return error_set(error, EINVAL, "%s is UTF-16; save it as CSV UTF-8", origin);
	if (size >= 4 && !memcmp(text, "PK\3\4", 4))
		return error_set(error, EINVAL,
				 "%s is a workbook or ZIP file; save it as CSV UTF-8", origin);

	const int rc = parse_table(&reader, (struct span){text, size});

	if (rc)
		inventory_unref(reader.inventory);
	else
		*inventory = reader.inventory;
	for (size_t i = 0; i < reader.column_count; i++)
		symbol_unref(reader.columns[i].name);
	buffer_free(&reader.text);
	buffer_free(&reader.header_text);
	VECTOR_FREE(&reader.offsets);
	return error_add_context(error, rc, "%s:%zu", origin, reader.line_number);
}
