/* `tpm doctor`: checks this machine's configuration, and prints a fix for each problem. */
#include "commands.h"

#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/timex.h>
#include <unistd.h>

#include "monitor/uplink_socket.h"
#include "source/linux/iface_capture.h"
#include "util/buffer.h"

enum { LINE_SIZE = 256, MAX_CLOCK_ERROR_US = 1000 };

struct doctor {
	struct trumpet_options monitor;
	const char *sysfs;
	unsigned problem_count;
};

static PRINTF_LIKE(3, 4) void print_finding(const char *status, const char *topic,
					    const char *format, ...)
{
	va_list arguments;

	printf("%-8s%-13s", status, topic);
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
}

#define PRINT_OK(topic, ...) print_finding("ok", topic, __VA_ARGS__)
#define PRINT_PROBLEM(doctor, topic, ...) \
	((doctor)->problem_count++, print_finding("PROBLEM", topic, __VA_ARGS__))
#define PRINT_FIX(...) print_finding("", "  fix:", __VA_ARGS__)

/* Reads the first line of a file under sysfs into `line`, or "" on failure. Returns `line`. */
static PRINTF_LIKE(3, 4) const char *read_sysfs_line(const struct doctor *doctor,
						     char line[LINE_SIZE], const char *format, ...)
{
	struct buffer path = {0};
	va_list arguments;

	buffer_printf(&path, "%s/", doctor->sysfs);
	va_start(arguments, format);
	buffer_vprintf(&path, format, arguments);
	va_end(arguments);

	FILE *file = fopen(buffer_cstr(&path), "re");
	if (!file || !fgets(line, LINE_SIZE, file))
		*line = '\0';
	if (file)
		fclose(file);
	buffer_free(&path);
	line[strcspn(line, "\n")] = '\0';
	return line;
}

/* `directory` is relative to sysfs: "kernel/mm" for the machine, or that of a NUMA node. */
static long read_huge_page_mib(const struct doctor *doctor, const char *directory)
{
	char line[LINE_SIZE];

	return 2 * strtol(read_sysfs_line(doctor, line,
					  "%s/hugepages/hugepages-2048kB/nr_hugepages", directory),
			  NULL, 10) +
	       1024 * strtol(read_sysfs_line(doctor, line,
					     "%s/hugepages/hugepages-1048576kB/nr_hugepages",
					     directory),
			     NULL, 10);
}

static void check_huge_pages(struct doctor *doctor, bool has_dpdk_nic)
{
	const long reserved_mib = read_huge_page_mib(doctor, "kernel/mm");
	char line[LINE_SIZE];

	if (strstr(read_sysfs_line(doctor, line, "kernel/mm/transparent_hugepage/enabled"),
		   "[never]")) {
		PRINT_PROBLEM(doctor, "huge pages",
			      "transparent huge pages are off, which slows large flow tables");
		PRINT_FIX("echo madvise > /sys/kernel/mm/transparent_hugepage/enabled");
	} else {
		PRINT_OK("huge pages", "flow tables can use transparent ones");
	}
	if (has_dpdk_nic && !reserved_mib) {
		PRINT_PROBLEM(doctor, "huge pages",
			      "none are reserved, and a NIC under DPDK needs them");
		PRINT_FIX("dpdk-hugepages.py --setup 1G");
	} else {
		PRINT_OK("huge pages", "%ld MiB are reserved%s", reserved_mib,
			 reserved_mib ? "" : ", which only a NIC under DPDK needs");
	}
}

