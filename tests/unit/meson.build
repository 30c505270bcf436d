# Every test_*.c here is one cmocka program.
cmocka = dependency('cmocka', required: false, disabler: true)
listing = run_command('sh', '-c', 'cd "$0" && find . -name "test_*.c" -printf "%f "',
                    meson.current_source_dir(), check: true)
foreach source : listing.stdout().split()
  name = source.split('.')[0]
  test(name, executable(name, source, dependencies: [internals, cmocka, simulation, history, libmnl], build_by_default: false),
       timeout: 120)
endforeach
