"""Gathering files and folders into text."""

import os
import random
import shutil
import subprocess
import tracemalloc

import pytest

from files import names, write
from sparse_kv.documents.sources import Selection, gather, read_document

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")


def test_a_folder_gives_its_text_files_in_order_and_counts_the_rest():
    write(
        {"outside.txt": "secret", "p/.git/config": "x", "p/.env": "x", "p/.gitignore": "\ufeffbuild/\r\n*.log\r\n!\r\n"}
    )
    write({"p/z.py": "z", "p/a/b.md": "b", "p/B.txt": "B", "p/build/out.txt": "x", "p/a/run.log": "x"})
    write({"p/tool": b"\x7fELF\0", "p/empty.py": "", "p/odd.txt": b"\x81"})
    os.symlink(".", "p/loop"), os.symlink("../outside.txt", "p/out.txt"), os.symlink("gone", "p/broken")
    os.mkfifo("p/pipe")
    sources = gather(Selection(["p/"]))
    assert "".join(sources.sections()) == "File: p/B.txt\n\nB\n\nFile: p/a/b.md\n\nb\n\nFile: p/z.py\n\nz"
    assert sources.skipped == {"hidden": 3, "ignored": 2, "linked": 3, "binary": 2, "empty": 1, "unreadable": 1}


@needs_git
@pytest.mark.parametrize("seed", range(40))
def test_a_folder_in_a_repository_has_the_files_that_git_lists(seed):
    rng, folders = random.Random(seed), ["", "s/", "s/a/", "s/a/b/", "s/b/"]
    patterns = ["*.x", "!f.x", "a/", "!a/", "/g.y", "b/*.y", "**/b/f.x", "g.*", "!g.y", "b", "s/a/f.x"]
    patterns += ["a/**", "!a/h.z", "!*/", "a/*", "!/a/b/", "# h.z"]
    write({folder + name: "text" for folder in folders for name in ("f.x", "g.y", "h.z")} | {"s/kept": "text"})
    subprocess.run(["git", "init", "-q"], check=True)
    write(
        {
            name: "\n".join(rng.sample(patterns, 3))
            for name in [".git/info/exclude", *(x + ".gitignore" for x in folders)]
        }
    )
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard", "s"], text=True).split()
    assert sorted(names("s")) == sorted(name for name in listed if not name.endswith(".gitignore"))


def git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True).split()


@needs_git
@pytest.mark.parametrize("seed", range(40))
def test_a_folder_outside_a_repository_has_the_files_that_git_would_list(seed):
    rng, folders = random.Random(seed), ["s/", "s/a/", "s/a/b/", "s/b/"]
    patterns = ["*.x", "!f.x", "a/", "!a/", "/g.y", "b/*.y", "**/b/f.x", "g.*", "!g.y", "b", "a/**", "!a/**/"]
    patterns += ["!a/**/*.x", "!a/h.z", "!*/", "a/*", "!/a/b/", "# h.z", "*"]
    write({folder + name: "text" for folder in folders for name in ("f.x", "g.y", "h.z")} | {"s/kept": "text"})
    write({folder + ".gitignore": "\n".join([*rng.sample(patterns, 3), "!kept"]) for folder in folders})
    ours = sorted(names("s"))
    git("init", "-q")
    assert ours == sorted(name for name in git("ls-files", "-o", "--exclude-standard") if ".gitignore" not in name)


@pytest.mark.parametrize("repository", [False, pytest.param(True, marks=needs_git)])
def test_an_ignore_file_brings_back_one_kind_of_file_and_may_be_in_any_encoding(repository):
    write({name: "text" for name in ("a/x.txt", "a/x.py", "a/b/y.txt", "a/b/y.py", "z.txt")})
    write({".gitignore": "# 生成されたファイル\na/**\n!a/**/\n!a/**/*.py\n".encode("shift_jis")})
    if repository:
        git("init", "-q")
    assert names(".") == ["a/b/y.py", "a/x.py", "z.txt"]


@needs_git
def test_a_repository_keeps_its_tracked_files_and_follows_the_global_ignore_file(tmp_path):
    write({name: "text" for name in ("p/kept.log", "p/run.log", "p/a.bak", "p/café.txt", "p/gone.txt")})
    write({".gitignore": "*.log", tmp_path / "config/git/ignore": "*.bak"})
    git("init", "-q"), git("add", "-f", "p/kept.log", "p/gone.txt"), os.remove("p/gone.txt")
    assert names("p") == ["p/café.txt", "p/kept.log"]
    assert gather(Selection(["p"])).skipped == {"ignored": 2}


