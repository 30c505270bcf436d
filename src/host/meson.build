library_sources += files(
  'core_reader.c', 'host.c', 'local_events.c', 'merge.c', 'recording_jobs.c', 'rollup.c',
  'shared_rows.c', 'triggers.c',
  'uplink/address_report.c', 'uplink/gap_report.c', 'uplink/host_map.c', 'uplink/link.c',
  'uplink/membership.c', 'host_inventory.c', 'uplink/inventory_receiver.c',
  'uplink/group_owner.c', 'uplink/new_addresses.c', 'uplink/omitted_rows.c', 'uplink/result_log.c',
  'uplink/row_filter.c', 'uplink/session.c', 'uplink/trigger_set.c', 'uplink/uplink.c', 'windows.c',
)
library_sources += files('export/exporter.c', 'export/flow_cache.c', 'export/vector_cache.c')
