/*
 * Reads capture files as one stream of frames, merged by time.
 *
 * It reads pcap, pcapng and ERF, plain or compressed, from files or pipes. Memory does not depend
 * on a file's size. Each file's frames keep their order even where its time steps back, and between
 * files a tie goes to the lower index. A truncated or damaged file ends at the fault, which
 * `on_fault` reports, and the other files continue. After stop_request, every file ends as if
 * truncated.
 *
 * One thread at a time may use a capture.
 */
#pragma once

#include "util/util.h"

struct capture;
struct tunnel_settings;

/* Why a file ended early. */
struct capture_fault {
	size_t file_index;   /* into capture_options.paths */
	bool is_damaged;     /* false if the file is only truncated */
	uint64_t time_ns;    /* the latest time among the file's frames, or 0 if it had none */
	const char *message; /* a sentence with the file's name, the offset and the cause */
};

struct capture_options {
	const char *const *paths; /* "-" is standard input */
	size_t path_count;
	const char *filter; /* a tcpdump expression, or NULL */
	bool mix_files;	    /* the files are from one host, so a batch may mix their frames */
	/*
	 * For removing the duplicates of a packet recorded on several interfaces. NULL keeps them.
	 */
	const struct tunnel_settings *tunnels;
	/* Called from capture_read, after an earlier call has returned the file's last frame. */
	void (*on_fault)(const struct capture_fault *fault, void *user);
	/* Called before the reader blocks on a pipe, so that output can be flushed. May be NULL. */
	void (*on_wait)(void *user);
	void *user;
};

/* Returns `path`, or "standard input" for "-". */
const char *capture_get_display_name(const char *path);

/* The paths must outlive the capture. -EINVAL is a usage error, such as an invalid filter. */
int capture_open(const struct capture_options *options, struct capture **opened,
		 struct trumpet_error *error);
void capture_close(struct capture *capture);

struct capture_batch {
	const struct trumpet_frame *frames;
	uint32_t count;
	size_t file_index; /* of all the frames, unless `mix_files` is set */
};

/* Returns false at the end of input. The batch is never empty, and is valid until the next call. */
bool capture_read(struct capture *capture, struct capture_batch *batch);

struct capture_progress {
	uint64_t bytes_read;	    /* before decompression */
	uint64_t bytes_total;	    /* 0 if a pipe is among the files */
	uint64_t frame_count;	    /* returned so far */
	uint64_t filtered_count;    /* rejected by the filter */
	uint64_t duplicate_count;   /* removed as duplicates */
	uint16_t unknown_link_type; /* the LINKTYPE_ value of a TRUMPET_LINK_OTHER frame, or 0 */
	uint64_t first_ns, last_ns; /* the earliest and latest times returned */
};

struct capture_progress capture_get_progress(const struct capture *capture);