static void check_numa(struct doctor *doctor, const char *device)
{
	char line[LINE_SIZE], node[LINE_SIZE];
	const long number = strtol(
		read_sysfs_line(doctor, line, "bus/pci/devices/%s/numa_node", device), NULL, 10);

	snprintf(node, sizeof(node), "devices/system/node/node%ld", number);
	if (number < 0 || !*line) {
		PRINT_OK("NUMA", "%s belongs to no one node", device);
	} else if (!read_huge_page_mib(doctor, node)) {
		PRINT_PROBLEM(doctor, "NUMA", "%s is on node %ld, which has no huge pages", device,
			      number);
		PRINT_FIX("dpdk-hugepages.py --node %ld --reserve 1G", number);
	} else {
		PRINT_OK("NUMA", "%s is on node %ld; give -l cores from %s", device, number,
			 read_sysfs_line(doctor, line, "%s/cpulist", node));
	}
}

/* Returns the last component of the target of the symbolic link `directory`/`link`, or "". */
static const char *read_link_basename(const char *directory, const char *link,
				      char target[PATH_MAX])
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/%s", directory, link);

	/* Not straight into `target`: under UBSan, GCC then warns that it is null. */
	char buffer[PATH_MAX] = "";
	const bool is_link = readlink(path, buffer, sizeof(buffer) - 1) > 0;

	return memccpy(target, is_link ? basename(buffer) : "", 0, PATH_MAX) ? target : "";
}

static void check_vfio(struct doctor *doctor, const char *directory, const char *device)
{
	char target[PATH_MAX], path[PATH_MAX];
	struct rlimit memlock_limit;

	snprintf(path, sizeof(path), "/dev/vfio/%.64s",
		 read_link_basename(directory, "iommu_group", target));
	if (geteuid() == 0)
		return;
	if (access(path, R_OK | W_OK)) {
		PRINT_PROBLEM(doctor, "permissions", "this user cannot open %s, for %s", path,
			      device);
		PRINT_FIX("chown $USER %s", path);
	}
	if (!getrlimit(RLIMIT_MEMLOCK, &memlock_limit) && memlock_limit.rlim_cur < 1U << 30) {
		PRINT_PROBLEM(doctor, "permissions", "this user may lock too little memory for %s",
			      device);
		PRINT_FIX("ulimit -l unlimited, or LimitMEMLOCK=infinity in the unit");
	}
}

/* DPDK uses such a NIC through the kernel's driver, and cannot once it is bound to vfio-pci. */
static bool is_bifurcated(const char *driver)
{
	return !strcmp(driver, "mlx5_core") || !strcmp(driver, "mlx4_core");
}

/* Returns whether any NIC is bound to a driver of DPDK's. */
static bool check_drivers(struct doctor *doctor)
{
	char pattern[PATH_MAX], target[PATH_MAX], line[LINE_SIZE];
	bool has_dpdk_nic = false;
	glob_t devices = {0};

	snprintf(pattern, sizeof(pattern), "%s/bus/pci/devices/*", doctor->sysfs);
	glob(pattern, 0, NULL, &devices);
	for (size_t i = 0; i < devices.gl_pathc; i++) {
		const char *directory = devices.gl_pathv[i], *device = basename(directory);
		const char *driver = read_link_basename(directory, "driver", target);

		if (strncmp(read_sysfs_line(doctor, line, "bus/pci/devices/%s/class", device),
			    "0x02", 4) != 0)
			continue;
		if (!*driver) {
			PRINT_PROBLEM(doctor, "driver", "NIC %s has no driver", device);
			PRINT_FIX("modprobe vfio-pci && dpdk-devbind.py --bind vfio-pci %s",
				  device);
		} else if (is_bifurcated(driver)) {
			PRINT_OK("driver",
				 "NIC %s is the kernel's (%s), so watch it with --interface or "
				 "with -- "
				 "-a %s",
				 device, driver, device);
		} else if (!strstr(driver, "vfio") && !strstr(driver, "uio")) {
			PRINT_OK("driver",
				 "NIC %s is the kernel's (%s), so watch it with --interface",
				 device, driver);
		} else {
			has_dpdk_nic = true;
			PRINT_OK("driver", "NIC %s is bound to %s, so watch it with -- -a %s",
				 device, driver, device);
			check_numa(doctor, device);
			if (strstr(driver, "vfio"))
				check_vfio(doctor, directory, device);
		}
	}
	globfree(&devices);
	return has_dpdk_nic;
}

