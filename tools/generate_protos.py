"""Generate the Python code for everything in protos/. With --check, fail if it is stale."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROTOS = ROOT / "protos"


def protoc(sources: list[Path], *options: str) -> None:
    programs = Path(sys.executable).parent
    plugins = [f"--plugin={programs / name}" for name in ("protoc-gen-mypy", "protoc-gen-mypy_grpc")]
    command = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTOS}", *plugins, *options]
    subprocess.run([*command, *map(str, sources)], check=True)


def generate() -> dict[Path, bytes]:
    sources = sorted(PROTOS.rglob("*.proto"))
    services = [path for path in sources if re.search(r"^service ", path.read_text(), re.MULTILINE)]
    with tempfile.TemporaryDirectory() as out:
        protoc(sources, f"--python_out={out}", f"--mypy_out=quiet:{out}")
        if services:
            protoc(services, f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}")
        files = {ROOT / path.relative_to(out): path.read_bytes() for path in Path(out).rglob("*_pb2*")}
    return files | {path.with_name("__init__.py"): b'"""Generated from protos/."""\n' for path in files}


def main() -> None:
    wanted = generate()
    orphans = [path for path in ROOT.glob("criproxy/**/*_pb2*.py*") if path.suffix != ".pyc"]
    orphans = [path for path in orphans if path not in wanted]
    stale = [path for path, code in wanted.items() if not path.exists() or path.read_bytes() != code]
    if "--check" in sys.argv:
        if names := [str(path.relative_to(ROOT)) for path in stale + orphans]:
            sys.exit(f"Generated code is stale; run `make protos`: {', '.join(names)}")
        return
    for path in orphans:
        path.unlink()
    for path in stale:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(wanted[path])


if __name__ == "__main__":
    main()
