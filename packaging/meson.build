# What `meson install` adds to the programs and libraries.
data_directory = get_option('datadir')

install_headers('../include/trumpet/trumpet.h', '../include/trumpet/vectors.h', subdir: 'trumpet')
install_data('../README.md', '../CHANGELOG.md', install_dir: docs_directory)
install_subdir('../docs', install_dir: docs_directory)
install_subdir('../examples', install_dir: docs_directory, exclude_files: 'meson.build')
install_subdir('../events', install_dir: data_directory / 'trumpet')

import('pkgconfig').generate(
  name: 'trumpet',
  description: 'Checks every packet that a program shows it against a set of events',
  libraries: ['-L${libdir}', '-ltrumpet'],
  libraries_private: library_link_deps)

# The programs print these from their command tables, so a cross build omits them.
if meson.can_run_host_binaries()
  foreach name, program : {'tpm': tpm, 'tem': tem}
    foreach generated : [['--manual', name + '.1', get_option('mandir') / 'man1'],
                    ['--bash-completion', name, data_directory / 'bash-completion/completions'],
                    ['--zsh-completion', '_' + name, data_directory / 'zsh/site-functions']]
      custom_target(name + generated[0], command: [program, generated[0]], output: generated[1], capture: true,
                    install: true, install_dir: generated[2])
    endforeach
  endforeach
endif

paths = {'bindir': get_option('prefix') / get_option('bindir'),
         'docs': get_option('prefix') / docs_directory}
foreach unit : ['tem.service', 'tpm.service']
  configure_file(input: unit + '.in', output: unit, configuration: paths,
                 install_dir: 'lib/systemd/system')
endforeach
install_data('trumpet.sysusers', rename: 'trumpet.conf', install_dir: 'lib/sysusers.d')
install_data('alerts.yml', 'grafana-dashboard.json', install_dir: data_directory / 'trumpet')
