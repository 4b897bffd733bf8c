"""The dashboard, in a real browser."""

import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import pytest

import paramserver as ps

from ..helpers import (
    SUM,
    ZEROS,
    Cluster,
    Server,
    held_back,
    needs_module,
    needs_program,
    until,
)
from ..standby.pairs import Pairs
from ..storage.test_saves_under_load import with_held_store

expect = needs_module("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
TIME = r"\d\d:\d\d:\d\d"


@pytest.fixture
def empty():
    with ps.local(worker=0) as client:
        yield client


@pytest.fixture(scope="module")
def crowded():
    """60 tables, and a barrier that has timed out."""
    with ps.local(worker=0) as client:
        for number in range(60):
            client.sparse_table(f"feature{number:02}", dim=2, optimizer=SUM, initializer=ZEROS)
        with pytest.raises(ps.BarrierTimeout):
            client.barrier("trainers", workers=2, timeout=0.05).wait()
        yield client


def cell(page, name, column):
    return page.locator("tr", has_text=name).locator(f'[data-label="{column}"]')


def look_up(page, text):
    page.locator("[name=wanted]").fill(text)
    page.get_by_role("button", name="Look up").click()


def answers(url):
    with suppress(httpx.ConnectError):
        return httpx.get(url, trust_env=False)


def next_update(page):
    header = page.locator("header")
    expect(header).not_to_have_text(header.text_content())


def test_each_panel_with_a_read_token(page, tmp_path):
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.on("console", lambda message: "Security Policy" in message.text and asked.append(message))
    flags = {"token": "full", "read_token": "réad", "checkpoint_dir": tmp_path}
    with ps.local(servers=2, worker=0, **flags) as client, ThreadPoolExecutor() as pool:
        counted = {"admission": {"type": "count", "threshold": 1}, "initializer": ZEROS}
        items = client.sparse_table(
            "items", dim=2, optimizer={"type": "adagrad", "lr": 1}, **counted
        )
        items.push([2**64 - 1] * 3 + [5], [[1, 2]] * 4)
        client.sparse_table("large", dim=8, optimizer=SUM).push(range(5000), np.ones((5000, 8)))
        client.save_checkpoint("first", meta=MARKUP)
        barrier = client.barrier("round", workers=3, timeout=60)
        pool.submit(barrier.wait)

        page.goto(client.url)
        for token in ("wrong", "réad"):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Show").click()
            expect(page.get_by_text("That token is wrong")).to_be_visible(visible=token == "wrong")
        rows = page.locator("#tables tr")
        expect(rows.nth(1)).to_contain_text(re.compile(r"large\s+sparse, dim 8, sum\s+5K"))
        expect(page.locator("#barriers")).to_contain_text("workers 1, 2, for")
        expect(page.locator("#servers tr")).to_contain_text(client.info()["peers"])
        expect(page.locator("#checkpoints")).to_contain_text(MARKUP)

        page.get_by_role("button", name="items").click()
        page.locator("#hot").get_by_role("button", name=str(2**64 - 1)).click()
        expect(page.locator("#row dt")).to_contain_text(["weights", "sum", "count", "age"])
        expect(page.locator("#row dd")).to_have_text(["-1, -1", "9, 36", "3", "0"])
        for typed, told in [("6", "It has no row"), (MARKUP, MARKUP)]:
            look_up(page, typed)
            expect(page.locator("#row")).to_contain_text(told)
        assert page.locator("img, b").count() == 0

        with pytest.raises(ps.InvalidInput):
            items.push([1], [[np.nan, 0]])
        expect(rows.nth(1)).to_contain_text(re.compile(r"items\s+1 refused"))
        for worker in (1, 2):
            barrier.leave(worker)
        expect(page.locator("#barriers")).to_contain_text("no one")
        expect(rows.nth(1).locator("polyline")).to_have_count(8)
    assert [url for url in asked if not str(url).startswith(client.url)] == []


def test_scroll_focus_and_clicks_survive_an_update(page, crowded):
    page.goto(crowded.url)
    button = page.get_by_role("button", name="feature40")
    button.click()
    page.evaluate("scrollTo(0, 200); document.querySelector('#tables .rows').scrollTop = 300")
    crowded.table("feature40").push(range(5000), np.ones((5000, 2)))  # It moves to the top.
    expect(page.locator("#tables tbody tr").first).to_contain_text("feature40")
    next_update(page)
    places = page.evaluate("[scrollY, document.querySelector('#tables .rows').scrollTop]")
    assert places == [200, 300]
    expect(button).to_be_focused()

    # The rows change places between the press and the release.
    held = []
    page.route("**/v1/tables", lambda route: held.append(route), times=1)
    while not held:
        page.wait_for_timeout(20)
    crowded.table("feature50").push(range(9000), np.ones((9000, 2)))
    page.get_by_role("button", name="feature02").hover()
    page.mouse.down()
    with page.expect_response("**/v1/batch"):
        held[0].continue_()
    page.wait_for_timeout(200)
    page.mouse.up()
    expect(page.locator("#hot h2")).to_have_text("Hot ids in feature02")
    expect(page.locator("#tables tbody tr").first).to_contain_text("feature50")


def test_who_is_missing_or_was_dropped_and_since_when(page, empty):
    page.goto(empty.url)
    stuck, notices = empty.barrier("stuck", workers=3, timeout=0.1), page.locator("#problems")
    started = time.time()
    for times in ("once", "2 times"):
        with pytest.raises(ps.BarrierTimeout):
            stuck.wait()
        expect(notices).to_contain_text("Barrier stuck is waiting for workers 1, 2.")
        expect(notices).to_contain_text(re.compile(f"since {TIME} .* timed out {times}"))
    time.sleep(max(0, started + 3 - time.time()))
    next_update(page)
    waiting = re.fullmatch(
        r"workers 1, 2, for (\d+) s", cell(page, "stuck", "Waiting for").inner_text()
    )
    assert 2 <= int(waiting[1]) <= time.time() - started

    lenient = {"workers": 2, "timeout": 0.1, "on_timeout": "continue"}
    empty.barrier("lenient", **lenient).wait()
    expect(notices).to_contain_text("Barrier lenient dropped worker 1.")
    expect(cell(page, "lenient", "Dropped")).to_have_text(re.compile(f"worker 1 at {TIME}"))

    with ps.Client(empty.url, worker=1) as returned:
        returned.barrier("lenient", **lenient)
        stuck.leave(1)
        stuck.leave(2)
        expect(page.locator(".notice")).to_have_count(0)


def test_a_row_names_its_table_and_time_and_never_outstays_its_question(page, empty):
    for table in ("users", "items"):
        empty.sparse_table(table, dim=1, optimizer=SUM, initializer=ZEROS).push(
            [1, 2], [[11], [22]]
        )
    page.goto(empty.url)
    page.get_by_role("button", name="users").click()
    row, weights = page.locator("#row"), page.locator("#row dd").first
    look_up(page, "1")
    expect(row).to_contain_text(re.compile(f"Id 1 in users, as of {TIME}"))
    weights.select_text()
    next_update(page)
    assert page.evaluate("getSelection().toString()") == "11"

    page.locator("[name=wanted]").fill("2")
    weights.select_text()
    page.get_by_role("button", name="Look up").click()
    expect(row).to_contain_text("Id 2 in users")
    expect(weights).to_have_text("22")
    page.get_by_role("button", name="items").click()
    expect(row).to_be_empty()

    empty.table("items").drop()
    expect(page.get_by_role("heading", name="Look up a row of users")).to_be_visible()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_server_that_comes_back_empty_is_marked_with_its_tables(page, tmp_path, rank):
    with (
        Cluster(2, checkpoint_dir=tmp_path) as cluster,
        ps.Client(cluster.urls[1 - rank]) as client,
    ):
        client.sparse_table("items", dim=1, optimizer=SUM).push(range(100), np.ones((100, 1)))
        client.save_checkpoint("whole")
        left = client.table("items").stats()["servers"][1 - rank]["rows"]
        page.goto(client.url)
        expect(cell(page, "items", "Pushes/s")).to_have_text("0")

        cluster[rank].kill()
        expect(page.locator("#outages")).to_contain_text(cluster.urls[rank])
        cluster[rank].start()
        expect(page.locator("#problems")).to_contain_text(
            f"Server {rank} has lost its share of 1 table."
        )
        expect(cell(page, "items", "Name")).to_contain_text(f"lost on server {rank}")
        expect(cell(page, "items", "Rows")).to_have_text(f"{left} left")
        expect(cell(page, "items", "Pushes/s")).to_be_empty()
        expect(page.locator("#servers tr:has(.mark)")).to_contain_text(cluster.urls[rank])

        client.load_checkpoint("whole")
        expect(cell(page, "items", "Rows")).to_have_text("100")
        expect(page.locator(".notice, .mark")).to_have_count(0)


def test_a_failure_stays_in_view_with_the_time_of_the_last_update(page, tmp_path):
    saved, notice = tmp_path / "saved", page.locator("#outages .notice")
    with Server(checkpoint_dir=saved) as server, ps.Client(server.url) as client:
        client.sparse_table("items", dim=1, optimizer=SUM)
        client.save_checkpoint("first")
        page.set_viewport_size({"width": 800, "height": 300})
        page.clock.install()  # to skip the ten seconds between listings
        page.goto(server.url)
        expect(page.locator("#checkpoints")).to_contain_text("first")
        page.locator("#checkpoints").scroll_into_view_if_needed()
        assert page.evaluate("scrollY") > 300

        saved.rename(tmp_path / "away")
        saved.symlink_to(saved)  # a loop, which not even root can list
        page.clock.fast_forward(10_000)
        told = re.compile(f"The checkpoints cannot be listed.* Last updated at {TIME}")
        expect(notice).to_contain_text(told)
        next_update(page)
        assert told.search(notice.inner_text())
        expect(notice).to_be_in_viewport(ratio=1)
        saved.unlink()
        (tmp_path / "away").rename(saved)
        page.clock.fast_forward(10_000)
        expect(notice).to_have_count(0)

        with server.frozen():
            expect(notice).to_contain_text("The server is slow to answer.")
        server.kill()
        expect(notice).to_contain_text("This page is not up to date. The server does not answer.")
        last = re.search(TIME, page.locator("header").inner_text())[0]
        expect(notice).to_contain_text(f"Last updated at {last}")
        expect(notice).to_be_in_viewport(ratio=1)
        server.start()
        expect(notice).to_have_count(0)


def test_pulls_and_pushes_have_rates_of_their_own(page, empty):
    read = empty.sparse_table("served", dim=1, optimizer=SUM)
    written = empty.sparse_table("trained", dim=1, optimizer=SUM)
    done = threading.Event()

    def work():
        started, calls = time.monotonic(), 0
        while not done.wait(started + calls / 15 - time.monotonic()):
            read.pull(range(10))
            calls += 1
            if calls % 3 == 0:
                written.push([1], [[1]])

    with ThreadPoolExecutor() as pool:
        working = pool.submit(work)
        try:
            page.goto(empty.url)
            expect(cell(page, "served", "Pulls/s")).to_have_text(re.compile(r"^\s*1[3-6]\b"))
            expect(cell(page, "served", "Ids pulled/s")).to_have_text(re.compile(r"^\s*1[3-6]\d\b"))
            expect(cell(page, "trained", "Pushes/s")).to_have_text(re.compile(r"^\s*[45]\b"))
            expect(cell(page, "served", "Pushes/s")).to_have_text("0")
            expect(cell(page, "trained", "Pulls/s")).to_have_text("0")
        finally:
            done.set()
        working.result()
    expect(cell(page, "served", "Pulls/s")).to_have_text("0")


def test_a_text_key_with_a_namespace(page, empty):
    keys = [("123", ""), ("123", "shop"), ("crème & thé ", "a/b")]
    ids = [123, *(int(ps.hash_ids(*key)) for key in keys)]
    table = empty.sparse_table("words", dim=1, optimizer=SUM, initializer=ZEROS)
    table.push(ids, [[10], [11], [12], [13]])
    page.goto(empty.url)
    row, weights = page.locator("#row"), page.locator("#row dd").first
    look_up(page, "apple")
    expect(row).to_contain_text("For text, choose “Text key”.")
    look_up(page, "123")
    expect(weights).to_have_text("10")

    page.get_by_label("Look up by").select_option("Text key")
    for number, (key, namespace) in enumerate(keys, 1):
        page.get_by_label("Namespace").fill(namespace)
        look_up(page, key)
        expect(weights).to_have_text(str(10 + number))
        expect(row).to_contain_text(f"id {ids[number]}, in words")


@pytest.mark.parametrize("width", [1280, 820, 390])
def test_problems_come_first_and_tables_can_be_filtered(page, crowded, width):
    page.set_viewport_size({"width": width, "height": 700})
    page.goto(crowded.url)
    expect(page.get_by_text("Barrier trainers is waiting for worker 1.")).to_be_in_viewport(ratio=1)
    rows = page.locator("#tables tbody tr")
    expect(rows).to_have_count(60)
    too_wide = (
        "[...document.querySelectorAll('html, .rows')].filter(e => e.scrollWidth > e.clientWidth)"
    )
    assert page.evaluate(f"{too_wide}.length") == 0

    page.get_by_label("Filter").fill("Feature1")
    next_update(page)
    expect(rows).to_contain_text([f"feature{number}" for number in range(10, 20)])
    expect(rows).to_have_count(10)


def test_an_empty_server_offers_a_first_step_that_works(page, empty):
    needs_program("curl")
    page.goto(empty.url)
    commands = page.locator("#first-step pre").inner_text()
    subprocess.run(["sh", "-ec", f"export no_proxy=127.0.0.1\n{commands}"], check=True)
    expect(cell(page, "items", "Rows")).to_have_text("1")
    expect(page.locator("#first-step")).to_have_count(0)

    # Whoever goes on to /docs must not find that its first example is in conflict with this table.
    with httpx.Client(base_url=empty.url, trust_env=False) as http:
        create = http.get("/openapi.json").json()["paths"]["/v1/tables"]["post"]
        example = create["requestBody"]["content"]["application/json"]["examples"]["items"]
        assert http.post("/v1/tables", json=example["value"]).status_code == 200


def test_a_failing_timer_and_a_long_load(page, tmp_path):
    flags = {"checkpoint_dir": tmp_path, "checkpoint_every": "0.2s", "keep_checkpoints": 1}
    with Server(**flags) as server, ps.Client(server.url) as client, ThreadPoolExecutor() as pool:
        client.dense_table("tower", size=4, optimizer=SUM)
        client.save_checkpoint("first", tables=["tow*"], pin=True)
        page.goto(server.url)
        expect(cell(page, "first pinned", "Tables")).to_have_text("tow*")
        failing = page.locator(".notice", has_text="Timed checkpoints are failing")
        with server.full_disk():
            expect(failing).to_contain_text("make room")
        expect(failing).to_have_count(0)

        (part,) = (tmp_path / "first").glob("*.safetensors")
        loading = page.locator(".notice", has_text="Checkpoint first is being loaded")
        with held_back(part):
            load = pool.submit(client.load_checkpoint, "first")
            expect(loading.locator("progress")).to_have_attribute("max", str(part.stat().st_size))
            expect(page.locator("#checkpoints")).to_contain_text("Loading first")
        load.result()
        expect(loading).to_have_count(0)


def test_a_row_is_found_by_its_key_which_stays_text(page, empty):
    config = {"dtype": "int8", "keep_keys": True, "namespace": "shop"}
    items = empty.sparse_table("items", dim=1, optimizer=SUM, **config)
    items.assign(keys=[MARKUP, "a\n\u202eb"], values=[[127], [254]])
    items.assign([7], [[127]])
    page.goto(empty.url)
    expect(cell(page, "items", "Name")).to_contain_text("dim 1, int8, keeps keys")
    key = page.locator("#row .key")
    look_up(page, "7")
    expect(key).to_have_text("none: it was only named by id")
    look_up(page, str(ps.hash_ids("a\n\u202eb", "shop")))
    expect(key).to_have_text(re.compile(r"^“a\\u\{a\}\\u\{202e\}b”$"))
    page.get_by_label("Look up by").select_option("key")
    look_up(page, MARKUP)
    expect(page.locator("#row dd")).to_contain_text([f"“{MARKUP}”", "127"])
    assert page.locator("img, b").count() == 0


def test_a_replica_shows_its_source_and_lag_and_stays_usable_without_it(page):
    source, problems = Server(), page.locator("#problems")
    replica = Server(follow=source.url, follow_dtype="int8")
    replica.launch()  # It announces itself only once it is ready.
    with ExitStack() as running:
        running.callback(replica.kill)
        until(lambda: answers(replica.url))
        page.goto(replica.url)
        expect(problems).to_contain_text("This replica has not caught up yet.")
        with source, ps.Client(source.url) as client:
            items = client.sparse_table("items", dim=1, optimizer=SUM, keep_keys=True)
            items.assign(keys=["pear"], values=[[127]])
            expect(cell(page, "items", "Rows")).to_have_text("1")
            told = re.compile(rf"replica of {source.url}, up to \d\.\d s behind")
            expect(page.locator("header")).to_contain_text(told)
            expect(cell(page, "items", "Name")).to_contain_text("int8")
            expect(page.locator(".notice, #barriers, #checkpoints")).to_have_count(0)
        expect(problems).to_contain_text("This replica is behind its source.")
        page.get_by_label("Look up by").select_option("key")
        look_up(page, "pear")
        expect(page.locator("#row dd")).to_contain_text(["“pear”", "127"])
        expect(page.locator("#outages")).to_be_empty()


def test_a_standbys_page_shows_both_copies_through_a_failover(page, tmp_path):
    def copy_cell(server, column):
        return cell(page.locator("#copies"), server.url, column)

    with Pairs(tmp_path, token="full", read_token="read") as pairs:
        first, second = pairs.copies[0]
        with ps.Client(first.url, token="full") as client:
            client.sparse_table("items", dim=1, optimizer=SUM).push([1, 2], [[1], [1]])
        page.add_init_script("sessionStorage.token = 'read'")
        page.goto(second.url)
        expect(page.locator("header")).to_contain_text("standby")
        expect(cell(page, "items", "Rows")).to_have_text("2")
        expect(page.locator("#copies [data-label=Role]")).to_have_text(["primary", "standby"])
        expect(copy_cell(second, "State")).to_have_text("in step")
        expect(copy_cell(second, "Lag")).to_have_text(re.compile(r"\d\.\d\d s"))
        expect(page.locator(".notice")).to_have_count(0)

        with pairs.coordinator_down():
            first.kill()
            told = re.compile("Rank 0 has no primary.* cannot reach the coordinator")
            expect(page.locator("#outages")).to_contain_text(told)
        expect(page.locator("#problems")).to_contain_text("Rank 0 has no standby in step.")
        expect(copy_cell(first, "State")).to_have_text("it does not answer")
        expect(copy_cell(second, "Role")).to_have_text("primary")
        failover = re.compile(f"failover to copy 1 at {TIME}")
        expect(copy_cell(second, "Last failover")).to_have_text(failover)
        expect(page.locator("#outages")).to_be_empty()

        first.start()
        expect(copy_cell(first, "State")).to_have_text("in step")
        expect(page.locator(".notice")).to_have_count(0)
        second.kill()
        expect(page.locator("#outages a")).to_have_attribute("href", first.url)


def test_a_table_on_disk_and_the_progress_of_its_save(page, tmp_path):
    server = with_held_store(Server(data_dir=tmp_path / "data"), tmp_path)
    with server, ps.Client(server.url) as client, ThreadPoolExecutor() as pool:
        client.sparse_table("small", dim=2, optimizer=SUM)
        page.goto(client.url)
        expect(page.locator("#tables th")).to_contain_text(["Memory"])
        expect(page.locator("#tables thead")).not_to_contain_text("Disk")

        storage = {"type": "disk", "memory": "256KiB"}
        items = client.sparse_table("items", dim=256, optimizer=SUM, storage=storage)
        for ids in np.arange(5000).reshape(50, 100):
            items.push(ids, np.ones((100, 256)))
        for _ in range(4):
            items.pull([1])
        expect(cell(page, "items", "Hit rate")).to_have_text("75.0%")
        expect(cell(page, "items", "Disk")).to_have_text(re.compile(r"\b[45]\.?\d* MB"))
        expect(cell(page, "small", "Disk")).to_have_text("")
        page.get_by_label("Filter").fill("on disk")
        expect(page.locator("#tables tbody tr")).to_contain_text(["items"])
        expect(page.locator("#tables tbody tr")).to_have_count(1)

        (tmp_path / "hold").touch()
        saving = pool.submit(client.save_checkpoint, "first")
        try:
            expect(page.locator("#checkpoints")).to_contain_text("Saving first: writing")
            total = float(page.locator("#checkpoints progress").get_attribute("max"))
        finally:
            (tmp_path / "hold").unlink()
        assert 5000 * 256 * 4 < saving.result()["bytes"] < total < 1.5 * 5000 * 256 * 4


def test_a_spare_and_a_resize_that_waits_for_it(page, tmp_path):
    access = {"token": "full", "read_token": "reader"}
    with (
        Server(data_dir=tmp_path / "a", **access) as a,
        Server(data_dir=tmp_path / "b", spare=True, **access) as b,
        ps.Client(a.url, token="full", direct=False) as client,
    ):
        page.add_init_script("sessionStorage.token = 'reader'")
        page.goto(b.url)
        expect(page.locator("#spare")).to_contain_text("paramserver resize")
        expect(page.locator(".notice")).to_have_count(0)
        rows = client.sparse_table("rows", dim=2048, optimizer=SUM, initializer=ZEROS)
        rows.push(range(8000), np.ones((8000, 2048), np.float32))

        def ask(token):
            headers = {"authorization": f"Bearer {token}"}
            body = {"peers": [a.url, b.url]}
            return httpx.post(f"{a.url}/v1/resize", json=body, headers=headers, timeout=60)

        assert (ask("reader").status_code, ask("full").status_code) == (403, 200)
        until(lambda: client.info()["placement"])
        b.kill()
        page.goto(a.url)
        notice = page.locator(".notice", has_text="A resize to 2 servers is held up.")
        expect(notice).to_contain_text(b.url, timeout=30_000)
        b.start()
        expect(page.locator(".notice")).to_have_count(0, timeout=30_000)
        expect(page.locator("#servers")).to_contain_text(b.url)
