/*
 * A row on the wire: the key fields that the schema has, then each measure.
 * - address: 4 or 16 bytes, big-endian, after one byte for the key's family
 * - extended fields: as in key_wire.h
 * - cell: the varint 2n for an integer n from 0 to 2^53, else the varint 1 and a double
 * - sketch: for each value, the varints `copies` and `sample`; then the varint 0
 */
#include <endian.h>

#include "aggregate/key_wire.h"
#include "aggregate/row_table.h"
#include "util/wire.h"

constexpr uint64_t MAX_EXACT_INTEGER = UINT64_C(1) << 53;

enum { FLOW_ADDRESS_FIELDS = TRUMPET_SRC_IP | TRUMPET_DST_IP, RAW_DOUBLE = 1 };

struct row_writer {
	uint8_t *out; /* NULL: only count */
	size_t size;
};

static ALWAYS_INLINE void put_varint(struct row_writer *writer, uint64_t value)
{
	uint8_t scratch[MAX_VARINT_BYTES];
	uint8_t *start = writer->out ? writer->out + writer->size : scratch;

	writer->size += wire_store_varint(start, value) - start;
}

/* Writes the low `size` bytes of `value`, big-endian. */
static ALWAYS_INLINE void put_fixed(struct row_writer *writer, uint64_t value, size_t size)
{
	if (writer->out)
		memcpy(writer->out + writer->size, &(uint64_t){htobe64(value << (64 - 8 * size))},
		       size);
	writer->size += size;
}

static ALWAYS_INLINE void put_address(struct row_writer *writer, u128 address, enum family family)
{
	if (family == IPV4)
		return put_fixed(writer, address, sizeof(uint32_t));
	put_fixed(writer, address >> 64, sizeof(uint64_t));
	put_fixed(writer, address, sizeof(uint64_t));
}

static ALWAYS_INLINE void put_cell(struct row_writer *writer, double number)
{
	uint64_t bits;

	if (number >= 0 && number <= MAX_EXACT_INTEGER && number == (double)(int64_t)number)
		return put_varint(writer, 2 * (uint64_t)number);
	memcpy(&bits, &number, sizeof(bits));
	put_varint(writer, RAW_DOUBLE);
	put_fixed(writer, bits, sizeof(bits));
}

static bool put_sample(void *writer, sketch_sample sample, uint64_t copies)
{
	put_varint(writer, copies);
	put_varint(writer, sample);
	return true;
}

static ALWAYS_INLINE size_t put_row(const struct row_schema *schema, const struct row *row,
				    uint8_t *out)
{
	struct row_writer writer = {.out = out};

	if (schema->keys.fields & FLOW_ADDRESS_FIELDS)
		put_varint(&writer, row->key.family);
#pragma GCC unroll 8
	for (enum field field = 0; field < PACKET_FIELDS; field++) {
		if (!(schema->keys.fields & 1U << field))
			continue;
		if (is_address_field(field))
			put_address(&writer, key_get_field(&row->key, field), row->key.family);
		else
			put_varint(&writer, key_get_field(&row->key, field));
	}
	if (UNLIKELY(schema->keys.fields & EXTENDED_FIELDS))
		writer.size += wire_store_extension(out ? out + writer.size : NULL, &row->key,
						    schema->keys.fields);
	for (uint32_t i = 0; i < schema->measure_count; i++) {
		const struct measure *measure = &schema->measures[i];
		const union cell *cells = &row->cells[measure->cell];

		if (measure->kind == MEASURE_SAMPLES) {
			/* A copy, so that `writer` can stay in registers. */
			struct row_writer sample_writer = writer;

			sketch_for_each(cells->sketch, put_sample, &sample_writer);
			writer.size = sample_writer.size;
			put_varint(&writer, 0);
			continue;
		}
		for (uint32_t cell = 0; cell < measure_cell_count(measure->kind); cell++)
			put_cell(&writer, cells[cell].number);
	}
	return writer.size;
}

size_t row_encode(const struct row_schema *schema, const struct row *row, uint8_t *out,
		  size_t capacity)
{
	/* Without a sketch, this bound saves the pass that counts. */
	size_t size = sizeof(struct flow_key) + (schema->cell_count + 1) * MAX_VARINT_BYTES;
	bool has_sketch = false;

	for (uint32_t i = schema->sum_count; i < schema->measure_count; i++)
		has_sketch |= schema->measures[i].kind == MEASURE_SAMPLES;
	if (has_sketch || size > capacity || schema->keys.fields & EXTENDED_FIELDS)
		size = put_row(schema, row, NULL);
	return size <= capacity ? put_row(schema, row, out) : size;
}

static inline uint64_t get_fixed(struct wire_reader *in, size_t size)
{
	uint64_t value = 0;

	if (wire_remaining(in) < size) {
		wire_fail(in);
		return 0;
	}
	memcpy(&value, in->next, size);
	in->next += size;
	return be64toh(value) >> (64 - 8 * size);
}

static inline u128 get_address(struct wire_reader *in, enum family family)
{
	if (family == IPV4)
		return get_fixed(in, sizeof(uint32_t));
	const u128 high = get_fixed(in, sizeof(uint64_t));
	return high << 64 | get_fixed(in, sizeof(uint64_t));
}

