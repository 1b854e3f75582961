"""A digest of weights on disk that is cheap whatever their size, and does not depend on their path."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import xxhash

_SAMPLES = 1 << 16
_SAMPLE_NBYTES = 4096
_CHUNK_NBYTES = 1 << 22
_MAX_HEADER_NBYTES = 100_000_000  # As in safetensors itself.
_READERS = 16  # A network file system is slow to answer, but answers many at once.
# Training new tokens changes only a few of its rows, which samples would miss.
_TOKEN_EMBEDDING = re.compile(
    r"\b(embed|embed_tokens|embeddings?|tok_embeddings|word_embeddings|wte)\.weight$"
)
_MAX_EMBEDDING_NBYTES = 8 << 30


class _Tensor(msgspec.Struct):
    dtype: str
    shape: list[int]
    data_offsets: tuple[int, int]


def fingerprint(files: Sequence[Path]) -> str:
    """Every tensor of a safetensors file is sampled, and any other file is read whole.

    File names do not count, nor which file has which tensor. Raises OSError or ValueError.
    """
    # A power of two, so that the size of the headers seldom moves it.
    stride = 1 << (sum(file.stat().st_size for file in files) // _SAMPLES).bit_length()
    with ThreadPoolExecutor(_READERS, "kvflow-fingerprint") as readers:
        digests = [
            each for found in readers.map(lambda file: _digests(file, stride), files) for each in found
        ]
    return xxhash.xxh3_128_hexdigest(b"".join(sorted(digests)))


def last_change(files: Iterable[Path]) -> int:
    """When these files or the paths to them last changed, as `time.time_ns()` counts. Raises OSError."""
    return max(time for file in files for time in _change_times(file.absolute()))


def _change_times(file: Path) -> Iterator[int]:
    yield file.stat().st_ctime_ns  # Unlike its mtime, no copy preserves it.
    for folder in map(Path.stat, file.resolve().parents):
        if folder.st_ctime_ns != folder.st_mtime_ns:  # It was renamed. A new entry would have set both.
            yield folder.st_ctime_ns
    yield from _link_times(file)


def _link_times(path: Path) -> Iterator[int]:
    for link in filter(Path.is_symlink, (path, *path.parents)):
        yield link.lstat().st_ctime_ns
        yield from _link_times(link.parent.resolve() / link.readlink())


def _digests(file: Path, stride: int) -> list[bytes]:
    with file.open("rb", buffering=0) as opened:
        fd = opened.fileno()
        size = os.fstat(fd).st_size
        try:
            if file.suffix != ".safetensors":
                return [_digest("", _whole(fd, range(size)))]
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)
            return [
                _digest(f"{name} {tensor.dtype} {tensor.shape}", _sampled(fd, name, extent, stride))
                for name, tensor, extent in _tensors(fd, size)
            ]
        except ValueError as error:
            raise ValueError(f"{file} is damaged: {error}") from None


def _tensors(fd: int, size: int) -> Iterator[tuple[str, _Tensor, range]]:
    header_nbytes = int.from_bytes(_read(fd, 0, 8), "little")
    if header_nbytes > _MAX_HEADER_NBYTES:
        raise ValueError("it has no safetensors header")
    for name, entry in msgspec.json.decode(_read(fd, 8, header_nbytes), type=dict[str, msgspec.Raw]).items():
        if name != "__metadata__":
            tensor = msgspec.json.decode(entry, type=_Tensor)
            start, stop = (8 + header_nbytes + offset for offset in tensor.data_offsets)
            if not 8 + header_nbytes <= start <= stop <= size:
                raise ValueError(f"tensor {name!r} lies outside it")
            yield name, tensor, range(start, stop)


def _sampled(fd: int, name: str, extent: range, stride: int) -> Iterable[bytes]:
    count = -(-len(extent) // stride)
    embedding = _TOKEN_EMBEDDING.search(name) and len(extent) <= _MAX_EMBEDDING_NBYTES
    if embedding or len(extent) <= count * _SAMPLE_NBYTES:
        return _whole(fd, extent)
    step = len(extent) // count
    first = extent.start + (step - _SAMPLE_NBYTES) // 2
    return (_read(fd, first + number * step, _SAMPLE_NBYTES) for number in range(count))


def _whole(fd: int, extent: range) -> Iterator[bytes]:
    return (_read(fd, at, min(_CHUNK_NBYTES, extent.stop - at)) for at in extent[::_CHUNK_NBYTES])


def _read(fd: int, offset: int, nbytes: int) -> bytes:
    if len(found := os.pread(fd, nbytes, offset)) < nbytes:
        raise ValueError("it is cut short")
    return found


def _digest(label: str, pieces: Iterable[bytes]) -> bytes:
    digest = xxhash.xxh3_128(label.encode())
    for piece in pieces:
        digest.update(piece)
    return digest.digest()