@needs_git
def test_each_repository_in_a_folder_has_its_own_rules(monkeypatch):
    write({f"p/{folder}a.{end}": "text" for folder in ("", "inner/", "build/") for end in ("log", "txt")})
    write({"p/.gitignore": "*.log\nbuild/", "p/inner/.gitignore": "*.txt"})
    git("init", "-q", "p"), git("init", "-q", "p/inner")
    monkeypatch.setenv("GIT_DIR", os.path.abspath("p/.git"))  # as in a hook
    assert names(".") == names("p") == ["p/a.txt", "p/inner/a.log"]
    assert names("p/build") == ["p/build/a.log", "p/build/a.txt"]


@needs_git
def test_listing_a_repository_runs_no_program_that_its_config_names():
    write({"a.txt": "text"})
    git("init", "-q"), git("add", "a.txt"), git("config", "core.fsmonitor", "touch ran #")
    assert names(".") == ["a.txt"] and not os.path.exists("ran")


def test_without_git_a_repository_follows_its_ignore_files_with_a_warning(monkeypatch, caplog):
    write({".git/HEAD": "x", ".gitignore": "*.log", "a.log": "a", "b.txt": "b"})
    monkeypatch.setenv("PATH", "")
    assert names(".") == ["b.txt"] and "git cannot list" in caplog.text


def test_what_is_named_is_read_though_it_is_ignored_and_only_once():
    write({".git/HEAD": "x", ".gitignore": "build/\n*.log", "build/a.txt": "a", "s/b.log": "b", "s/c.txt": "c"})
    assert names("build", "s/b.log", "s", "./s/c.txt") == ["build/a.txt", "s/b.log", "s/c.txt"]


def test_include_and_exclude_choose_within_folders():
    write({name: "text" for name in ("s/a.py", "s/a.md", "s/gen/b.py", "s/sub/c.py", "d.txt")})
    assert names("s", "d.txt", include=["*.py"], exclude=["gen"]) == ["s/a.py", "s/sub/c.py", "d.txt"]
    assert names("s", exclude=["./s/gen/", "sub/c.py"]) == ["s/a.md", "s/a.py"]
    with pytest.raises(ValueError, match=r"no text in s \(skipped: 4 excluded\)"):
        names("s", include=["*.rs"])


def test_names_are_one_line_of_text_however_the_path_was_spelled(monkeypatch, tmp_path):
    write({"p/cafe\u0301.txt": "a", "p/two\nlines": "b", os.fsdecode(b"p/\xe9"): "c", "elsewhere/x": "x"})
    expected = ["p/café.txt", "p/two\\nlines", "p/\\udce9"]
    assert names("p") == names("./p/") == names(str(tmp_path / "p")) == expected
    monkeypatch.chdir("elsewhere")
    assert names("../p") == expected


def test_gigabytes_are_refused_unread_and_a_large_binary_is_only_skipped():
    write({"p/dump.sql": "text " * 2000, "p/weights.bin": b"\0", "p/a.txt": "a"})
    for name in ("p/dump.sql", "p/weights.bin"):
        os.truncate(name, 2 * 10**9)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"--exclude. The largest are p/dump.sql \(2,000,000 kB\), p/a.txt"):
            names("p")
        assert names("p", exclude=["*.sql"]) == ["p/a.txt"]
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("one", "two"),
    [
        ("a\n\nFile: p/b.py\n\nb", ("a", "b")),
        ("a\n\nFile: p/b.py\n\nb", ("````\na", "b\n````")),
        ("a\n````\n\nFile: p/b.py\n\n````\nFile: b", ("a\nFile: a", "File: b")),
    ],
)
def test_a_line_like_a_heading_stays_in_its_file(one, two):
    write({"p/a.py": one})
    (section,) = gather(Selection(["p"])).sections()
    heading, _, fence, *lines, end = section.split("\n")
    assert (heading, "\n".join(lines), end) == ("File: p/a.py", one, fence) and fence not in one
    write({"p/a.py": two[0], "p/b.py": two[1]})
    assert "".join(gather(Selection(["p"])).sections()) != section


def test_a_file_by_itself_cannot_pass_for_a_folder():
    write({"all.txt": "File: a.py\n\na", "log.txt": "Error\nFile: a.py"})
    assert gather(Selection(["all.txt"])).sections() == ["File: all.txt\n\n````\nFile: a.py\n\na\n````"]
    assert gather(Selection(["log.txt"])).sections() == [read_document("log.txt")] == ["Error\nFile: a.py"]
