# Every fuzz_*.c here is one libFuzzer target; `run` says how to add one. Other compilers than
# clang get the files only so that the linters know how to read them.
listing = run_command('sh', '-c', 'cd "$0" && find . -name "fuzz_*.c" -printf "%f "',
                    meson.current_source_dir(), check: true)
foreach source : listing.stdout().split()
  build_target(source.split('.')[0], source, dependencies: [internals, kubernetes, simulation, history, libmnl],
               build_by_default: false,
               target_type: cc.get_id() == 'clang' ? 'executable' : 'static_library',
               link_args: '-fsanitize=fuzzer')
endforeach
