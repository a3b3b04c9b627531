"""Asking a model, against a scripted server that speaks each provider's protocol."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scripted import Answer, Server

from burnish import BurnishError, keys
from burnish.agent import client as clients
from burnish.agent.client import Client, Refused, TooLong
from burnish.agent.providers import Endpoint
from burnish.agent.words import problem_for
from burnish.search.llm import LLM
from burnish.search.variation import Finished

pytest.importorskip("pydantic_ai")
PROTOCOLS = {"openai": "/chat/completions", "anthropic": "/messages", "google": ":generateContent"}
every_protocol = pytest.mark.parametrize("provider", PROTOCOLS)


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(clients, "FIRST_PAUSE", 0.005)
    for name in keys.VARIABLES:
        monkeypatch.delenv(name, raising=False)


def asked(server, provider="openai", prompt="a prompt", seconds=60, **options):
    client, record = Client(LLM(f"{provider}:scripted", server.url, **options)), []
    return client.ask(prompt, time.monotonic() + seconds, record.append), record, client


@every_protocol
def test_a_reply_is_recorded_with_its_cost(provider):
    with Server("a reply") as server:
        reply, (exchange,), client = asked(server, provider, price=(3, 15))
    (request,) = server.requests
    assert PROTOCOLS[provider] in request.path and request.prompt == "a prompt"
    assert "tools" not in request.body
    assert (reply, exchange.prompt, exchange.input_tokens, exchange.output_tokens) == ("a reply", "a prompt", 1000, 200)
    assert exchange.cost == pytest.approx(0.006) and str(client.meter) == "1,200 tokens, $0.01"


@every_protocol
def test_rate_limits_outages_and_garbage_lose_nothing(provider):
    troubles = Answer("slow down", 429), Answer("down", 503), Answer(status=0), Answer(raw=b"<html>"), Answer("", 529)
    with Server(*troubles, "at last") as server:
        reply, record, _ = asked(server, provider)
    assert reply == "at last" and len(record) == 1 and len(server.requests) == 6


def test_the_servers_own_pause_is_kept_to():
    with Server(Answer("slow down", 429, headers={"Retry-After": "30"}), "too soon") as server:
        client = Client(LLM("scripted", server.url))
        client.closed.wait = lambda seconds: (pauses.append(seconds), client.closed.set())
        pauses = []
        with pytest.raises(Finished, match="slow down"):
            client.ask("a prompt", time.monotonic() + 600, print)
    assert pauses == [30]


@every_protocol
def test_a_reply_that_is_cut_off_is_continued(provider):
    with Server(Answer("one ", cut_off=True), Answer("down", 500), "two") as server:
        reply, record, _ = asked(server, provider)
    assert reply == "one two" and [own.cut_off for own in record] == [True, False]
    assert "one " in str(server.requests[-1].body)


def test_a_part_is_kept_if_the_rest_is_refused():
    with Server(Answer("one ", cut_off=True), Answer("no", 403)) as server:
        assert asked(server)[0] == "one "


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (Answer("a bad key", 401), Refused),
        (Answer("no such model", 404), Refused),
        (Answer("You exceeded your current quota", 429, code="insufficient_quota"), Refused),
        (Answer("maximum context length is 100 tokens", 400, code="context_length_exceeded"), TooLong),
    ],
)
def test_what_cannot_pass_is_not_tried_again(answer, error):
    with Server(answer, "unused") as server, pytest.raises(error, match=answer.text):
        asked(server)
    assert len(server.requests) == 1


def test_a_server_that_never_answered_is_given_up_on():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        client = Client(LLM("scripted", f"http://127.0.0.1:{unheard.getsockname()[1]}"))
        with pytest.raises(Refused, match="gave no reply"):
            client.ask("a prompt", time.monotonic() + 60, print)


@pytest.mark.parametrize("limit", [{"max_tokens": 5000}, {"max_cost": 0.005, "price": (1, 1)}])
def test_limits_hold_with_requests_in_parallel(limit):
    with Server(*["a reply"] * 20) as server, ThreadPoolExecutor(4) as threads:
        client = Client(LLM("scripted", server.url, reply_tokens=200, **limit))
        asking = [threads.submit(client.ask, "x" * 2000, time.monotonic() + 60, [].append) for _ in range(8)]
        errors = [future.exception() for future in asking]
    assert client.meter.tokens == 4800 and len(server.requests) == 4
    assert sum("could have gone over --max-" in str(error) for error in errors) == 4


@every_protocol
def test_a_url_gets_only_its_own_key_and_no_key_is_kept(provider, monkeypatch):
    secrets = {name: f"secret-of-{name}" for name in keys.VARIABLES}
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    everything = " ".join(secrets.values())
    with Server(everything, Answer(everything, 401)) as server:
        reply, record, _ = asked(server, provider, prompt=everything)
        with pytest.raises(Refused) as refused:
            asked(server, provider)
    assert [name for name, value in secrets.items() if value in str(server.requests[0].headers)] == [keys.FOR_ANY_URL]
    assert "secret-of" not in f"{reply} {record} {server.requests[0].body} {refused.value}"


@pytest.mark.parametrize(
    ("name", "variable", "provider"),
    [
        ("gpt-4o", "OPENAI_API_KEY", "openai"),
        ("claude-sonnet-4-5", "ANTHROPIC_API_KEY", "anthropic"),
        ("gemini:gemini-2.5-pro", "GEMINI_API_KEY", "google"),
    ],
)
def test_a_name_finds_its_provider_key_and_price(name, variable, provider, monkeypatch):
    with pytest.raises(BurnishError, match=variable):
        Endpoint.of(name, None)
    monkeypatch.setenv(variable, "a-key-that-is-never-sent")
    endpoint = Endpoint.of(name, None)
    assert endpoint.provider == provider and 0 < endpoint.price()(1000, 0) < endpoint.price()(0, 1000) < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (LLM("mystery"), "Cannot tell who serves"),
        (LLM("m", "localhost:8000"), "takes an address"),
        (LLM("m", "http://[::1/v1"), "takes an address"),
        (LLM("m", "http://me:hunter22@localhost/v1"), "no password"),
        (LLM("m", "http://localhost/v1", max_cost=1), "Give it with --price"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(BurnishError, match=message):
        Client(options)


def test_a_task_in_words_is_asked_for_again_until_it_is_only_a_problem():
    good = "import torch\nclass Model(torch.nn.Module): pass\ndef get_inputs(): return []\n"
    with Server("Gladly!", f"```python\nimport os\n{good}```", f"```python\n{good}```") as server:
        text = problem_for("a softmax", Client(LLM("scripted", server.url)), 60)
    assert text.endswith(good) and text.startswith("# Model-written") and "os" not in text.split()
    assert "a softmax" in server.requests[0].prompt and "it imports os" in server.requests[2].prompt