static ALWAYS_INLINE void get_key(struct wire_reader *in, const struct row_schema *schema,
				  struct flow_key *key)
{
	const uint32_t fields = schema->keys.fields;

	if (fields & FLOW_ADDRESS_FIELDS)
		key->family = wire_get_bounded(in, IPV6);
	if (fields & TRUMPET_SRC_IP)
		key->src = get_address(in, key->family) & schema->masks[key->family].src;
	if (fields & TRUMPET_DST_IP)
		key->dst = get_address(in, key->family) & schema->masks[key->family].dst;
	if (fields & TRUMPET_SRC_PORT)
		key->src_port = wire_get_bounded(in, UINT16_MAX);
	if (fields & TRUMPET_DST_PORT)
		key->dst_port = wire_get_bounded(in, UINT16_MAX);
	if (fields & TRUMPET_PROTOCOL)
		key->protocol = wire_get_bounded(in, UINT8_MAX);
	if (fields & TRUMPET_VLAN)
		key->vlan = wire_get_bounded(in, UINT16_MAX);
	if (fields & TRUMPET_VNI)
		key->vni = wire_get_bounded(in, UINT32_MAX);
	if (UNLIKELY(fields & EXTENDED_FIELDS)) {
		struct wire_reader copy = *in; /* so that `in` can stay in registers */

		wire_get_extension(&copy, key, fields);
		*in = copy;
	}
}

static inline double get_cell(struct wire_reader *in, enum measure_kind kind)
{
	const uint64_t code = wire_get_bounded(in, 2 * MAX_EXACT_INTEGER);
	double number;

	if (LIKELY(code % 2 == 0))
		return (double)(int64_t)(code / 2);
	if (code != RAW_DOUBLE || kind == MEASURE_COUNT)
		wire_fail(in);

	const uint64_t bits = get_fixed(in, sizeof(bits));

	memcpy(&number, &bits, sizeof(number));
	return number;
}

static NOINLINE struct wire_reader get_sketch(struct wire_reader in, struct row_table *rows,
					      union cell *into)
{
	for (uint64_t copies; (copies = wire_get_bounded(&in, UINT64_C(1) << 48));) {
		const sketch_sample sample = wire_get_bounded(&in, SKETCH_SAMPLE_VALUES - 1);

		if (into && !sketch_add_copies(&rows->sketches, &into->sketch, sample, copies))
			rows->overflowed = true;
	}
	return in;
}

/* Merges the cells into `into`, or only validates them if that is NULL. */
static ALWAYS_INLINE void get_cells(struct wire_reader *in, struct row_table *rows,
				    union cell *into)
{
	const struct row_schema *schema = rows->schema;

	for (uint32_t i = 0; i < schema->measure_count; i++) {
		const struct measure *measure = &schema->measures[i];
		union cell cells[2] = {0};

		if (measure->kind == MEASURE_SAMPLES) {
			*in = get_sketch(*in, rows, into ? &into[measure->cell] : NULL);
			continue;
		}
		cells[0].number = get_cell(in, measure->kind);
		if (measure_cell_count(measure->kind) == 2)
			cells[1].number = get_cell(in, measure->kind);
		if (into)
			measure_merge(measure->kind, &into[measure->cell], cells);
	}
}

size_t row_table_merge_encoded(struct row_table *rows, const uint8_t *bytes, size_t size,
			       uint32_t host, uint32_t *index)
{
	const uint32_t fields = rows->schema->keys.fields;
	struct wire_reader in = wire_reader_init(bytes, size);
	struct group_key group;

	group.key = (struct flow_key){.host = fields & TRUMPET_HOST ? host : 0};
	if (rows->schema->keyed)
		get_key(&in, rows->schema, &group.key);

	struct wire_reader cells = in;

	/* A malformed row must change nothing, so it is read once before it is merged. */
	*index = NO_ROW;
	get_cells(&in, rows, NULL);
	if (in.failed)
		return 0;
	*index = !fields && rows->count ? 0
					: row_table_upsert_index(rows, &group.key,
								 row_table_hash(rows, &group.key));
	if (*index != NO_ROW)
		get_cells(&cells, rows, row_table_at(rows, *index)->cells);
	return in.next - bytes;
}

const struct flow_key *row_decode_key(const struct row_schema *schema, const uint8_t *bytes,
				      size_t size, uint32_t host, struct group_key *storage)
{
	struct wire_reader in = wire_reader_init(bytes, size);

	storage->key = (struct flow_key){.host = schema->keys.fields & TRUMPET_HOST ? host : 0};
	get_key(&in, schema, &storage->key);
	return &storage->key;
}

bool row_add_encoded(struct row *row, uint32_t sums, const uint8_t *bytes, size_t size)
{
	struct wire_reader in = wire_reader_init(bytes, size);
	uint64_t codes[MAX_INLINE_SUMS] = {0}, code_bits = 0;

#pragma GCC unroll 4
	for (uint32_t i = 0; i < MAX_INLINE_SUMS && i < sums; i++)
		code_bits |= codes[i] = wire_get_bounded(&in, 2 * MAX_EXACT_INTEGER);
	if (UNLIKELY(code_bits % 2 || in.failed))
		return false;
#pragma GCC unroll 4
	for (uint32_t i = 0; i < MAX_INLINE_SUMS && i < sums; i++)
		row->cells[i].number += (double)(int64_t)(codes[i] / 2);
	return true;
}
