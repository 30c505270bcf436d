#include "app/cli/stop_signal.h"

#include <signal.h>
#include <stddef.h>

#include "app/output/watchdog.h"

atomic_int stop_cause;

void stop_request(void)
{
	if (!stop_cause)
		stop_cause = STOP_WITHOUT_SIGNAL;
}

static void on_signal(int signal_number)
{
	stop_cause = signal_number;
	if (signal_number == SIGTERM)
		watchdog_start();
}

void stop_catch_signal(int signal_number, bool can_be_ignored)
{
	const struct sigaction action = {.sa_handler = on_signal,
					 .sa_flags = (int)(SA_RESETHAND | SA_RESTART)};
	struct sigaction previous;

	if (!sigaction(signal_number, NULL, &previous) &&
	    !(can_be_ignored && previous.sa_handler == SIG_IGN))
		sigaction(signal_number, &action, NULL);
}
