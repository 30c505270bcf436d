app_sources += files(
  'format.c', 'output_writer.c', 'progress.c', 'spool.c', 'summary.c', 'table.c', 'watchdog.c',
  'csv_writer.c', 'incident_labels.c', 'quantity_text.c',
)
