#include "iface_capture.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <bpf/bpf.h>
#include <bpf/libbpf.h>

enum { PREFETCH_DISTANCE = 2048, VERIFIER_LOG_SIZE = 256 << 10, REPORTED_LOG_SIZE = 600 };

/* The compiled capture.bpf.c, from the build. */
extern const unsigned char capture_object[];
extern const size_t capture_object_size;

/*
 * A BPF_MAP_TYPE_RINGBUF, mapped as Documentation/bpf/ringbuf.rst describes. libbpf's consumer
 * would release each record at once, and cannot merge several rings by time.
 */
struct capture_ring {
	const uint8_t *data; /* mapped twice in a row, so that no record wraps */
	uint64_t read_offset, end_offset;
	uint64_t next_time_ns; /* of the record at read_offset; NEVER if the pass has none */
	_Atomic uint64_t *consumer_offset;
	const _Atomic uint64_t *producer_offset;
};

struct iface_capture {
	struct capture_ring rings[CAPTURE_MAX_RINGS];
	size_t ring_count, ring_size, page_size;
	uint64_t limit_ns;
	bool is_blocked; /* the pass ended at a record that is uncommitted or was put back */

	struct capture_shared *shared;
	struct bpf_object *object;
	int socket;
};

static int report_failure(const char *operation, struct trumpet_error *error)
{
	return error_set(error, EIO, "--interface: cannot %s: %m", operation);
}

static int report_denial(const char *capability, const char *operation, struct trumpet_error *error)
{
	if (errno != EPERM)
		return report_failure(operation, error);
	return error_set(error, EPERM,
			 "--interface needs root, or the capabilities CAP_NET_RAW and CAP_BPF: "
			 "without %s, this user cannot %s",
			 capability, operation);
}

/* The verifier's log ends with the reason. */
static int report_rejection(char *log, struct trumpet_error *error)
{
	char *tail = log + sub_saturate_u64(strlen(log), REPORTED_LOG_SIZE);

	for (char *newline = tail; (newline = strchr(newline, '\n'));)
		*newline = ' ';
	return error_set(error, EIO, "--interface: the kernel rejected the eBPF program: ...%s",
			 tail);
}

static void *map_pages(int descriptor, size_t offset, size_t size, int protection)
{
	void *pages = mmap(NULL, size, protection, MAP_SHARED, descriptor, (off_t)offset);

	return pages == MAP_FAILED ? NULL : pages;
}

/* bpf_ktime_get_ns ignores time namespaces. */
static uint64_t read_clock_offset(void)
{
	FILE *file = fopen("/proc/self/timens_offsets", "re");
	char line[128], *end;
	uint64_t offset_ns = 0;

	while (file && fgets(line, sizeof(line), file))
		if (!strncmp(line, "monotonic", strlen("monotonic"))) {
			offset_ns =
				(uint64_t)strtoll(line + strlen("monotonic"), &end, 10) * NS_PER_S;
			offset_ns += strtoull(end, NULL, 10);
		}
	if (file)
		fclose(file);
	return offset_ns;
}

static int load_program(struct iface_capture *capture, struct trumpet_error *error)
{
	char log[VERIFIER_LOG_SIZE] = "";
	LIBBPF_OPTS(bpf_object_open_opts, options, .object_name = "trumpet", .kernel_log_buf = log,
		    .kernel_log_size = sizeof(log));

	libbpf_set_print(NULL);
	capture->object = bpf_object__open_mem(capture_object, capture_object_size, &options);
	if (!capture->object || bpf_object__load(capture->object))
		return errno != EPERM && *log
			       ? report_rejection(log, error)
			       : report_denial("CAP_BPF", "load the eBPF program", error);
	capture->shared = map_pages(bpf_object__find_map_fd_by_name(capture->object, ".bss"), 0,
				    sizeof(*capture->shared), PROT_READ | PROT_WRITE);
	if (!capture->shared)
		return report_failure("map the eBPF program's data", error);
	capture->shared->ring_count = capture->ring_count;
	capture->shared->clock_offset_ns = read_clock_offset();

	const int program = bpf_program__fd(bpf_object__next_program(capture->object, NULL));

	if (setsockopt(capture->socket, SOL_SOCKET, SO_ATTACH_BPF, &program, sizeof(program)))
		return report_failure("attach the eBPF program", error);
	return 0;
}

