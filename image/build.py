"""Builds dist/criproxy-image.tar, an OCI archive, and dist/criproxy.tar.gz, for this machine's architecture.

It needs micromamba, binutils and the package registries, but no container engine. The tarball is the image's
upper layer: the program with a Python of its own, in opt/criproxy/VERSION. It runs from any folder.
"""

import argparse
import gzip
import hashlib
import io
import json
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from criproxy import __version__

HERE = Path(__file__).parent
PREFIX = Path("opt/criproxy", __version__)
#: For OCI, for conda, and where programs look for the loader.
ARCHITECTURE, PLATFORM, LOADER = {
    "x86_64": ("amd64", "linux-64", "lib64/ld-linux-x86-64.so.2"),
    "aarch64": ("arm64", "linux-aarch64", "lib/ld-linux-aarch64.so.1"),
}[platform.machine()]
C_LIBRARIES = "libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libresolv.so.2"
LIBRARIES = "bz2 crypto expat ffi gcc_s lzma mpdec sqlite3 ssl stdc++ uuid z"
UNUSED = """test idlelib tkinter turtledemo ensurepip pydoc_data config-*
    lib-dynload/_t[ke]* lib-dynload/_curses* lib-dynload/readline*"""
ON_A_NODE = '#!/bin/sh\nexec "$(dirname "$(readlink -f "$0")")/python" -P -m criproxy "$@"\n'
IN_THE_IMAGE = f"#!/{PREFIX}/bin/python -P\nfrom criproxy.cli.in_image import main\n\nmain()\n"
OCI = "application/vnd.oci.image"


def run(*command):
    if subprocess.run(list(map(str, command))).returncode:
        sys.exit(f"{command[0]} failed")


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def fetch_python(folder):
    lines = (HERE / "conda.txt").read_text().format(platform=PLATFORM).splitlines()
    pins = [line for line in lines if not line.startswith("#")]
    options = [
        "--quiet",
        "--yes",
        "--no-deps",
        "--always-copy",
        "--override-channels",
        "--channel=conda-forge",
    ]
    run("micromamba", "create", *options, f"--prefix={folder}", f"--relocate-prefix=/{PREFIX}", *pins)


def make_program(conda, program, plugins):
    (library,) = (path for path in conda.glob("lib/python3.*") if not path.is_symlink())
    (program / "bin").mkdir(parents=True)
    shutil.copy(conda / "bin" / library.name, python := program / "bin/python")
    for pattern in (*UNUSED.split(), "site-packages/*"):
        for path in library.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    shutil.copytree(library, program / "lib" / library.name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (path for name in LIBRARIES.split() for path in conda.glob(f"lib/lib{name}.so.*")):
        shutil.copy(path, program / "lib", follow_symlinks=False)

    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    install = [*pip, "--python", python, "install", "--no-compile", "--root-user-action=ignore"]
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", conda, HERE.parent)
    run(*install, "--only-binary=:all:", "--no-deps", "-r", HERE / "requirements.txt", *conda.glob("*.whl"))
    if plugins:
        run(*install, "-c", HERE / "requirements.txt", *plugins)
    run(*pip, "--python", python, "check")
    for path in (*program.glob("bin/*"), *program.rglob("direct_url.json"), *program.rglob("RECORD")):
        if path != python:  # they name the folder that it was built in
            path.unlink()
    run("strip", "--strip-unneeded", python, *program.rglob("*.so"), *program.glob("lib/*.so.*"))
    script(program / "bin/criproxy", ON_A_NODE)
    for path in list(program.rglob("__pycache__")):
        shutil.rmtree(path)
    digest = hashlib.sha256()
    for path in sorted(filter(Path.is_file, program.rglob("*"))):
        digest.update(bytes(path.relative_to(program)) + hashlib.sha256(path.read_bytes()).digest())
    (program / "BUILD").write_text(f"{__version__}-{digest.hexdigest()[:12]}\n")
    # A copy has other times, which would outdate the usual kind of bytecode.
    compile_all = ["-m", "compileall", "-fq", "-j0", "--invalidation-mode=checked-hash"]
    run(python, "-B", *compile_all, "-s", program, "-p", f"/{PREFIX}", program / "lib")


def make_base(conda, base):
    (system,) = conda.glob("*/sysroot/lib64")
    for name in (LOADER, *(f"lib64/{name}" for name in C_LIBRARIES.split())):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(system / Path(name).name, base / name)
    run("strip", "--strip-debug", *base.glob("lib64/*"))
    script(base / "usr/local/bin/criproxy", IN_THE_IMAGE)
    (base / "tmp").mkdir()


def layer(root, *names):
    """The compressed bytes, and the digest of the plain ones."""

    def plain(entry):
        mode = 0o1777 if entry.name == "tmp" else 0o755 if entry.mode & 0o100 else 0o644
        return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, mode=mode, deep=False)

    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name in names:
            archive.add(root / name, name, filter=plain)
    return gzip.compress(
        data.getbuffer(), 6, mtime=0
    ), f"sha256:{hashlib.sha256(data.getbuffer()).hexdigest()}"


def write_archive(path, layers):
    def add(name, data):
        entry = tarfile.TarInfo(name)
        entry.size = len(data)
        archive.addfile(entry, io.BytesIO(data))

    def blob(kind, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        add(f"blobs/sha256/{(digest := hashlib.sha256(data).hexdigest())}", data)
        return {"mediaType": f"{OCI}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    here = {"architecture": ARCHITECTURE, "os": "linux"}
    config = {
        **here,
        "config": {"Entrypoint": ["criproxy"], "Env": ["PATH=/usr/local/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [diff_id for _, diff_id in layers]},
    }
    with tarfile.open(path, "w") as archive:
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{OCI}.manifest.v1+json",
            "config": blob("config.v1+json", config),
            "layers": [blob("layer.v1.tar+gzip", data) for data, _ in layers],
        }
        named = {"platform": here, "annotations": {"org.opencontainers.image.ref.name": __version__}}
        index = {"schemaVersion": 2, "manifests": [blob("manifest.v1+json", manifest) | named]}
        add("index.json", json.dumps(index).encode())
        add("oci-layout", b'{"imageLayoutVersion": "1.0.0"}')


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("dist"))
    parser.add_argument("plugins", nargs="*", help="Python resize plugins to include, as pip takes them")
    options = parser.parse_args()
    for needed, source in (("micromamba", "conda-forge"), ("strip", "binutils")):
        if not shutil.which(needed):
            sys.exit(f"building the image needs {needed}, from {source}")
    with tempfile.TemporaryDirectory() as folder:
        conda, base, top = (Path(folder, name) for name in ("conda", "base", "top"))
        fetch_python(conda)
        make_program(conda, top / PREFIX, options.plugins)
        make_base(conda, base)
        layers = [layer(base, *sorted(path.name for path in base.iterdir())), layer(top, str(PREFIX))]
    options.output.mkdir(parents=True, exist_ok=True)
    (options.output / "criproxy.tar.gz").write_bytes(layers[-1][0])
    write_archive(image := options.output / "criproxy-image.tar", layers)
    print(f"Built {image} ({image.stat().st_size / 2**20:.0f} MiB), and criproxy.tar.gz beside it")


if __name__ == "__main__":
    main()
