from pathlib import Path

import pytest

from rl_core import UsageError, atomic_write


def test_a_file_is_the_old_one_until_the_new_one_is_whole():
    Path("a.txt").write_text("old")

    def write(fails):
        with atomic_write("a.txt") as draft:
            draft.write_text("new")
            assert (draft.suffix, Path("a.txt").read_text()) == (".txt", "old")
            if fails:
                raise OSError(28, "No space left on device")

    with pytest.raises(UsageError, match=r"cannot write a\.txt: No space"):
        write(fails=True)
    assert [(x.name, x.read_text()) for x in Path().iterdir()] == [("a.txt", "old")]
    write(fails=False)
    assert [(x.name, x.read_text()) for x in Path().iterdir()] == [("a.txt", "new")]


def test_a_folder_never_replaces_one_that_holds_something():
    def write(name):
        with atomic_write("out") as draft:
            draft.mkdir()
            (draft / name).touch()

    write("first")
    with pytest.raises(UsageError, match="cannot write out"):
        write("second")
    assert sorted(map(str, Path().rglob("*"))) == ["out", "out/first"]