static int create_ring(struct iface_capture *capture, uint32_t index, struct trumpet_error *error)
{
	struct capture_ring *ring = &capture->rings[index];
	const size_t page_size = capture->page_size;
	const int map = bpf_map_create(BPF_MAP_TYPE_RINGBUF, "trumpet_ring", 0, 0,
				       (uint32_t)capture->ring_size, NULL);

	if (map < 0)
		return report_failure("create a ring buffer", error);
	ring->consumer_offset = map_pages(map, 0, page_size, PROT_READ | PROT_WRITE);
	ring->producer_offset =
		map_pages(map, page_size, page_size + 2 * capture->ring_size, PROT_READ);

	int rc = 0;

	if (!ring->consumer_offset || !ring->producer_offset ||
	    bpf_map_update_elem(bpf_object__find_map_fd_by_name(capture->object, "rings"), &index,
				&map, BPF_ANY))
		rc = report_failure("map a ring buffer", error);
	else
		ring->data = (const uint8_t *)ring->producer_offset + page_size;
	close(map);
	return rc;
}

int iface_capture_open(size_t ring_size, struct iface_capture **opened, struct trumpet_error *error)
{
	struct iface_capture *capture = calloc(1, sizeof(*capture));

	if (!capture)
		return error_no_memory(error);
	capture->page_size = (size_t)sysconf(_SC_PAGESIZE);
	for (capture->ring_size = capture->page_size; capture->ring_size < ring_size;)
		capture->ring_size *= 2;
	/* Processors that share a ring contend for its lock. */
	for (capture->ring_count = CAPTURE_MAX_RINGS;
	     capture->ring_count > max_u64(sysconf(_SC_NPROCESSORS_ONLN), 1);)
		capture->ring_count /= 2;
	/* With protocol 0 the socket receives nothing until iface_capture_start. */
	capture->socket = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);

	int rc = capture->socket < 0 ? report_denial("CAP_NET_RAW", "open a packet socket", error)
				     : load_program(capture, error);

	for (uint32_t i = 0; !rc && i < capture->ring_count; i++)
		rc = create_ring(capture, i, error);
	if (rc)
		iface_capture_close(capture);
	else
		*opened = capture;
	return rc;
}

int iface_capture_start(struct iface_capture *capture, struct trumpet_error *error)
{
	const struct sockaddr_ll all = {.sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ALL)};

	if (bind(capture->socket, (const struct sockaddr *)&all, sizeof(all)))
		return report_failure("bind the packet socket", error);
	return 0;
}

void iface_capture_close(struct iface_capture *capture)
{
	if (!capture)
		return;
	if (capture->socket >= 0)
		close(capture->socket);
	for (const struct capture_ring *ring = capture->rings;
	     ring < capture->rings + capture->ring_count; ring++) {
		if (ring->consumer_offset)
			munmap(ring->consumer_offset, capture->page_size);
		if (ring->producer_offset)
			munmap((void *)ring->producer_offset,
			       capture->page_size + 2 * capture->ring_size);
	}
	if (capture->shared)
		munmap(capture->shared, sizeof(*capture->shared));
	bpf_object__close(capture->object);
	free(capture);
}

void iface_capture_set_policy(struct iface_capture *capture, uint32_t ifindex,
			      uint32_t skipped_classes)
{
	__u64 *policy = &capture->shared->policies[ifindex % CAPTURE_POLICY_SLOTS];

	/* Of two interfaces with one slot, the other is captured in full. */
	if (skipped_classes || *policy >> 32 == ifindex)
		__atomic_store_n(policy, (uint64_t)ifindex << 32 | skipped_classes,
				 __ATOMIC_SEQ_CST);
}

int iface_capture_set_promiscuous(struct iface_capture *capture, uint32_t ifindex, bool is_enabled)
{
	const struct packet_mreq request = {.mr_ifindex = (int)ifindex,
					    .mr_type = PACKET_MR_PROMISC};
	const int option = is_enabled ? PACKET_ADD_MEMBERSHIP : PACKET_DROP_MEMBERSHIP;

	return setsockopt(capture->socket, SOL_PACKET, option, &request, sizeof(request)) ? -errno
											  : 0;
}

static const uint8_t *get_entry(const struct iface_capture *capture,
				const struct capture_ring *ring, uint64_t offset)
{
	return ring->data + (offset & (capture->ring_size - 1));
}

/* The record's size, with flags. The acquire pairs with the kernel's exchange in the commit. */
static uint32_t load_entry_header(const uint8_t *entry)
{
	return atomic_load_explicit((const _Atomic uint32_t *)entry, memory_order_acquire);
}

static const struct capture_record *get_record(const uint8_t *entry)
{
	return (const struct capture_record *)(entry + BPF_RINGBUF_HDR_SZ);
}

