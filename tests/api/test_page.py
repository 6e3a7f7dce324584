"""The page, in a real browser."""

import shutil

from playwright.sync_api import expect, sync_playwright


def test_the_page_ranks_and_shades_and_keeps_text_as_text(server):
    answers = ['🙂 <img src=x onerror="document.title=1">\n\nSo <b>4</b>', "five"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.url)
        for n, answer in enumerate(answers, start=1):
            page.get_by_label(f"Completion {n}").fill(answer)
        for model, shaded in [("prm3", "li p span[class]"), ("orm", "li p span[style]")]:
            page.get_by_label("Reward").select_option(model)
            page.get_by_role("button", name="Score").click()
            expect(page.locator(shaded).first).to_be_visible()
            reply = server.ask(
                "/rerank", model=model, prompt=page.locator("#prompt").input_value(), completions=answers
            )
            assert page.locator("li p").all_text_contents() == [answers[rank["index"]] for rank in reply["ranking"]]
            assert f"{reply['ranking'][0]['score']:.3f}" in page.locator("li header").first.text_content()
            if model == "prm3":
                assert sorted(page.locator(shaded).all_text_contents()) == sorted([*answers[0].split("\n\n"), "five"])
        assert page.title() == "rewardserve" and not page.locator("li img, li b").count()
