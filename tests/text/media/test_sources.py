"""Every URL here leads to a server or a folder that the test has set up."""

import base64
import itertools
import os
import threading
import time
import tracemalloc
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from crosswind.text.cancellation import Cancelled, cancel_on
from crosswind.text.media import sources
from crosswind.text.media.sources import UrlReader
from tests.support.any_input import fuzz, spliced
from tests.support.pictures import ok, picture_host, redirect

DATA = bytes(range(256))
OWN_HOST = UrlReader(["127.0.0.1"], None)


def drip(start):
    yield start
    while True:
        time.sleep(0.01)
        yield b"x"


@pytest.fixture(scope="module")
def host():
    answers = {
        "/a.png": ok(DATA),
        "/%C3%A6%20b.png?c=d%20e": ok(DATA),
        "/moved": redirect("/a.png"),
        "/loop": redirect("/loop"),
        "/declared": b"HTTP/1.0 200 OK\r\nContent-Length: 1001\r\n\r\n",
        "/endless": lambda: itertools.chain([ok(b"")], itertools.repeat(DATA)),
        "/slow-body": lambda: drip(ok(b"")),
        "/slow-header": lambda: drip(b"HTTP/1.0 200 OK\r\nName: "),
        "/silent": b"",
    }
    with picture_host(answers) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        answers["/other-name"] = redirect(f"http://localhost:{server.server_port}/a.png")
        answers["/to-file"] = redirect(f"file://{__file__}")
        yield server


@pytest.mark.parametrize(
    "encode", [base64.b64encode, base64.encodebytes, lambda data: base64.urlsafe_b64encode(data).rstrip(b"=")]
)
def test_a_data_url_in_each_spelling_of_base64(encode):
    assert UrlReader(None, None).read("data:image/png;base64," + encode(DATA).decode()) == DATA


@pytest.mark.parametrize("shift", range(3))
def test_a_data_url_of_escapes_takes_little_more_memory_than_its_text(shift):
    url = "data:;base64," + "\n" * shift + "%2B" * 100_000
    tracemalloc.start()
    data, (_, peak) = OWN_HOST.read(url), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert data == base64.b64decode("+" * 100_000) and peak < 12 * len(url)


@fuzz
@given(st.binary(max_size=40), spliced("data:", ";base64", ",", "%", "%2B", "%zz", "=", "A", "\n", "é", "\ud800", "\0"))
def test_any_data_url_gives_its_bytes_or_the_form_of_one(data, jumble):
    assert OWN_HOST.read("data:;base64," + quote(base64.encodebytes(data), safe="")) == data
    for start in ("data:", "data:;base64,"):
        try:
            assert len(OWN_HOST.read(start + jumble)) <= len(jumble)
        except ValueError as error:
            assert "Write it as data:image/png;base64," in str(error)


@pytest.mark.parametrize("url", ["data:image/png,abc", "data:;base64,a", "a.png", "/a.png", ""])
def test_what_is_no_url_gets_the_form_of_one(url):
    with pytest.raises(ValueError, match="data:"):
        OWN_HOST.read(url)


@pytest.mark.parametrize("path", ["/a.png", "/moved", "/æ b.png?c=d%20e"])
def test_an_allowed_host_is_fetched(host, path):
    for domain in ("127.0.0.1", f"127.0.0.1:{host.server_port}", "*"):
        assert UrlReader([domain], None).read(host.url + path) == DATA


@pytest.mark.parametrize("domains", [None, [], ["localhost"], ["27.0.0.1"], ["127.0.0.1:1"]])
def test_no_other_host_is_contacted(host, domains):
    host.asked.clear()
    with pytest.raises(ValueError, match=r"host 127\.0\.0\.1:\d+, .*--allowed-media-domains"):
        UrlReader(domains, None).read(f"{host.url}/a.png")
    assert host.asked == []


@pytest.mark.parametrize(
    ("path", "words"), [("/other-name", "redirected to the host localhost.*--allowed"), ("/to-file", "not an http")]
)
def test_a_redirect_is_checked_like_the_first_url(host, path, words):
    host.asked.clear()
    with pytest.raises(ValueError, match=words):
        UrlReader(["127.0.0.1"], str(Path(__file__).parent)).read(host.url + path)
    assert host.asked == [path]


def test_an_allowed_name_in_another_part_of_the_url_allows_nothing(host):
    host.asked.clear()
    for start in ("127.0.0.1@localhost", "127.0.0.1\\@localhost", "127.0.0.1%40localhost"):
        with pytest.raises(ValueError, match="plain host name"):
            OWN_HOST.read(f"http://{start}:{host.server_port}/a.png")
    assert host.asked == []


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/missing", "status 404"),
        ("/silent", "could not be fetched"),
        ("/loop", "more than 5 times"),
        ("/declared", "is larger than"),
        ("/endless", "is larger than"),
    ],
)
def test_a_fetch_that_fails_says_why(host, monkeypatch, path, words):
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1000)
    with pytest.raises(ValueError, match=words):
        OWN_HOST.read(host.url + path)


@pytest.mark.parametrize("path", ["/slow-body", "/slow-header"])
def test_a_host_that_keeps_sending_slowly_is_given_up(host, monkeypatch, path):
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"within 0\.1 s"):
        OWN_HOST.read(host.url + path)


def test_a_fetch_stops_when_its_client_leaves(host):
    left = threading.Event()
    threading.Timer(0.05, left.set).start()
    with cancel_on(left), pytest.raises(Cancelled):
        OWN_HOST.read(f"{host.url}/slow-body")


def test_files_are_read_only_under_the_allowed_folder(tmp_path, monkeypatch):
    allowed, beside = tmp_path / "a", tmp_path / "ab"
    for folder in (allowed, beside):
        folder.mkdir()
        (folder / "x y.png").write_bytes(DATA)
    (allowed / "link").symlink_to(beside)
    os.mkfifo(allowed / "pipe")
    reader, inside = UrlReader(None, str(allowed)), (allowed / "x y.png").as_uri()
    assert reader.read(inside) == DATA
    for path in ("ab/x y.png", "ab/missing", "a/../ab/x y.png", "a/%2E%2E/ab/x y.png", "a/link/x y.png", "a/%00"):
        with pytest.raises(ValueError, match=r"not under .*--allowed-local-media-path"):
            reader.read(f"file://{tmp_path}/{path}")
    for name in ("missing", "pipe", ""):
        with pytest.raises(ValueError, match="there is no file"):
            reader.read((allowed / name).as_uri())
    with pytest.raises(ValueError, match="--allowed-local-media-path"):
        OWN_HOST.read(inside)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 100)
    with pytest.raises(ValueError, match="is larger than"):
        reader.read(inside)


def test_a_mistaken_option_is_refused(tmp_path, host):
    with pytest.raises(ValueError, match="allowed_media_domains takes host names"):
        UrlReader([host.url], None)
    with pytest.raises(ValueError, match="allowed_local_media_path must be a folder"):
        UrlReader(None, str(tmp_path / "missing"))
