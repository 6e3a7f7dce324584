"""The page at / and the API page at /docs, in a real browser."""

import json
import re
from contextlib import ExitStack

import httpx
import pytest
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from rewardserve.api import pages
from rewardserve.api.server import in_thread
from rewardserve.api.traffic import Traffic
from rewardserve.config import ServerOptions
from tests.support.browser import chromium
from tests.support.servers import metric, serving

KEY = "open-sesame"
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
MARKUP = '🙂 <img src=x onerror="document.title=1"> <b>4</b>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser(server, keyed):
    """After the servers, which cannot load while Playwright's event loop runs in this thread."""
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def keyed():
    """Rules and mixtures, behind a key."""
    rewards = {
        "right": {"type": "math", "workers": 1},
        "same": {"type": "exact", "workers": 1, "pattern": r"\d+"},
        "code": {"type": "tests", "workers": 1},
        "brief": {"type": "length", "limit": 1, "slope": 0.01, "default": True},
        "total": {"type": "sum", "weights": {"same": 1, "brief": 1}},
        "by-task": {"type": "route", "by": "task", "routes": {"sums": "total"}},
    }
    with serving(rewards, api_key=KEY) as client:
        yield client


@pytest.fixture
def visit(browser):
    """Opens a page, which may ask for nothing outside its root, break no rule of its policy and raise no error."""
    faults = []

    def open_page(root, route="/", **device):
        def check_request(request):
            if not request.url.startswith((f"{root}/", "data:")) or KEY in request.url:
                faults.append(request.url)

        def check_message(message):
            if "Content Security Policy" in message.text:
                faults.append(message.text)

        page = contexts.enter_context(browser.new_context(**device)).new_page()
        page.on("request", check_request)
        page.on("console", check_message)
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(root + route)
        return page

    with ExitStack() as contexts:
        yield open_page
    assert not faults


def box(page, label):
    return page.get_by_label(label, exact=True)


