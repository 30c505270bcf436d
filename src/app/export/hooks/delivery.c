#include "app/export/hooks/delivery.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "util/clock.h"

enum { STATUS_FD = 3, ABANDON_CHECK_MS = 50 };

/*
 * waitpid cannot give a program's exit status in a process that ignores SIGCHLD or reaps every
 * child, and the plugin runs inside such processes. So a shell waits for the program, and writes
 * the status to STATUS_FD. The program's arguments are only the shell's positional parameters.
 */
static char *const SUPERVISOR[] = {
	"/bin/sh", "-c",
	"case $0 in */*) p=$0;; *) p=./$0;; esac; \"$p\" \"$@\" 3>&-; echo $? >&3"};

/* The program gets a process group of its own, so that a timeout also ends its children. */
static int spawn_program(const wordexp_t *program, int input, int status_pipe, pid_t *child)
{
	char **arguments =
		calloc(ARRAY_SIZE(SUPERVISOR) + program->we_wordc + 1, sizeof(*arguments));

	if (!arguments)
		return -ENOMEM;
	memcpy(mempcpy(arguments, SUPERVISOR, sizeof(SUPERVISOR)), program->we_wordv,
	       program->we_wordc * sizeof(*arguments));

	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	sigset_t none, all;

	sigemptyset(&none);
	sigfillset(&all);
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK |
						      POSIX_SPAWN_SETSIGDEF);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setsigdefault(&attributes, &all);
	posix_spawn_file_actions_init(&files);
	posix_spawn_file_actions_adddup2(&files, input, STDIN_FILENO);
	posix_spawn_file_actions_adddup2(&files, status_pipe, STATUS_FD);
	/* Standard output carries results. */
	posix_spawn_file_actions_adddup2(&files, STDERR_FILENO, STDOUT_FILENO);
	posix_spawn_file_actions_addclosefrom_np(&files, STATUS_FD + 1);

	/* exec would pass on the service's ambient capabilities. Each thread has its own set. */
	prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0L, 0L, 0L);

	const int rc = -posix_spawn(child, arguments[0], &files, &attributes, arguments, environ);

	posix_spawn_file_actions_destroy(&files);
	posix_spawnattr_destroy(&attributes);
	free(arguments);
	return rc;
}

static int wait_for_status(pid_t child, int status_pipe, const struct hook_attempt *attempt,
			   struct trumpet_error *error)
{
	const uint64_t deadline_ns = clock_get_ns(CLOCK_MONOTONIC) + attempt->timeout_ns;
	struct pollfd readable = {.fd = status_pipe, .events = POLLIN};
	char status[sizeof("255\n")] = "";

	while (poll(&readable, 1, ABANDON_CHECK_MS) <= 0) {
		if (*attempt->is_abandoned || clock_get_ns(CLOCK_MONOTONIC) > deadline_ns) {
			kill(-child, SIGKILL);
			return error_set(error, ETIMEDOUT,
					 "the program did not exit within %" PRIu64 " ms",
					 attempt->timeout_ns / NS_PER_MS);
		}
	}
	if (read(status_pipe, status, sizeof(status) - 1) <= 0)
		return error_set(error, EIO, "the program's process group was killed");
	status[strcspn(status, "\n")] = '\0';
	return strcmp(status, "0") ? error_set(error, EIO, "its exit status was %s", status) : 0;
}

int deliver_to_program(const wordexp_t *program, const struct hook_attempt *attempt,
		       struct trumpet_error *error)
{
	/* A file, unlike a pipe, cannot block this thread if the program reads nothing. */
	const int input = memfd_create("incident", MFD_CLOEXEC);
	int status_pipe[2] = {-1, -1};
	pid_t child = 0;
	int rc = input < 0 || dprintf(input, "%s\n", attempt->message) < 0 ||
				 lseek(input, 0, SEEK_SET) || pipe2(status_pipe, O_CLOEXEC)
			 ? -errno
			 : spawn_program(program, input, status_pipe[1], &child);

	close(input);
	close(status_pipe[1]);
	if (rc) {
		rc = error_set(error, EIO, "cannot run %s: %s", program->we_wordv[0],
			       strerror(-rc));
	} else {
		rc = wait_for_status(child, status_pipe[0], attempt, error);
		waitpid(child, NULL, 0);
	}
	close(status_pipe[0]);
	return rc;
}

static size_t on_response_data(char *, size_t size, size_t count, void *)
{
	return size * count;
}

static int on_transfer_progress(void *attempt, curl_off_t, curl_off_t, curl_off_t, curl_off_t)
{
	return *((const struct hook_attempt *)attempt)->is_abandoned;
}

int deliver_to_url(CURL **client, const char *url, const struct hook_attempt *attempt,
		   struct trumpet_error *error)
{
	struct curl_slist *headers = curl_slist_append(NULL, "Content-Type: application/json");
	CURL *curl = *client = *client ?: curl_easy_init();
	CURLcode result = CURLE_OUT_OF_MEMORY;
	long status = 0;

	if (curl && headers) {
		curl_easy_setopt(curl, CURLOPT_URL, url);
		curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers);
		curl_easy_setopt(curl, CURLOPT_POSTFIELDS, attempt->message);
		curl_easy_setopt(curl, CURLOPT_USERAGENT, "trumpet/" TRUMPET_VERSION);
		curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
		curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS,
				 (long)(attempt->timeout_ns / NS_PER_MS + 1));
		curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_response_data);
		curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
		curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_transfer_progress);
		curl_easy_setopt(curl, CURLOPT_XFERINFODATA, attempt);
		result = curl_easy_perform(curl);
		curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
	}
	curl_slist_free_all(headers);
	/* The URL may hold a secret, so no message repeats it. */
	if (result != CURLE_OK)
		return error_set(error, EIO, "%s", curl_easy_strerror(result));
	return status / 100 == 2 ? 0 : error_set(error, EIO, "the answer had status %ld", status);
}