/* Sets ring->next_time_ns. */
static void peek_record(struct iface_capture *capture, struct capture_ring *ring)
{
	const uint8_t *entry = get_entry(capture, ring, ring->read_offset);

	ring->next_time_ns = NEVER;
	if (ring->read_offset == ring->end_offset)
		return;
	if (load_entry_header(entry) & BPF_RINGBUF_BUSY_BIT)
		capture->is_blocked = true;
	else
		ring->next_time_ns = get_record(entry)->time_ns;
}

void iface_capture_begin_read(struct iface_capture *capture, uint64_t limit_ns)
{
	capture->limit_ns = limit_ns;
	capture->is_blocked = false;
	for (size_t i = 0; i < capture->ring_count; i++) {
		struct capture_ring *ring = &capture->rings[i];

		ring->end_offset =
			atomic_load_explicit(ring->producer_offset, memory_order_acquire);
		peek_record(capture, ring);
	}
}

/* Reads one ring up to `limit_ns`. */
static size_t read_ring(struct iface_capture *capture, struct capture_ring *ring, uint64_t limit_ns,
			const struct capture_record **records, size_t capacity)
{
	const uint64_t end_offset = ring->end_offset;
	uint64_t offset = ring->read_offset;
	size_t count = 0;

	while (count < capacity && offset != end_offset) {
		const uint8_t *entry = get_entry(capture, ring, offset);
		const uint32_t header = load_entry_header(entry);

		if (header & BPF_RINGBUF_BUSY_BIT || get_record(entry)->time_ns > limit_ns)
			break;
		records[count++] = get_record(entry);

		const uint64_t next_offset = offset + BPF_RINGBUF_HDR_SZ + header;

		/* Another processor wrote these lines. Those past the end may be in use there. */
		for (; offset < next_offset && offset + PREFETCH_DISTANCE < end_offset;
		     offset += CACHE_LINE)
			prefetch(get_entry(capture, ring, offset + PREFETCH_DISTANCE));
		offset = next_offset;
	}
	ring->read_offset = offset;
	peek_record(capture, ring);
	return count;
}

size_t iface_capture_read_records(struct iface_capture *capture,
				  const struct capture_record **records, size_t capacity)
{
	size_t count = 0;

	while (count < capacity && !capture->is_blocked) {
		struct capture_ring *earliest = capture->rings;
		uint64_t limit_ns = capture->limit_ns;

		for (struct capture_ring *ring = earliest + 1;
		     ring < capture->rings + capture->ring_count; ring++) {
			limit_ns = min_u64(limit_ns,
					   max_u64(ring->next_time_ns, earliest->next_time_ns));
			earliest = ring->next_time_ns < earliest->next_time_ns ? ring : earliest;
		}
		if (earliest->next_time_ns > limit_ns)
			break;
		count += read_ring(capture, earliest, limit_ns, records + count, capacity - count);
	}
	return count;
}

void iface_capture_unread_records(struct iface_capture *capture,
				  const struct capture_record *const *records, size_t count)
{
	for (size_t i = 0; i < count; i++) {
		const uint8_t *entry = (const uint8_t *)records[i] - BPF_RINGBUF_HDR_SZ;
		struct capture_ring *ring = capture->rings;

		while ((uintptr_t)entry - (uintptr_t)ring->data >= capture->ring_size)
			ring++;
		ring->read_offset -= BPF_RINGBUF_HDR_SZ + load_entry_header(entry);
	}
	capture->is_blocked = true;
}

bool iface_capture_is_drained(const struct iface_capture *capture)
{
	for (size_t i = 0; i < capture->ring_count; i++)
		if (capture->rings[i].next_time_ns <= capture->limit_ns)
			return false;
	return !capture->is_blocked;
}

struct capture_positions iface_capture_get_positions(const struct iface_capture *capture)
{
	struct capture_positions positions = {0};

	for (size_t i = 0; i < capture->ring_count; i++)
		positions.offsets[i] = capture->rings[i].read_offset;
	return positions;
}

void iface_capture_release(struct iface_capture *capture, const struct capture_positions *positions)
{
	for (size_t i = 0; i < capture->ring_count; i++)
		atomic_store_explicit(capture->rings[i].consumer_offset, positions->offsets[i],
				      memory_order_release);
}

uint64_t iface_capture_get_drop_count(const struct iface_capture *capture)
{
	return __atomic_load_n(&capture->shared->total_drop_count, __ATOMIC_ACQUIRE);
}

uint64_t iface_capture_reset_drop_count(struct iface_capture *capture, uint32_t ifindex)
{
	return __atomic_exchange_n(&capture->shared->drop_counts[ifindex % CAPTURE_POLICY_SLOTS], 0,
				   __ATOMIC_RELAXED);
}
