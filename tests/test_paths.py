import errno
import pickle

import fsspec
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from vgmt_jax import paths


class HttpError(Exception):
    """Like gcsfs's, it is not an `OSError`."""


class FakeFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        self.fs.send_request()
        return self.fs.objects[self.path][start:end]

    def _upload_chunk(self, final=False):
        self.fs.send_request()
        self.fs.objects[self.path] = self.buffer.getvalue()
        return None if final else False


class FakeBucketFileSystem(AbstractFileSystem):
    """An in-memory object store whose `mkdir` creates a missing bucket, as gcsfs's does."""

    protocol = "fakebucket"

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.buckets, self.objects, self.error = {"bucket"}, {"bucket/file": b"text\n"}, None

    def send_request(self):
        if self.error:
            raise self.error

    def mkdir(self, path, **kwargs):
        self.buckets.add(path.partition("/")[0])

    def exists(self, path):
        self.send_request()
        return super().exists(path)

    def info(self, path, **kwargs):
        self.send_request()
        if path in self.objects:
            return {"name": path, "type": "file", "size": len(self.objects[path])}
        if path.rstrip("/") in self.buckets:
            return {"name": path, "type": "directory", "size": 0}
        raise FileNotFoundError(path)

    def ls(self, path, detail=True, **kwargs):
        self.send_request()
        names = [name for name in self.objects if name.startswith(path)]
        return [self.info(name) for name in names] if detail else names

    def _open(self, path, mode="rb", **kwargs):
        return FakeFile(self, path, mode)


@pytest.fixture(autouse=True)
def file_system(monkeypatch):
    fsspec.register_implementation("fakebucket", FakeBucketFileSystem)
    monkeypatch.setattr(paths, "_BUCKET_PROTOCOLS", ("fakebucket",))
    FakeBucketFileSystem.clear_instance_cache()
    return FakeBucketFileSystem(use_listings_cache=False)


pytestmark = pytest.mark.filterwarnings("ignore:UPath 'fakebucket' filesystem not explicitly")


@pytest.mark.parametrize("name", ["", "runs/a"])
def test_mkdir_rejects_a_missing_bucket_and_does_not_create_it(file_system, name):
    with pytest.raises(FileNotFoundError, match="No such bucket: 'fakebucket://typo'"):
        (paths.as_path("fakebucket://typo/") / name).mkdir(parents=True, exist_ok=True)
    assert file_system.buckets == {"bucket"}


def test_bucket_path_copies_lists_and_pickles(file_system, tmp_path):
    directory = paths.as_path("fakebucket://bucket/runs/a")
    (tmp_path / "source").write_text("uploaded")
    paths.copy_file(tmp_path / "source", directory / "b")
    (directory / "c").write_text("written")
    assert file_system.objects["bucket/runs/a/b"] == b"uploaded"
    assert (directory / "c").read_text() == "written"
    assert list(paths.list_files(directory)) == ["b", "c"]
    assert pickle.loads(pickle.dumps(directory)) == directory
    with pytest.raises(FileNotFoundError):
        (directory / "missing").read_bytes()


@pytest.mark.parametrize(
    "error", [HttpError("Backend\nError"), OSError("Forbidden"), ValueError("Bad Request: b")]
)
@pytest.mark.parametrize(
    "operation",
    [
        lambda path: path.exists(),
        lambda path: path.read_bytes(),
        lambda path: path.write_text("new"),
        lambda path: paths.read_spans([(path, 0, memoryview(bytearray(2)))]),
    ],
)
def test_bucket_path_raises_an_os_error_that_names_the_file(file_system, operation, error):
    path = paths.as_path("fakebucket://bucket/other").with_name("file")
    file_system.error = error
    with pytest.raises(paths.BucketError) as caught:
        operation(path)
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, "fakebucket://bucket/file")
    assert caught.value.strerror == str(error).replace("\n", " ")


@pytest.mark.parametrize("mode", ["r", "rb"])
def test_bucket_path_raises_an_os_error_from_an_open_file(file_system, mode):
    with paths.as_path("fakebucket://bucket/file").open(mode) as file:
        file_system.error = HttpError("Backend Error")
        with pytest.raises(paths.BucketError, match="Backend Error"):
            file.readline()
