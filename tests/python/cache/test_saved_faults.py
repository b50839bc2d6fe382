"""Files that are cut short, altered or forged, and saves that fail."""

import copy
import errno
import itertools
import os
import random
import resource
import signal
import struct
import tracemalloc
from types import SimpleNamespace

import pytest
import torch

from blocks import Blocks
from models import logits, tokens
from operator_rig import feed, operator, qkv
from saved_files import contents, fixed_twins, forge
from sparse_kv import SparseCache
from sparse_kv.cache.io import atomic, tensor_file
from sparse_kv.cache.io.tensor_file import FileError
from sparse_kv.core import memory

WILD = [-(2**31), -1, 0, 1, 2, 3, 15, 16, 17, 127, 128, 255, 299, 300, 301, 65536, 2**30, 2**31 - 1]
WILD_FACTS = [*WILD, 2**70, 0.5, float("nan"), None, True, "", "SKETCH", "FP32", [], [1], {}, {"a": 1}]


@pytest.fixture
def live(tmp_path):
    """An operator with one sequence, a file of another, and a check that the first is untouched."""
    attention, rows = operator(layers=1, topk=2), qkv(301)
    feed(attention, qkv(200), 0, 200)
    attention.save(tmp_path / "a.skv", 200)
    feed(attention, rows, 0, 300)
    expected = feed(attention, rows, 300, 301, "generate")
    return attention, tmp_path / "a.skv", lambda: torch.equal(feed(attention, rows, 300, 301, "generate"), expected)


def test_any_cut_or_changed_byte_is_refused_and_changes_nothing(live):
    attention, path, untouched = live
    data, rng = path.read_bytes(), random.Random(0)
    header = 8 + struct.unpack("<Q", data[:8])[0]
    places = [*range(10), *rng.sample(range(header), 150), *rng.sample(range(header, len(data)), 50), len(data) - 1]
    for at in places:
        path.write_bytes(data[:at])
        with pytest.raises(FileError, match=r"a\.skv is cut short"):
            attention.load(path, 200)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
        with pytest.raises(FileError, match=r"a\.skv " + ("is damaged" if at >= header else "")):
            attention.load(path, 200)
    path.write_bytes(data + b"\0")
    with pytest.raises(FileError, match="1 bytes after its end"):
        attention.load(path, 200)
    assert untouched()


def fail_reading(monkeypatch, number):
    """Has the disk fail after the first piece of a file's rows, when they are read for the `number`-th time."""
    chunks, readings = tensor_file.Reader.chunks, itertools.count(1)

    def failing(reader, name, *more):
        fails = name.endswith(".rows") and next(readings) == number
        for chunk in chunks(reader, name, *more):
            yield chunk
            if fails:
                raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(tensor_file.Reader, "chunks", failing)


def test_a_load_that_fails_midway_changes_nothing_since_it_reads_once(live, monkeypatch):
    attention, path, untouched = live
    fail_reading(monkeypatch, 1)
    with pytest.raises(OSError, match="Input/output error"):
        attention.load(path, 200)
    assert untouched()
    (fresh := operator(layers=1, topk=2)).load(path, 200)
    fail_reading(monkeypatch, 2)
    attention.load(path, 200)
    step = qkv(201), 200, 201, "generate"
    assert torch.equal(feed(attention, *step), feed(fresh, *step))


def test_load_kvcache_reads_once_over_live_blocks_and_twice_if_memory_is_short(tmp_path, monkeypatch, caplog):
    blocks, path = Blocks(layer_num=1), tmp_path / "a.skv"
    blocks.table, saved = blocks.table.flip(1), blocks.keys(200)
    blocks.write(saved, saved)
    blocks.run(blocks.cache.dump_kvcache(blocks.table[0], 200, path))
    for short in (False, True):
        blocks.write(blocks.keys(200), blocks.keys(200))
        with monkeypatch.context() as patch:
            if short:
                patch.setattr(memory, "MIN_CHECKED", 1)
                patch.setattr(memory, "cpu", SimpleNamespace(available_memory=lambda: 1000))
            else:
                fail_reading(patch, 2)
            blocks.run(blocks.cache.load_kvcache(path))
        assert torch.equal(blocks.read([200])[0], saved) and ("is read twice" in caplog.text) == short


def test_other_files_are_refused_with_the_cause(live, tmp_path):
    attention, path, untouched = live
    (metadata, tensors), other = contents(path), tmp_path / "b.skv"

    def refused(message, path=other):
        with pytest.raises(FileError, match=message):
            attention.load(path, 200)

    forge(other, metadata | {"version": "2"}, tensors)
    refused("has format version 2, and this release reads 1")
    forge(other, metadata | {"format": "pt"}, tensors)
    refused("is a safetensors file, but not a saved cache")
    forge(other, metadata, tensors, lambda header: header["0.0.rows"].update(shape=[2**40, 2**20]))
    refused("the type, shape and offsets of 0.0.rows disagree")
    forge(other, metadata, tensors | {"0.0.anchors": tensors["0.0.anchors"] + 32})
    refused("0.0.anchors is missing or holds impossible values")
    other.write_bytes(struct.pack("<Q", 200_001) + b'{"a":' * 40_000 + b"1")
    refused("its header is invalid")
    torch.save(tensors, other)
    refused("is not a saved cache")
    os.mkfifo(tmp_path / "pipe")
    refused("is not a regular file", tmp_path / "pipe")
    with pytest.raises(FileError, match="has head_dim 64, and this cache has 32"):
        operator(layers=1, head_dim=32).load(path, 200)
    with pytest.raises(FileError, match="was not saved by a SparseCache"):
        SparseCache.load(path, fixed_twins()[0])
    with pytest.raises(TypeError, match="path is a int"):
        attention.load(3, 200)
    assert untouched()


