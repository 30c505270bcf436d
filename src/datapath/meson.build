library_sources += files(
  'accumulator.c', 'batch_path.c', 'burst_parse.c', 'burst_prefetch.c', 'class_table.c', 'core.c',
  'core_time.c', 'count_path.c', 'duplicates.c', 'flow_table.c', 'inspect.c', 'inspect_connection.c', 'inspect_dns.c', 'transaction_table.c', 'match.c', 'msg_bus.c', 'offload.c', 'overload.c',
  'ownership.c', 'recorder.c', 'sample_batch.c', 'sample_expr.c', 'scatter.c', 'segment_ring.c',
  'simd/simd_parser.c', 'slow_path.c', 'stats_ring.c', 'tcp.c', 'tcp_ack.c',
)
library_sources += files('packet_log.c')
if x86_simd
  library_sources += files('simd/avx2.c', 'simd/avx512.c')
endif
