library_sources += files(
  'checkpoint.c', 'flow_ranking.c', 'gap_log.c', 'incidents.c', 'incidents_save.c', 'instances.c',
  'recording_pcapng.c', 'recording_select.c',
)
