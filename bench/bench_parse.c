/* Reading event files: many events, and many events that share a large list. */
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "language/event.h"

static void write_events(FILE *out, unsigned event_count, unsigned list_size)
{
	fputs("let blocked = {", out);
	for (unsigned i = 0; i < list_size; i++)
		fprintf(out, "%ld.%ld.%ld.%ld,", random() % 224, random() % 256, random() % 256,
			random() % 256);
	fputs("}\n", out);
	for (unsigned i = 0; i < event_count; i++) {
		fprintf(out, "event e%u\n  where dstIP = 10.%ld.%ld.0/24 and ", i, random() % 256,
			random() % 256);
		if (list_size)
			fputs("srcIP in blocked", out);
		else
			fprintf(out, "srcIP = 172.16.%ld.0/24", random() % 256);
		fprintf(out,
			" and dstPort = %ld\n  when sum(volume) > %ldKB\n  per 5tuple\n  every "
			"10ms\n",
			random() % 1024, random() % 10000);
	}
}

static double get_peak_megabytes(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return (double)usage.ru_maxrss * 1024 / 1e6;
}

static int run_case(unsigned event_count, unsigned list_size)
{
	struct trumpet_error error;
	struct event_file file;
	struct timespec start, end;
	char *text;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	write_events(out, event_count, list_size);
	fclose(out);
	const double before = get_peak_megabytes();
	clock_gettime(CLOCK_MONOTONIC, &start);
	if (event_file_parse(text, size, "generated", &file, &error)) {
		fprintf(stderr, "%s\n", error.message);
		return 1;
	}
	clock_gettime(CLOCK_MONOTONIC, &end);
	printf("%8u %10u %8.1f %8.1f %10.1f\n", event_count, list_size, (double)size / 1e6,
	       (double)(end.tv_sec - start.tv_sec) * 1e3 +
		       (double)(end.tv_nsec - start.tv_nsec) / 1e6,
	       get_peak_megabytes() - before);
	return 0;
}

int main(void)
{
	static const unsigned CASES[][2] = {
		{10000, 0}, {100000, 0}, {10000, 10000}, {100000, 100000}};
	int status = 0;

	printf("%8s %10s %8s %8s %10s\n", "events", "list size", "text MB", "ms", "memory MB");
	/* Each in a new process, so that it pays for its own pages. */
	for (size_t i = 0; i < ARRAY_SIZE(CASES) && !status; i++) {
		fflush(stdout);
		const pid_t child = fork();
		if (child == 0)
			return run_case(CASES[i][0], CASES[i][1]);
		if (child < 0 || waitpid(child, &status, 0) < 0)
			return 1;
	}
	return status != 0;
}