def problem_at(page, label):
    return page.locator(f"#{box(page, label).get_attribute('aria-describedby')}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def unlock(page, key=KEY):
    box(page, "API key").fill(key)
    box(page, "API key").press("Enter")


def score(page, reward, *completions):
    box(page, "Reward").select_option(reward)
    for number, text in enumerate(completions, start=1):
        box(page, f"Completion {number}").fill(text)
    press(page, "Score")
    expect(page.locator("#results.busy")).to_have_count(0)


def card(page, number):
    return page.locator(".card", has=page.get_by_role("heading", name=f"Completion {number}"))


def facts(page, number):
    names = card(page, number).locator("dt").all_text_contents()
    return dict(zip(names, card(page, number).locator("dd").all_text_contents(), strict=True))


def scores(page):
    """By box, and not by rank."""
    return [float(card(page, number).locator(".score").text_content()) for number in (1, 2)]


def detail(server, page, **body):
    return server.ask(prompt=box(page, "Prompt").input_value(), **body)["details"][0]


def stored(page):
    return json.dumps([page.evaluate("[{...sessionStorage}, {...localStorage}]"), page.context.cookies()])


def test_the_example_is_ranked_and_explained_and_text_stays_text(server, visit):
    page = visit(server.url)
    expect(page.locator("#meaning")).to_contain_text("only within one prompt")
    completions = [box(page, f"Completion {number}").input_value() for number in (1, 2)]
    score(page, "bt")
    reply = server.ask("/rerank", prompt=box(page, "Prompt").input_value(), completions=completions)
    assert page.locator(".score").all_text_contents() == [f"{rank['score']:.3f}" for rank in reply["ranking"]]
    assert page.locator(".card .text").all_text_contents() == [completions[rank["index"]] for rank in reply["ranking"]]
    for reward in ("bt", "orm", "value", "prm3"):
        score(page, reward, MARKUP)
        assert card(page, 1).locator(".text").text_content() == MARKUP
        assert page.title() == "rewardserve" and not page.locator("img, b").count()


def test_steps_one_to_a_line_get_a_verdict_each_and_the_weakest_stands_out(server, visit):
    page = visit(server.url)
    lines = ["Two 🙂 plus two.", "The quick brown fox.", "So it is five."]
    score(page, "prm3", "\n".join(lines))
    expect(page.locator("#meaning")).to_contain_text("that of the weakest step")
    steps = detail(server, page, model="prm3", completion={"steps": lines})["steps"]
    shown = card(page, 1).locator(".step")
    assert shown.locator(".text").all_text_contents() == lines
    assert shown.locator(".verdict").all_text_contents() == [f"{step['label']} · {step['score']:.3f}" for step in steps]
    step_scores = [step["score"] for step in steps]
    expect(shown.filter(has_text="weakest")).to_contain_text(f"Step {step_scores.index(min(step_scores)) + 1}")
    shades = shown.evaluate_all("steps => steps.map(step => getComputedStyle(step).backgroundColor)")
    reds = [int(re.search(r"\d+", shade)[0]) for shade in shades]
    assert reds[step_scores.index(min(step_scores))] == max(reds) > min(reds)

    page.get_by_label("Each line is a step").uncheck()
    score(page, "prm3")
    expect(shown).to_have_count(1)


def test_boxes_are_added_and_removed_by_keyboard_and_blank_ones_are_ignored(server, visit):
    page = visit(server.url)
    page.get_by_role("button", name="Add a completion").press("Space")
    page.keyboard.type("a b c")
    expect(page.locator("#completions textarea")).to_have_count(3)
    expect(box(page, "Completion 3")).to_have_value("a b c")
    score(page, "bt", " \n")
    assert sorted(page.locator(".card h3").all_text_contents()) == ["Completion 2", "Completion 3"]

    press(page, "Remove completion 2")
    expect(box(page, "Completion 2")).to_be_focused()
    expect(box(page, "Completion 2")).to_have_value("a b c")
    press(page, "Remove completion 2")
    score(page, "bt")
    expect(problem_at(page, "Completion 1")).to_have_text("Write a completion to score.")


def test_too_long_a_text_is_told_at_its_own_box(server, visit):
    page = visit(server.url, **PHONE)
    long_text = "the dog. " * 5000
    score(page, "bt", "four", long_text)
    message = problem_at(page, "Completion 2")
    expect(message).to_have_text(re.compile(r"^Completion 2 is too long.*: [\d,]+ tokens, and the limit is 512\.$"))
    expect(message).to_be_in_viewport()
    expect(page.locator(".card h3")).to_have_text(["Completion 1"])

    score(page, "bt", "")
    expect(message).to_contain_text("Completion 2 is too long")
    expect(problem_at(page, "Prompt")).to_be_empty()

    box(page, "Prompt").fill(long_text)
    score(page, "bt", "four", "five")
    expect(page.locator(".problem:not(:empty)")).to_have_text([re.compile("^The prompt is too long")])
    expect(problem_at(page, "Prompt")).to_be_in_viewport()


def test_an_older_reply_never_overwrites_a_newer_one_and_stale_results_say_so(server, visit):
    page = visit(server.url)
    status = page.locator("#status")
    # The first reply is held back until the test lets it go, even if the page has aborted its call.
    page.evaluate(
        """() => {
            const realFetch = fetch;
            const held = new Promise((resolve) => { window.release = resolve; });
            window.fetch = async (route, request) => {
                if (!request.body?.includes('"orm"')) return realFetch(route, request);
                const reply = await (await realFetch(route, { ...request, signal: null })).json();
                window.arrived = true;
                await held;
                return { ok: true, json: async () => reply };
            };
        }"""
    )
    box(page, "Reward").select_option("orm")
    press(page, "Score")
    expect(status).to_have_text("Scoring…")
    score(page, "bt", "four")
    page.wait_for_function("() => window.arrived")
    page.evaluate("() => { release(); return new Promise((resolve) => setTimeout(resolve)); }")
    assert status.text_content() == "Scored by bt, best first." and not page.locator(".token").count()

    box(page, "Completion 1").fill("five")
    expect(status).to_contain_text("out of date")
    box(page, "Completion 1").fill("four")
    expect(status).to_contain_text("Scored by bt")
    box(page, "Reward").select_option("prm")
    expect(status).to_contain_text("out of date")


def test_every_token_is_reached_by_keyboard_and_by_touch(server, visit):
    page = visit(server.url, **PHONE)
    text = "答案是四🙂"
    score(page, "orm", text, "")
    probs = detail(server, page, model="orm", completion=text)["tokens"]["probs"]
    assert len(probs) > len(text) + 1, "some tokens should share a character"
    reading = page.locator("output")
    expect(reading).to_contain_text(f"the end of the turn: {probs[-1]:.3f}. This is the score.")

    page.get_by_role("button", name="Add a completion").press("Tab")
    page.keyboard.press("Home")
    for number, prob in enumerate(probs, start=1):
        assert re.match(rf"Token {number} of {len(probs)}, .*: {prob:.3f}\.", reading.text_content())
        page.keyboard.press("ArrowRight")
    page.keyboard.press("Tab")
    assert not page.locator("#results :focus").count()

    tokens = page.locator(".token")
    assert tokens.evaluate_all("tokens => tokens.map(token => token.offsetWidth > 0)") == [True] * len(probs)
    tokens.nth(1).tap()
    expect(reading).to_contain_text(f"a further part of “答”: {probs[1]:.3f}.")
    box(page, "Next token").tap()
    expect(reading).to_contain_text("Token 3 of")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_a_reference_is_text_unless_it_is_said_to_be_json(keyed, visit):
    page = visit(keyed.url)
    unlock(page)
    box(page, "Reward").select_option("right")
    for interval in ("[2, 5]", "[0, 1)"):
        box(page, "Reference").fill(interval)
        score(page, "right", rf"\boxed{{{interval}}}", r"\boxed{2}")
        assert scores(page) == [1, 0] and facts(page, 2) == {"Answer compared": "2"}

    page.get_by_label("Read it as JSON").check()
    score(page, "right")
    expect(problem_at(page, "Reference")).to_contain_text("not valid JSON")
    box(page, "Reference").fill(f"[2, {10**20 + 1}]")
    score(page, "same", str(10**20 + 1), "2")
    assert scores(page) == [1, 1]

    box(page, "Reference").fill('["assert add(1, 2) == 3", "assert add(2, 2) == 4"]')
    score(page, "code", "def add(a, b): return a * b", "")
    assert facts(page, 1)["Tests passed"] == "1 of 2"
    box(page, "Reference").fill("")
    score(page, "same")
    expect(problem_at(page, "Reference")).to_contain_text("it needs a reference")


def test_a_mixture_shows_its_route_parts_and_flags(keyed, visit):
    page = visit(keyed.url)
    unlock(page)
    score(page, "by-task", "7", "no")
    expect(problem_at(page, "task")).to_contain_text("to choose a route")
    box(page, "task").fill("sums")
    box(page, "Reference").fill("7")
    score(page, "by-task")
    assert facts(page, 1) == {"Route": "sums", "same": "1.000", "brief": "0.000", "total": "1.000"}
    assert facts(page, 2)["same"] == "0.000 · no answer was found"


def test_failures_get_plain_words_and_the_text_outlives_the_page_but_the_key_does_not(keyed, visit):
    page = visit(keyed.url)
    expect(problem_at(page, "API key")).to_have_text("This server needs its key.")
    unlock(page, "钥匙")
    expect(problem_at(page, "API key")).to_have_text("That is not this server's key.")
    unlock(page)
    press(page, "Add a completion")
    score(page, "total", "one", "two", "three")

    page.context.set_offline(True)
    score(page, "total")
    expect(page.locator("#problem")).to_contain_text("could not be reached")
    page.context.set_offline(False)
    keyed.traffic.add_bytes(2**40)
    try:
        score(page, "total")
    finally:
        keyed.traffic.add_bytes(-(2**40))
    expect(page.locator("#problem")).to_contain_text("(the queue is full). Try again in a moment.")

    page.goto(f"{keyed.url}/health")
    page.go_back()
    expect(box(page, "Completion 3")).to_have_value("three")
    page.reload()
    expect(box(page, "Completion 3")).to_have_value("three")
    expect(box(page, "API key")).to_have_value("")
    unlock(page)
    expect(box(page, "Reward")).to_have_value("total")
    assert "three" in stored(page) and KEY not in stored(page)


@pytest.fixture
def prefixed(keyed):
    """The keyed server behind a proxy's path prefix. As in a cluster, only a few headers are passed on."""

    async def forward(http):
        headers = {name: http.headers[name] for name in ("authorization", "content-type") if name in http.headers}
        url = f"{keyed.url}/{http.path_params['rest']}"
        # It is plain HTTP, so no certificates need loading for each call.
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            reply = await client.request(http.method, url, headers=headers, content=await http.body())
        return Response(reply.content, reply.status_code, reply.headers)

    proxy = Starlette(routes=[Route("/team/rewards/{rest:path}", forward, methods=["GET", "POST"])])
    with in_thread(proxy, ServerOptions(port=0), Traffic.new()) as url:
        yield f"{url}/team/rewards"


def test_docs_lists_every_route_and_takes_the_key_also_behind_a_prefix(keyed, prefixed, visit):
    page = visit(prefixed)
    unlock(page)
    score(page, "brief")
    expect(page.locator(".card")).to_have_count(2)
    page.get_by_role("link", name="the API").click()
    routes = keyed.get("/openapi.json").json()["paths"]
    expect(page.locator(".opblock-summary-path")).to_have_count(len(routes))
    assert set(page.locator(".opblock-summary-path").all_text_contents()) == set(routes)

    page.locator(".auth-wrapper .authorize").click()
    page.locator(".modal-ux input").fill(KEY)
    page.locator(".modal-ux .authorize").click()
    page.locator(".modal-ux .btn-done").click()
    route = page.locator("#operations-default-score")
    route.locator(".opblock-summary-control").click()
    expect(route).to_contain_text(routes["/score"]["post"]["description"].split(".")[0])
    body = route.locator("textarea")
    expect(body).to_have_value(re.compile(r'"prompt": "2\+2\?"'))
    body.fill(body.input_value().replace('"4"', '"four"'))
    route.locator(".execute").click()
    expect(route.locator(".live-responses-table")).to_contain_text(re.compile(r'"scores": \[\s*-0.03\s*\]'))
    assert KEY not in stored(page)


def test_only_the_pages_own_files_need_no_key_and_they_share_a_label(keyed):
    before = metric(keyed, "requests_total", route="/static/{name}")
    for route in pages.PATHS:
        reply = keyed.get(route)
        assert reply.status_code == 200 and "unsafe" not in reply.headers["content-security-policy"]
    assert metric(keyed, "requests_total", route="/static/{name}") == before + len(pages.PATHS - {"/", "/docs"})
    for route in ("/static/__init__.py", "/static/", "/redoc"):
        assert keyed.get(route).status_code == 401
        assert keyed.get(route, headers={"Authorization": f"Bearer {KEY}"}).status_code == 404
