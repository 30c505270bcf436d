tem_sources = files(
  'commands/client.c', 'commands/cmd_check.c', 'commands/cmd_client.c', 'commands/cmd_history.c',
  'commands/cmd_key.c', 'commands/cmd_replay.c', 'commands/cmd_serve.c', 'commands/cmd_top.c',
  'commands/main.c', 'server/capability.c', 'server/catalog.c', 'server/change.c',
  'server/commit.c', 'server/dashboard.c', 'server/listener.c', 'server/listing.c', 'server/loop.c',
  'server/message.c', 'server/reload.c', 'server/requests.c', 'server/restore.c',
  'server/server.c', 'server/store.c', 'server/subscriber.c', 'server/watermarks.c',
  'commands/cmd_query.c', 'commands/output_file.c', 'server/live_query.c', 'server/query_requests.c',
  'web/http_routes.c', 'web/metrics.c',
)
tem_sources += files('server/inventory_sources.c')
tem_sources += files(
  'commands/cmd_audit.c', 'commands/cmd_watch.c', 'commands/remote.c', 'server/audit.c',
  'server/records.c', 'server/watch.c', 'server/watch_record.c', 'web/command_api.c',
)
tem_sources += files('server/export.c')
history_sources = files(
  'history/batch.c', 'history/database.c', 'history/incident_report.c', 'history/postgres.c',
  'history/reader.c', 'history/results.c', 'history/retention.c', 'history/schema.c',
  'history/sqlite.c', 'history/stored_row.c', 'history/writer.c', 'server/outbox.c', 'server/page_url.c',
  'server/state_log.c', 'server/state_record.c', 'state.c', 'web/api_json.c',
)
history_deps = [dependency('sqlite3'), dependency('libpq')]
history = declare_dependency(include_directories: '.', dependencies: history_deps,
  link_with: static_library('history', history_sources, dependencies: [internals] + history_deps))

subdir('kubernetes')

tem_deps = [internals, kubernetes, jemalloc, history, dependency('libevent')]
tem = executable('tem', tem_sources, dependencies: tem_deps, install: true,
  c_args: '-DTRUMPET_DYGRAPHS="@0@"'.format(get_option('dygraphs')))
