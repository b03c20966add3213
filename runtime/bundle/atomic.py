"""Writes that a kill or a power cut cannot leave half done."""

import os
import shutil
import sys
import uuid
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_file(path: Path, data: bytes) -> None:
    """Create or replace a file in one step."""
    partial = _beside(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_new_folder(path: Path) -> None:
    path = path.resolve()
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"{path} already exists and is not empty: remove it or choose another --out")
    if path == Path.cwd():
        raise InputError("the output cannot be the current folder: name a new folder with --out")


@contextmanager
def new_folder(path: Path) -> Generator[Path]:
    """Yield a folder to fill, which becomes `path` on success. Nothing is ever overwritten."""
    check_new_folder(path)
    path = path.resolve()
    partial = _beside(path)
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            path.rmdir()  # fails if another command has filled it meanwhile
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def sole_writer(folder: Path) -> Generator[None]:
    """Refuse a folder that another process or thread is changing. The lock dies with its holder."""
    handle = None
    try:
        try:
            if sys.platform == "win32":
                handle = os.open(folder / ".lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
            else:
                import fcntl

                handle = os.open(folder, os.O_RDONLY)
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileExistsError):
            raise InputError(
                f"another command is changing {folder}: wait until it ends, or give --out"
            ) from None
        yield
    finally:
        if handle is not None:
            os.close(handle)
