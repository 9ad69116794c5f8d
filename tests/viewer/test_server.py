import shutil
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from starlette.testclient import TestClient
from viewer.written_runs import add_epoch, write_damaged, write_run, writing

from stoker._viewer.server import make_app


def client_for(root, **options):
    return TestClient(make_app(root, **options), base_url="http://localhost")


def states(client):
    return {run["name"]: run["state"] for run in client.get("/data/runs").json()["runs"]}


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_it_only_reads(tmp_path):
    write_run(tmp_path / "a")
    before, client = contents(tmp_path), client_for(tmp_path)
    for route in ("/", "/data/runs", "/data/run?run=a", "/data/curve?run=a&key=valid/loss"):
        assert client.get(route).status_code == 200
        for method in ("POST", "PUT", "DELETE"):
            assert client.request(method, route).status_code == 405
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("listening", "header", "status"),
    [
        ("127.0.0.1", "localhost:9000", 200),
        ("127.0.0.1", "127.0.0.1:7865", 200),
        ("127.0.0.1", "[::1]:7865", 200),
        ("127.0.0.1", "site.example", 400),
        ("127.0.0.1", "localhost.site.example:7865", 400),
        ("127.0.0.1", "192.0.2.1", 400),
        ("127.0.0.1", "", 400),
        ("0.0.0.0", "192.0.2.1:7865", 200),
        ("0.0.0.0", "site.example", 400),
        ("box.example", "box.example:7865", 200),
    ],
)
def test_the_host_header_must_name_this_server(tmp_path, listening, header, status):
    client = client_for(tmp_path, host=listening)  # in this process: nothing listens
    assert client.get("/data/runs", headers={"host": header}).status_code == status


def test_it_serves_nothing_but_the_page_and_the_runs_under_its_folder(tmp_path):
    outside = write_run(tmp_path / "private" / "other")
    write_run(tmp_path / "runs" / "a")
    (tmp_path / "runs" / "link").symlink_to(outside.parent)
    client = client_for(tmp_path / "runs")
    assert list(states(client)) == ["a"]
    for name in ("../private/other", str(outside), "link/other", "a/../a", ""):
        assert client.get("/data/run", params={"run": name}).status_code == 404
    for route in ("/a/history.db", "/assets/..%2Fserver.py", "/assets/server.py"):
        assert client.get(route).status_code == 404
    assert "default-src 'self'" in client.get("/").headers["content-security-policy"]


def test_a_browser_may_keep_plotly(tmp_path):
    client, route = client_for(tmp_path), "/assets/plotly.min.js"
    version = client.get(route).headers["etag"]
    assert client.get(route, headers={"if-none-match": version}).status_code == 304
    assert client.get(route, headers={"if-none-match": 'W/"older"'}).status_code == 200


def test_wrong_questions_get_a_reason(tmp_path):
    write_run(tmp_path / "a")
    write_damaged(tmp_path / "bad")
    client = client_for(tmp_path)
    for query, status, reason in [
        ("run=a&key=valid/los", 404, "valid/loss"),
        ("run=a&key=valid/loss&first=soon", 400, "whole number"),
        ("run=bad&key=valid/loss", 409, "damaged"),
    ]:
        response = client.get(f"/data/curve?{query}")
        assert (response.status_code, reason in response.json()["error"]) == (status, True)
    beyond = client.get(f"/data/curve?run=a&key=valid/loss&first={10**30}").json()
    assert beyond["points"] == [[80, 0.4]]


def test_the_list_follows_runs_that_come_change_and_go(tmp_path):
    client = client_for(tmp_path)
    assert states(client) == {}
    with writing(tmp_path / "a", state="running") as log:
        add_epoch(log, {})
        log.commit()
        assert states(client) == {"a": "running"}
    assert states(client) == {"a": "dead"}
    with writing(tmp_path / "a"):
        pass
    assert states(client) == {"a": "finished"}
    shutil.rmtree(tmp_path / "a")
    assert client.get("/data/run?run=a").status_code == 404
    assert states(client) == {}


def test_a_real_server_is_on_loopback_and_stops_quietly(tmp_path, serve):
    address, process = serve(tmp_path)
    assert address.startswith("http://127.0.0.1:")
    assert "Stoker" in httpx.get(address, trust_env=False).text
    process.send_signal(signal.SIGINT)
    assert (process.wait(20), process.stdout.read()) == (0, "")


def test_a_busy_port_gets_a_clear_message(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        command = [sys.executable, "-m", "stoker", "view", str(tmp_path), "--port", port]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert result.stderr.startswith(f"stoker: Port {port} is in use")
