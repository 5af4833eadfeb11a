import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import pytest

from datamodules import DataError, OfficeHomeDataModule
from tests.helpers import image_tree

DOMAINS = ["Art", "Clipart", "Product", "Real World"]


@pytest.fixture
def official(tmp_path):
    root = image_tree(tmp_path / "source" / "OfficeHomeDataset_10072016", DOMAINS, ("Alarm_Clock", "Bed"), 8)
    (root / "ImageInfo.csv").write_text("x")
    return Path(shutil.make_archive(str(root), "zip", root.parent, root.name))


@pytest.fixture
def url(official, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=official.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/{official.name}"
        server.shutdown()


def found(root, **options):
    data = OfficeHomeDataModule(root, image_size=8, **options)
    return data.summary()["domains"], data.sample_ids("test").tolist()


def test_the_zip_the_folder_and_other_spellings_agree(official):
    expected, folder = found(official), official.with_suffix("")
    assert list(expected[0]) == DOMAINS and all(counts["test"] == 3 for counts in expected[0].values())
    assert found(folder) == found(folder.parent) == expected
    (folder / "Real World").rename(folder / "RealWorld")
    assert found(folder) == expected


def test_a_download_is_asked_for_checked_and_done_once(official, url, caplog):
    md5 = hashlib.md5(official.read_bytes()).hexdigest()
    with pytest.raises(DataError, match="`download` to true"):
        found("data", url=url, md5=md5)
    for options, message in (({"url": url}, "MD5"), ({"url": f"{url}.gone"}, "404")):
        with pytest.raises(DataError, match=message):
            found("data", download=True, **options)
        assert not list(Path("data").glob("[!.]*"))
    assert found("data", download=True, url=url, md5=md5) == found(official)
    assert "non-commercial" in caplog.text
    assert found("data", download=True, url=f"{url}.gone") == found(official)


def test_other_data_is_refused(official):
    shutil.rmtree(official.with_suffix("") / "Art")
    with pytest.raises(DataError, match="not Office-Home's four"):
        found(official.with_suffix(""))
