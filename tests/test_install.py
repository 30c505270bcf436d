"""Installations from the Debian packages and from a clone, tested without the sources."""

import os
import shutil

import pytest

from support.captures import space_frames, write_pcap
from support.frames import build_udp_frame
from support.programs import ROOT, make_eal_arguments, parse_json_lines, run_command

pytestmark = pytest.mark.xdist_group("polling")  # a build would starve a switch's threads

COUNT = "event all show count() every 100ms"
BUILD_TIMEOUT_SECONDS = 600
CPP_PROGRAM = """
#include <trumpet/trumpet.h>
#include <cstdio>
int main() {
    trumpet_options options{};
    trumpet *monitor;
    trumpet_error error;
    options.size = sizeof(options);
    options.events = "event e when sum(volme) > 1";
    if (trumpet_open(&options, &monitor, &error) < 0)
        std::puts(error.message);
}
"""


def clone_checkout(directory):
    """Returns a clone of a repository that holds the working tree, with uncommitted changes."""
    origin = directory / "origin"
    paths = run_command(
        "git", "ls-files", "-co", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines()
    for name in paths:
        if os.path.lexists(ROOT / name):
            (origin / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, origin / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "Copy"]):
        run_command("git", *arguments, cwd=origin)
    run_command("git", "clone", "-q", f"file://{origin}", directory / "trumpet")
    return directory / "trumpet"


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """A directory with the .deb files, and no sources."""
    directory = tmp_path_factory.mktemp("packages")
    run_command(
        "env",
        "DEB_BUILD_OPTIONS=noopt",
        "dpkg-buildpackage",
        "-b",
        "-uc",
        cwd=clone_checkout(directory),
        timeout=BUILD_TIMEOUT_SECONDS,
    )
    for name in ("origin", "trumpet"):
        shutil.rmtree(directory / name)
    return directory


def install_from_packages(request, root):
    for package in request.getfixturevalue("packages").glob("*.deb"):
        run_command("dpkg-deb", "-x", package, root)
    return root / "usr"


def install_from_source(_request, root):
    source = clone_checkout(root.parent / "work")
    # The packages' build covers the optimiser, which would double this one's time.
    run_command("meson", "setup", "build", f"--prefix={root}", "--optimization=0", cwd=source)
    run_command("meson", "install", "-C", "build", cwd=source, timeout=BUILD_TIMEOUT_SECONDS)
    shutil.rmtree(source.parent)
    return root


OVERLAY_CHROOT_SCRIPT = """
mount -t tmpfs none .
cd "$PWD"
mkdir upper work root
mount -t overlay overlay -o lowerdir=/,upperdir=upper,workdir=work root
mount --rbind /dev root/dev
mount -t proc none root/proc
mount --bind "$1" root/mnt
chroot root sh -ec "$2"
"""


@pytest.mark.root
def test_dpkg_installs_and_purges_the_packages(packages, scratch):
    script = """
        dpkg -i /mnt/*.deb >&2
        systemd-analyze verify --man=no tem.service tpm.service
        setpriv --reuid trumpet-tem tem check /usr/share/trumpet/events/incast.events >&2
        id -un trumpet-tpm
        pkg-config --modversion trumpet
        dpkg --purge $(for file in /mnt/*.deb; do dpkg-deb -f $file Package; done) >&2
        test ! -e /usr/bin/tpm
    """
    arguments = ["unshare", "--mount", "--net", "sh", "-ec", OVERLAY_CHROOT_SCRIPT, "sh"]
    assert run_command(*arguments, packages, script, cwd=scratch).stdout.split() == [
        "trumpet-tpm",
        "0.1.0",
    ]


@pytest.mark.parametrize("install", [install_from_packages, install_from_source])
def test_installation_works_without_the_sources(install, request, scratch, processes):
    prefix = install(request, scratch / "root")
    (library_directory,) = {path.parent for path in prefix.rglob("libtrumpet*.so")}
    capture = write_pcap(
        scratch / "in.pcap", space_frames([build_udp_frame(src_port=n) for n in range(200)])
    )

    def sum_counts(text):
        return sum(firing["values"]["count()"] for firing in parse_json_lines(text))

    for program in ("tpm", "tem"):
        assert (
            sum_counts(
                run_command(
                    prefix / "bin" / program, "replay", "--json", "-E", COUNT, capture
                ).stdout
            )
            == 200
        )
        assert list(prefix.glob(f"share/man/man1/{program}.1*"))
        assert (prefix / "share/bash-completion/completions" / program).exists()
    run_command(prefix / "bin/tem", "check", prefix / "share/trumpet/events/incast.events")

    eal = make_eal_arguments(f"net_pcap0,rx_pcap={capture}")
    monitor = processes.start(prefix / "bin/tpm", "run", "--json", "-E", COUNT, "--", *eal)
    monitor.wait_until(lambda: sum_counts(monitor.stdout) == 200)
    monitor.stop()

    def get_build_flags(*arguments):
        environment = {"PKG_CONFIG_PATH": f"{library_directory}/pkgconfig"}
        result = run_command(
            "pkg-config",
            f"--define-variable=prefix={prefix}",
            "--cflags",
            "--libs",
            *arguments,
            env=environment,
        )
        return result.stdout.split()

    example = prefix / "share/doc/trumpet/examples/vhost-switch.c"
    dpdk = run_command("pkg-config", "--cflags", "--libs", "libdpdk").stdout.split()
    run_command(
        "cc", "-std=gnu11", example, "-o", scratch / "switch", *get_build_flags("trumpet"), *dpdk
    )
    (scratch / "user.cpp").write_text(CPP_PROGRAM)
    compile_cpp = ["c++", "-Wall", "-Wextra", "-Wpedantic", "-Werror", scratch / "user.cpp", "-o"]
    run_command(*compile_cpp, scratch / "shared", *get_build_flags("trumpet"))
    run_command(
        *compile_cpp, scratch / "static", "-static", *get_build_flags("--static", "trumpet")
    )
    assert (
        "volume"
        in run_command(scratch / "shared", env={"LD_LIBRARY_PATH": str(library_directory)}).stdout
    )
    assert "volume" in run_command(scratch / "static").stdout