def spoil(rng, metadata, tensors):
    """Changes one fact, or one tensor's size or values."""
    if rng.random() < 0.3:
        parent = metadata["cache"]
        while True:
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
            if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9):
                break
            parent = parent[key]
        parent.pop(key) if rng.random() < 0.2 else parent.__setitem__(key, rng.choice(WILD_FACTS))
        return
    name = rng.choice(list(tensors))
    x, kind = tensors[name].clone(), rng.random()
    if kind < 0.2:
        x = rng.choice([x[:0], x[1:], torch.cat([x, x]), x[..., 1:], x[None], x.float()])
    elif x.dtype == torch.int32:
        x.view(-1)[rng.randrange(min(x.numel(), rng.choice([6, 10**6])))] = rng.choice(WILD)
    else:
        x.view(torch.uint8).random_(*rng.choice([(0, 256), (0, 32), (255, 256), (124, 128)]))
    tensors[name] = x


@pytest.mark.parametrize(
    "options",
    [
        {"kv_type": "Q4_0", "token_step": 4},
        {"kv_type": "BF16", "anchor_type": "QUEST", "token_step": 4, "layer_step": 2},
        {"anchor_type": "DYNAMIC", "preselect_block": True, "preselect_block_count": 5},
    ],
)
def test_right_checksums_over_wild_contents_crash_nothing(options, device, tmp_path):
    model, ids, rng = fixed_twins()[0].to(device), tokens(305, device=device), random.Random(0)
    cache = SparseCache(model.config, 96, **options)
    for some in ids[:, :300].split([299, 1], 1):
        logits(model, some, cache)
    cache.save(path := tmp_path / "a.skv", token_ids=ids[:, :300])
    (metadata, tensors), outcomes = contents(path), []
    for _ in range(int(os.environ.get("SPARSE_KV_FUZZ_CASES", 60))):
        spoil(rng, *(spoiled := (copy.deepcopy(metadata), dict(tensors))))
        try:
            loaded = SparseCache.load(forge(path, *spoiled), model)
            for some in ids[:, 300:].split([1, 1, 2, 1], 1):
                logits(model, some, loaded)
            outcomes.append("ran" if loaded.stats()["tokens"] == 305 else "lost tokens")
        except FileError:
            outcomes.append("refused")
        except ValueError as error:  # NaN in one layer's output is refused as the next one's keys
            outcomes.append("ran" if "must be finite" in str(error) or "max_seq_len" in str(error) else str(error))
    assert set(outcomes) == {"ran", "refused"}


@pytest.mark.parametrize("unnamed_drafts", [True, False])
def test_a_full_disk_leaves_the_earlier_file(unnamed_drafts, live, monkeypatch):
    attention, path, untouched = live
    if not unnamed_drafts:
        monkeypatch.setattr(os, "O_TMPFILE", 0)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"File too large: '.*a\.skv'"):
            attention.save(path, 300)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before and os.listdir(path.parent) == ["a.skv"] and untouched()
    attention.save(path, 300)
    assert contents(path)[1]["0.0.counts"][0] == 300 and os.listdir(path.parent) == ["a.skv"]
    with pytest.raises(OSError, match=f"needs {2**62:,} bytes, and the disk has"):
        atomic.check_target(str(path), 2**62)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_leaves_the_earlier_file(live):
    _, path, _ = live
    before = path.read_bytes()

    def chunks():
        yield memoryview(bytes(2**20))
        os.kill(os.getpid(), signal.SIGKILL)

    if (child := os.fork()) == 0:
        try:
            tensor_file.write(str(path), {}, {"rows": tensor_file.Source(torch.uint8, [2**21], chunks())})
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL and path.read_bytes() == before


def test_saving_follows_links_keeps_permissions_and_replaces_only_files(live, tmp_path):
    attention, path, _ = live
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    attention.save(tmp_path / "link", 300)
    assert (tmp_path / "link").is_symlink() and path.stat().st_mode & 0o777 == 0o600
    assert contents(path)[1]["0.0.counts"][0] == 300
    os.mkfifo(tmp_path / "pipe")
    for target, message in {"pipe": "Not a regular file", ".": "Is a directory", "no/a.skv": "No such folder"}.items():
        with pytest.raises(OSError, match=message):
            attention.save(tmp_path / target, 300)


def test_saving_and_loading_make_no_second_copy(tmp_path):
    blocks = Blocks(layer_num=1, blocks=1024)
    tracemalloc.start()
    try:
        blocks.run(blocks.cache.dump_kvcache(blocks.table[0], 32768, tmp_path / "a.skv"))
        blocks.run(blocks.cache.load_kvcache(tmp_path / "a.skv"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4e6 and (tmp_path / "a.skv").stat().st_size > 33e6
