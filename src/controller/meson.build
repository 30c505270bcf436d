controller_sources = files(
  'address_bound.c', 'address_map.c', 'address_sync.c', 'assignment.c',
  'contributors.c', 'controller.c',
  'coverage.c', 'event_state.c', 'event_table.c', 'explain.c', 'firing.c', 'follower.c',
  'host_table.c', 'hosts_file.c', 'messages.c', 'placement.c', 'polls.c', 'reactions.c',
  'queries.c', 'reports.c', 'sessions.c', 'shares.c', 'windows.c',
  'inventory_sync.c',
)
