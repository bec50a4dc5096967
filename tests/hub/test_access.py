"""Who may read the endpoint, and who may set off an action such as a trace."""

import base64
import contextlib
import http.client
import http.server
import json
import socket
import threading

import pytest
import torch
from playwright.sync_api import expect
from processes import as_nobody, get, script

import obsrt
from obsrt.base.listening import listen
from obsrt.hub.serve.endpoint import Access, Action, Endpoint, Route, _Handler

TOKEN = "s3:cret"
JSON = {"Content-Type": "application/json"}
BEARER = {"Authorization": f"Bearer {TOKEN}"}
ELSEWHERE = {"Host": "trainer.example"}


def basic(credentials):
    return {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}


@contextlib.contextmanager
def serving(token):
    """It keeps what its action was asked in `done`."""

    def act(asked, is_wanted):
        endpoint.done.append(asked)
        return b"{}"

    routes = {"/": Route("text/html", lambda is_trusted: b"<p>home"), "/act": Action(act)}
    endpoint = Endpoint(listen("127.0.0.1", 0), routes, Access(token=token))
    endpoint.done = []
    with contextlib.closing(endpoint):
        endpoint.serve()
        yield endpoint


def status(endpoint, method, path, headers, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", endpoint.port, 10)) as link:
        link.request(method, path, body, headers)
        return link.getresponse().status


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (BEARER, 200),
        (basic(f"anyone:{TOKEN}"), 200),
        (basic(f":{TOKEN}"), 200),
        ({}, 401),
        (basic("anyone:wrong"), 401),
        (basic(f"{TOKEN}:"), 401),
        ({"Authorization": f"Basic {TOKEN}"}, 401),
        ({"Authorization": "Basic \xe9"}, 401),
    ],
)
def test_the_token_is_a_bearer_token_or_a_password(headers, expected):
    with serving(TOKEN) as endpoint:
        assert status(endpoint, "GET", "/", headers) == expected


@pytest.mark.parametrize(
    ("token", "headers", "expected"),
    [
        (None, JSON, 200),
        (None, JSON | ELSEWHERE, 403),
        (None, JSON | ELSEWHERE | BEARER, 403),
        (None, JSON | {"Origin": "null"}, 403),
        (None, {"Content-Type": "text/plain; application/json"}, 403),
        (None, {}, 403),
        (None, JSON | {"Content-Length": "-1"}, 400),
        (None, JSON | {"Content-Length": "5000"}, 400),
        (None, JSON | {"Content-Length": "1"}, 400),
        (TOKEN, JSON | ELSEWHERE | BEARER, 200),
        (TOKEN, JSON, 401),
        (TOKEN, JSON | basic(f"anyone:{TOKEN}"), 401),
    ],
)
def test_an_action_needs_loopback_or_the_bearer_token(token, headers, expected):
    with serving(token) as endpoint:
        assert status(endpoint, "POST", "/act", headers, b"[1]") == expected
        assert endpoint.done == [[1]] * (expected == 200)


def test_a_client_on_another_address_is_refused_whatever_name_it_uses():
    with serving(None) as endpoint:
        link = http.client.HTTPConnection("127.0.0.1", endpoint.port, 10, ("127.0.0.2", 0))
        with contextlib.closing(link):
            link.request("POST", "/act", b"[1]", JSON)
            assert (link.getresponse().status, endpoint.done) == (403, [])


def test_a_get_sets_nothing_off():
    with serving(None) as endpoint:
        assert (status(endpoint, "GET", "/act", JSON), endpoint.done) == (404, [])


class _Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


@pytest.fixture
def other_origin():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Blank) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


TRIES = """async (url) => {
  const post = { method: "POST", body: "[1]", credentials: "include" };
  const headers = { "Content-Type": "application/json" };
  const signal = AbortSignal.timeout(10000);
  await Promise.allSettled([
    fetch(url, { ...post, headers, signal }),
    fetch(url, { ...post, headers, signal, mode: "no-cors", referrerPolicy: "no-referrer" }),
    fetch(url, { credentials: "include", signal, mode: "no-cors" }),
  ]);
  document.body.innerHTML = `<form method=post enctype=text/plain action="${url}">
    <input name='["' value='"]'></form>`;
}"""


@pytest.mark.parametrize("token", [None, TOKEN])
def test_a_page_elsewhere_cannot_set_an_action_off(visit, other_origin, token, monkeypatch):
    heard = []

    def note(handler, code, size=None):
        heard.append((handler.command, handler.path, code, "Authorization" in handler.headers))

    monkeypatch.setattr(_Handler, "log_request", note)
    with serving(token) as endpoint:
        home = f"http://127.0.0.1:{endpoint.port}/"
        page = visit(home, http_credentials={"username": "me", "password": TOKEN})
        expect(page.locator("p")).to_have_text("home")  # the browser now knows the token
        page.goto(other_origin)
        page.evaluate(TRIES, home + "act")
        with page.expect_navigation():
            page.evaluate("document.forms[0].submit()")
        assert endpoint.done == []
    tries = sorted((method, code) for method, path, code, _ in heard if path == "/act")
    assert tries == [("GET", 404), ("OPTIONS", 501), ("POST", 403), ("POST", 403)]
    assert ("POST", "/act", 403, bool(token)) in heard  # it did send the token by itself


def test_the_live_page_opens_with_the_token_as_the_password(visit, tmp_path):
    with obsrt.start(port=0, token_file=script(tmp_path, TOKEN, "token")) as session:
        home = session.url.removesuffix("metrics")
        page = visit(home, http_credentials={"username": "me", "password": TOKEN})
        expect(page.get_by_role("status")).to_have_text("Live")
        assert page.problems == []
        refused = visit(home, http_credentials={"username": "me", "password": "wrong"})
        expect(refused.locator("body")).to_contain_text("The token is needed")


def as_another_user(port, method, path, headers, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 30)) as link:
        with as_nobody():
            link.sock = socket.socket()
        link.sock.settimeout(30)
        link.sock.connect(("127.0.0.1", port))
        link.request(method, path, body, headers)
        response = link.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("has_token", [False, True])
def test_another_user_gets_metrics_but_source_and_stacks_only_with_a_token(
    tmp_path, gpu, has_token
):
    token = {"token_file": script(tmp_path, TOKEN, "token")} if has_token else {}
    x, model = torch.ones((), device=gpu), torch.nn.Linear(256, 256)
    with obsrt.start(port=0, probe="native", **token) as session:
        for _ in range(100):
            with obsrt.step():
                x.neg().item(), model(torch.ones(256, 256))

        def ask(method, path, body=None):
            return as_another_user(session.port, method, path, JSON | BEARER, body)

        assert "aten::neg" in ask("GET", "/metrics")[1]
        live = ask("GET", "/live.json")[1]
        assert "test_access.py" in live and ("x.neg().item()" in live) == has_token
        assert bool(json.loads(live)["model"]["flame"]) == has_token
        assert ask("POST", "/stacks", "{}")[0] == (200 if has_token else 403)
        assert has_token or ask("POST", "/trace", '{"steps": 1, "timeout": 1}')[0] == 403
        assert has_token or "x.neg().item()" in get(session.url.replace("metrics", "live.json"))
