# Every bench_*.c here is one benchmark, which `run` builds when it is asked for.
listing = run_command('sh', '-c', 'cd "$0" && find . -name "bench_*.c" -printf "%f "',
                    meson.current_source_dir(), check: true)
foreach source : listing.stdout().split()
  executable(source.split('.')[0], [source] + (source.contains('hypervisor') ? ['hypervisor_traffic.c'] : []),
             dependencies: [internals, jemalloc, simulation] + (source.contains('history') ? [history] : []),
             build_by_default: false)
endforeach
