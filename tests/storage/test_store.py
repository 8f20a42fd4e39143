import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trialwise.errors import InputError
from trialwise.storage.documents import encode_document, read_document
from trialwise.storage.store import ResultStore


@pytest.fixture
def store(tmp_path):
    return ResultStore(tmp_path, "study")


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_file_appears_only_when_complete(store, tmp_path):
    with store.open("fits/a.nc") as file:
        file.write(b"complete")
        assert not list(tmp_path.glob("fits/*.nc"))
    assert (tmp_path / "fits/a.nc").read_bytes() == b"complete"
    assert list_names(tmp_path / "fits") == ["a.nc"]


def test_interrupted_write_keeps_the_earlier_contents(store, tmp_path):
    store.write_bytes("a.csv", b"old")
    with pytest.raises(KeyboardInterrupt), store.open("a.csv") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert (tmp_path / "a.csv").read_bytes() == b"old"
    assert list_names(tmp_path) == [".trialwise", "a.csv"]


def test_failure_between_ledger_entry_and_rename_keeps_ownership(store, tmp_path, monkeypatch):
    def deny(*_):
        raise PermissionError(13, "Access is denied")  # as on Windows, while Excel has the file open

    store.write_bytes("a.csv", b"old")
    with store.lock(), monkeypatch.context() as patch, pytest.raises(InputError, match="has the file open"):
        patch.setattr(Path, "replace", deny)
        store.write_bytes("a.csv", b"new")
    assert ResultStore(tmp_path, "study").owns_file("a.csv")


def test_truncated_ledger_line_does_not_affect_later_entries(store, tmp_path):
    store.write_bytes("a.csv", b"a")
    with (tmp_path / ".trialwise/files.jsonl").open("ab") as file:
        file.write(b'["b.csv", "stu')
    store.write_bytes("c.csv", b"c")
    assert all(map(ResultStore(tmp_path, "study").owns_file, ["a.csv", "c.csv"]))


def test_file_saved_by_the_user_during_a_write_is_kept(store, tmp_path):
    with pytest.raises(InputError, match="no record"), store.open("a.csv"):
        (tmp_path / "a.csv").write_text("mine")
    assert (tmp_path / "a.csv").read_text() == "mine"


@given(st.lists(st.tuples(st.sampled_from(["write", "delete", "edit", "compact"]), st.sampled_from("ab"))))
def test_user_contents_survive_any_sequence_of_operations(tmp_path_factory, operations):
    directory, user_contents = tmp_path_factory.mktemp("store"), {}
    for index, (operation, name) in enumerate(operations):
        store, path = ResultStore(directory, "study"), directory / name
        if operation == "edit":
            user_contents[name] = b"user %d" % index
            path.write_bytes(user_contents[name])
        elif operation == "delete":
            store.delete_files([name])
            assert path.exists() == (name in user_contents)
        elif operation == "compact":
            with store.lock():
                store.write_bytes("other", b"%d" % index)
        elif name in user_contents:
            with pytest.raises(InputError, match="Move or rename"):
                store.write_bytes(name, b"result")
        else:
            store.write_bytes(name, b"result %d" % index)
        assert {name: (directory / name).read_bytes() for name in user_contents} == user_contents


def test_inputs_and_other_kinds_of_result_are_not_owned(store, tmp_path):
    store.write_bytes("a.csv", b"a")
    with pytest.raises(InputError, match="is an input"):
        ResultStore(tmp_path, "study", [tmp_path / ".trialwise/../a.csv"]).write_bytes("a.csv", b"b")
    with pytest.raises(InputError, match="another kind of result"):
        ResultStore(tmp_path, "network").write_bytes("a.csv", b"b")


@pytest.mark.parametrize("name", ["directory", "file/a.nc"])
def test_path_that_cannot_hold_a_file_is_refused(store, tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "directory").mkdir()
    with pytest.raises(InputError, match="Cannot write"):
        store.require_writable([name])


@pytest.mark.skipif(os.name != "posix", reason="uses symbolic links and modes")
def test_links_are_kept_and_new_files_get_default_permissions(store, tmp_path):
    store.write_bytes("a.csv", b"a")
    (tmp_path / "plain").touch()
    assert stat.S_IMODE((tmp_path / "a.csv").stat().st_mode) == stat.S_IMODE(
        (tmp_path / "plain").stat().st_mode
    )
    (tmp_path / "link.csv").symlink_to(tmp_path / "missing")
    with pytest.raises(InputError, match="a link"):
        store.write_bytes("link.csv", b"b")


def test_concurrent_writers_keep_each_others_entries(store, tmp_path):
    names = [f"{index}.csv" for index in range(24)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda name: ResultStore(tmp_path, "study").write_bytes(name, b"x"), names))
    assert all(map(store.owns_file, names))


def test_no_flipped_bit_changes_what_a_document_reads_as(tmp_path):
    fields = {"fingerprint": {"seed": "0"}, "result": {"value": [-12.5, 3e-7], "changed": True}}
    encoded, path = encode_document(fields), tmp_path / "document.json"
    for index in range(8 * len(encoded)):
        damaged = bytearray(encoded)
        damaged[index // 8] ^= 1 << index % 8
        path.write_bytes(damaged)
        try:
            actual = read_document(path)
        except InputError:
            continue
        assert actual == fields  # 3E-07, for example


def test_documents_of_formats_1_and_2_are_read_and_later_ones_rejected(tmp_path):
    path = tmp_path / "document.json"
    path.write_text('{"trialwise_format": 1, "trials": 5}')
    assert read_document(path) == {"trials": 5}
    path.write_text(json.dumps(json.loads(encode_document({"trials": 5})), indent=2))
    assert read_document(path) == {"trials": 5}
    path.write_text('{"trialwise_format": 3}')
    with pytest.raises(InputError, match="has format 3"):
        read_document(path)
