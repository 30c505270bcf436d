#include "app/capture/filter.h"

#include <errno.h>
#include <pcap/pcap.h>
#include <stdio.h>

enum { MAX_LINK_TYPES = 512 }; /* about 300 exist */

struct filter_program {
	struct link_type type;
	struct bpf_program code;
	char error_message[PCAP_ERRBUF_SIZE]; /* empty if it compiled */
};

/*
 * libpcap gets the link type from a synthetic file header. pcap_open_dead is unsuitable: it takes
 * DLT_ numbers, and assumes this machine's byte order and address families.
 */
static void compile_program(const char *expression, struct filter_program *program)
{
	/* Old OpenBSD and BSD/OS files have a number for raw IP that other systems lack. */
	enum { BSD_RAW = 14, LINKTYPE_RAW = 101 };
	const uint32_t number =
		program->type.number == BSD_RAW ? LINKTYPE_RAW : program->type.number;
	const bool is_swapped = program->type.is_swapped;
	struct pcap_file_header header = {
		.magic = is_swapped ? 0xd4c3b2a1 : 0xa1b2c3d4,
		.version_major =
			is_swapped ? __builtin_bswap16(PCAP_VERSION_MAJOR) : PCAP_VERSION_MAJOR,
		.version_minor =
			is_swapped ? __builtin_bswap16(PCAP_VERSION_MINOR) : PCAP_VERSION_MINOR,
		.linktype = is_swapped ? __builtin_bswap32(number) : number,
	};
	FILE *file = fmemopen(&header, sizeof(header), "r");
	pcap_t *pcap = file ? pcap_fopen_offline(file, program->error_message) : NULL;

	if (!file) {
		snprintf(program->error_message, sizeof(program->error_message), "out of memory");
	} else if (!pcap) {
		fclose(file);
	} else {
		/* The optimiser rejects a filter that cannot match, such as `arp` on raw IP. */
		if (pcap_compile(pcap, &program->code, expression, true, 0) &&
		    pcap_compile(pcap, &program->code, expression, false, 0))
			snprintf(program->error_message, sizeof(program->error_message), "%s",
				 pcap_geterr(pcap));
		pcap_close(pcap);
	}
}

static bool is_same_type(struct link_type a, struct link_type b)
{
	return a.number == b.number && a.is_swapped == b.is_swapped;
}

static const struct filter_program *get_program(struct capture_filter *filter,
						struct link_type type)
{
	static const struct filter_program over_limit = {.error_message = "too many link types"};

	for (size_t i = 0; i < filter->programs.count; i++)
		if (is_same_type(filter->programs.items[i].type, type))
			return &filter->programs.items[i];
	if (filter->programs.count == MAX_LINK_TYPES ||
	    !VECTOR_PUSH(&filter->programs, (struct filter_program){.type = type}))
		return &over_limit;

	struct filter_program *program = &filter->programs.items[filter->programs.count - 1];

	compile_program(filter->expression, program);
	return program;
}

int capture_filter_check(struct capture_filter *filter, struct link_type type,
			 struct trumpet_error *error)
{
	const struct filter_program *program = get_program(filter, type);

	if (*program->error_message)
		return error_set(error, EINVAL, "the filter '%s' is wrong: %s", filter->expression,
				 program->error_message);
	return 0;
}

int capture_filter_apply(struct capture_filter *filter, struct capture_reader *reader,
			 uint64_t *filtered_count, struct trumpet_error *error)
{
	const struct filter_program *program = NULL;
	const uint32_t count = reader->count;

	reader->count = 0;
	for (uint32_t i = 0; i < count; i++) {
		const struct trumpet_frame *frame = &reader->frames[i];
		const struct pcap_pkthdr header = {.caplen = frame->captured, .len = frame->length};

		if (!program || !is_same_type(program->type, reader->types[i]))
			program = get_program(filter, reader->types[i]);
		if (*program->error_message && frame->link != TRUMPET_LINK_OTHER)
			return capture_filter_check(filter, reader->types[i], error);
		if (!*program->error_message &&
		    pcap_offline_filter(&program->code, &header, frame->data))
			reader_keep_frame(reader, i);
		else
			++*filtered_count;
	}
	return 0;
}

void capture_filter_free(struct capture_filter *filter)
{
	for (size_t i = 0; i < filter->programs.count; i++)
		pcap_freecode(&filter->programs.items[i].code);
	VECTOR_FREE(&filter->programs);
}
