app_sources += files(
  'event_sources.c', 'live_clock.c', 'live_monitor.c', 'monitor_options.c', 'replay.c',
  'replay_cluster.c', 'replay_input.c', 'tuning.c', 'tuning_report.c',
)
