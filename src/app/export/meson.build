app_sources += files(
  'hooks/alert_json.c', 'hooks/alerts.c', 'hooks/config.c', 'hooks/delivery.c',
  'hooks/dispatch.c', 'hooks/hook.c', 'hooks/hooks.c', 'hooks/message.c', 'hooks/queue.c',
  'hooks/writer.c', 'http.c', 'http_access.c', 'http_certificate.c', 'prometheus.c',
  'recording_files.c', 'series.c',
  'hooks/slack_json.c',
)
app_deps += [dependency('libcurl'), dependency('libmicrohttpd'), dependency('gnutls')]
app_sources += files(
  'stream/collector_transport.c', 'stream/exports.c', 'stream/file_transport.c', 'stream/ipfix.c',
  'stream/kafka_transport.c', 'stream/options.c', 'stream/outbox_transport.c',
  'stream/record_json.c', 'stream/transport.c',
)
app_deps += [dependency('libfixbuf', include_type: 'system'), dependency('rdkafka')]
