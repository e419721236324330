"""Outputs that are complete or absent: written under a hidden name, then renamed into place."""

import ctypes
import os
import secrets
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tensorferry.errors import OutputError

_PARTIAL = ".partial"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def refuse_existing(path: Path, *, force: bool) -> None:
    """Call this before long work, so that the user does not wait for the refusal."""
    if os.path.lexists(path) and not force:
        raise OutputError(f"{path} exists already. Choose another name, or pass --force (force=True) to replace it.")


@contextmanager
def new_file(path: str | os.PathLike[str], *, force: bool = False) -> Iterator[Path]:
    """Yield a path to write. It becomes `path` if the block succeeds, and is removed otherwise."""
    target = Path(path)
    if target.is_dir():
        raise OutputError(f"{target} is a folder. Give the name of a file.")
    refuse_existing(target, force=force)
    with _staging(target, target.parent) as staged:
        yield staged
        _flush(staged)
        refuse_existing(target, force=force)
        staged.replace(target)


def refuse_filled_folder(path: Path, *, force: bool) -> None:
    if path.exists() and not path.is_dir():
        raise OutputError(f"{path} is a file. Give the name of a folder.")
    if path.is_dir() and any(not _is_staging(child) for child in path.iterdir()):
        refuse_existing(path, force=force)


@contextmanager
def new_folder(path: str | os.PathLike[str], *, entry: str, force: bool = False) -> Iterator[Path]:
    """Yield an empty folder to fill with files. If the block succeeds, they go to `path`; other files there stay.

    `entry` names the file without which nothing reads the others.
    """
    refuse_filled_folder(Path(path), force=force)
    target = Path(path).resolve()
    must_stay = target.is_dir() and (
        Path.cwd().is_relative_to(target) or target.is_mount() or not os.access(target.parent, os.W_OK)
    )
    with _staging(target, target if must_stay else target.parent) as staged:
        staged.mkdir()
        yield staged
        names = sorted((file.name for file in staged.iterdir()), key=lambda name: name == entry)
        for name in names:
            _flush(staged / name)
        refuse_filled_folder(Path(path), force=force)
        with uninterrupted():
            if not target.exists():
                staged.rename(target)
            elif must_stay or not _exchange(staged, target):
                _replace_each(names, staged, target)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C and a polite kill back until the block ends. Only the main thread can."""
    is_main = threading.current_thread() is threading.main_thread()
    held: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if is_main and signal.getsignal(number) is not None]
    handlers = {number: signal.signal(number, lambda received, _: held.append(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in held:
            signal.raise_signal(received)


def _exchange(staged: Path, target: Path) -> bool:
    """Swap the two folders in one step, with links to the user's own files. False where that cannot be done."""
    others = [child for child in target.iterdir() if child.name != "__pycache__"]
    rename = getattr(ctypes.CDLL(None), "renameat2", None)  # Linux has it, and Python does not offer it.
    if rename is None or any(child.is_dir() for child in others):
        return False
    try:
        for child in others:
            if not (staged / child.name).exists():
                os.link(child, staged / child.name, follow_symlinks=False)
        shutil.copymode(target, staged)
    except OSError:
        return False
    return not rename(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(target), _RENAME_EXCHANGE)


def _replace_each(names: list[str], staged: Path, target: Path) -> None:
    """The last name goes first and comes back last, so that a kill cannot leave old and new files that load."""
    if folders := [name for name in names if (target / name).is_dir()]:
        raise OutputError(f"{target / folders[0]} is a folder, where a file is to go. Move it away.")
    previous = staged / _PARTIAL
    previous.mkdir()
    moves = [(target / name, previous / name) for name in reversed(names) if os.path.lexists(target / name)]
    moves += [(staged / name, target / name) for name in names]
    for count, (source, destination) in enumerate(moves):
        try:
            source.rename(destination)
        except BaseException:
            for home, moved in reversed(moves[:count]):
                moved.rename(home)
            raise


@contextmanager
def _staging(target: Path, folder: Path) -> Iterator[Path]:
    staged = folder / f".{target.name[:50]}.{secrets.token_hex(4)}{_PARTIAL}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield staged
    except OSError as error:
        raise OutputError(f"{target} could not be written: {error.strerror or error}.") from error
    finally:
        if os.path.isdir(staged):
            shutil.rmtree(staged, ignore_errors=True)
        elif os.path.lexists(staged):
            staged.unlink()


def _is_staging(path: Path) -> bool:
    return path.name.startswith(".") and path.name.endswith(_PARTIAL)


def _flush(file: Path) -> None:
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