/* Opens a capture with the smallest rings, and does not start it. */
static void check_capture(struct doctor *doctor)
{
	struct iface_capture *capture;
	struct trumpet_error error;
	const int rc = iface_capture_open(0, &capture, &error);

	if (!rc) {
		iface_capture_close(capture);
		PRINT_OK("interfaces", "this user may watch them, with CAP_NET_RAW and CAP_BPF");
		return;
	}
	PRINT_PROBLEM(doctor, "interfaces", "%s", error.message);
	PRINT_FIX("%s", rc == -EPERM ? "run as root, use the unit tpm.service, or: setcap "
				       "cap_net_raw,cap_bpf,cap_net_broadcast+ep /usr/bin/tpm"
				     : "use Linux 6.1 or later, with CONFIG_BPF_SYSCALL and "
				       "CONFIG_PACKET");
}

static void check_clock(struct doctor *doctor)
{
	struct timex clock = {0};

	if (adjtimex(&clock) == TIME_ERROR) {
		PRINT_PROBLEM(doctor, "clock",
			      "it is not synchronised, so hosts may disagree on windows");
		PRINT_FIX("apt install chrony");
	} else if (clock.esterror > MAX_CLOCK_ERROR_US) {
		PRINT_PROBLEM(doctor, "clock",
			      "its error is about %ld us, which shows in 10 ms windows",
			      clock.esterror);
		PRINT_FIX("give chrony a server on the local network, or use PTP");
	} else {
		PRINT_OK("clock", "it is synchronised to about %ld us", clock.esterror);
	}
}

static void check_controller(struct doctor *doctor)
{
	struct trumpet_error error;
	uint64_t round_trip_ns;
	const int rc = uplink_socket_probe(&doctor->monitor, &round_trip_ns, &error);

	if (!rc) {
		PRINT_OK("controller", "%s takes the key, and answers in %.2f ms",
			 doctor->monitor.controller, (double)round_trip_ns / NS_PER_MS);
		return;
	}
	PRINT_PROBLEM(doctor, "controller", "%s", error.message);
	if (rc == -ETIMEDOUT)
		PRINT_FIX("start `tem serve` there, and let its UDP port through any firewall");
	else if (rc == -EPROTO)
		PRINT_FIX("install the same version of tpm and tem");
	else
		PRINT_FIX("check the address, and give --key what `tem key HOST` prints there");
}

static int doctor_main(void *settings, const struct cli_operands *)
{
	struct doctor *doctor = settings;

	check_huge_pages(doctor, check_drivers(doctor));
	check_capture(doctor);
	check_clock(doctor);
	if (doctor->monitor.controller)
		check_controller(doctor);
	return doctor->problem_count ? EXIT_FAILURE : EXIT_SUCCESS;
}

#define AT(member) offsetof(struct doctor, member)
static const struct option_spec doctor_options[] = {
	{"controller", 0, "ADDR:PORT", "also try to reach this 'tem serve'; may be repeated",
	 option_join_string, AT(monitor.controller)},
	{"key", 0, "FILE", "the key that the controller issued", option_set_string,
	 AT(monitor.key_file)},
	{"name", 0, "HOST", "this host's name (default: the system's)", option_set_string,
	 AT(monitor.name)},
	{"sysfs", 0, "DIR", "where sysfs is mounted (default /sys)", option_set_string, AT(sysfs)},
	{0},
};

const struct cli_command doctor_command = {
	.name = "doctor",
	.usage = "[OPTION]...",
	.summary = "Check this machine's set-up, and print the fix for each problem",
	.details = "It changes nothing. The exit status is 1 if it finds a problem.",
	.example = "tpm doctor --controller 10.0.0.9:7474 --key /etc/trumpet/key",
	.options = {{doctor_options, 0}},
	.settings = &(struct doctor){.sysfs = "/sys"},
	.run = doctor_main,
};
