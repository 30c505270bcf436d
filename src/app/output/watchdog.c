#include "app/output/watchdog.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

/* Longer than any orderly shutdown, and shorter than systemd's default of 90 s. */
enum { FORCED_EXIT_S = 80 };

static atomic_uint elapsed_s, blocked_s[STDERR_FILENO + 1];

bool watchdog_is_blocked(int fd)
{
	return poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) == 0;
}

static void disconnect_stream(int fd)
{
	const int null = open("/dev/null", (fd == STDOUT_FILENO ? O_RDONLY : O_WRONLY) | O_CLOEXEC);

	if (null < 0)
		return;
	dup2(null, fd);
	close(null);
}

/* The signal interrupts the main thread's write(), which restarts on the replaced descriptor. */
static void on_alarm(int)
{
	const int saved_errno = errno;

	if (++elapsed_s >= FORCED_EXIT_S)
		_exit(EXIT_FAILURE);
	for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
		blocked_s[fd] = watchdog_is_blocked(fd) ? blocked_s[fd] + 1 : 0;
		if (blocked_s[fd] >= WATCHDOG_TIMEOUT_S)
			disconnect_stream(fd);
	}
	alarm(1);
	errno = saved_errno;
}

void watchdog_start(void)
{
	const struct sigaction action = {.sa_handler = on_alarm, .sa_flags = SA_RESTART};

	sigaction(SIGALRM, &action, NULL);
	alarm(1);
}

bool watchdog_has_expired(void)
{
	return elapsed_s >= WATCHDOG_TIMEOUT_S;
}
