#include "app/cli/reload.h"

#include <signal.h>
#include <stdatomic.h>
#include <sys/stat.h>

#include "util/thread.h"

static struct {
	int (*reload)(void *user, struct trumpet_error *error);
	void *user;
	struct logger logger;
	pthread_t thread;
	atomic_bool is_running;
} reloader;

static sigset_t get_signal_set(void)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGHUP);
	return signals;
}

void reload_block_signal(void)
{
	const sigset_t signals = get_signal_set();

	pthread_sigmask(SIG_BLOCK, &signals, NULL);
}

static void *run_reloader(void *)
{
	const sigset_t signals = get_signal_set();
	struct trumpet_error error;
	int signal_number;

	while (sigwait(&signals, &signal_number) == 0 && reloader.is_running) {
		if (reloader.reload(reloader.user, &error))
			logger_printf(reloader.logger, TRUMPET_LOG_WARNING,
				      "the reload failed and changed nothing: %s", error.message);
		else
			logger_printf(reloader.logger, TRUMPET_LOG_INFO,
				      "reloaded the configuration");
	}
	return NULL;
}

int reload_start(int (*reload)(void *user, struct trumpet_error *error), void *user,
		 struct logger logger, struct trumpet_error *error)
{
	reloader.reload = reload;
	reloader.logger = logger;
	reloader.user = user;
	reloader.is_running = true;

	return thread_start(&reloader.thread, "trumpet-reload", run_reloader, NULL, error);
}

void reload_stop(void)
{
	reloader.is_running = false;
	if (reloader.thread)
		pthread_kill(reloader.thread, SIGHUP);
	thread_join(&reloader.thread);
}

bool reload_can_reread(const char *path)
{
	struct stat file;

	return path && (stat(path, &file) || S_ISREG(file.st_mode) || S_ISDIR(file.st_mode));
}
