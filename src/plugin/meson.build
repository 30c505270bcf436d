burst_sources = files('bursts.c', 'core_memory.c', 'poll_set.c', 'thread_slots.c')
plugin_sources = ethdev_sources + burst_sources + files('attach.c', 'plugin.c')
