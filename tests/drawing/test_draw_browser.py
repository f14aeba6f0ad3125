"""The drawing page in headless Chromium and, in the slow tier, Firefox."""

import re
import string
import threading
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from small_models import MNIST_STYLE, get_digit_model
from test_draw_models import Residual
from werkzeug.serving import make_server

from mnist_bp import Model, Network, Topology
from mnist_bp.config.recipes import RECIPES
from mnist_bp.core.costs import COSTS, Quadratic
from mnist_bp.data.pixel_scale import PixelScale
from mnist_bp.data.target_scaler import TargetScaler
from mnist_bp.data.transform import InputTransform
from mnist_bp.drawing.server import MAX_UPLOAD_BYTES, create_app
from mnist_bp.nn.ensemble import Ensemble

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=20_000)
browsing = pytest.importorskip("browsing")  # which needs playwright too

SEVEN = [(70, 60), (210, 60), (120, 230)]
LAPTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 660}, "has_touch": True, "is_mobile": True}
QUADRANTS = Topology(**{name: RECIPES["quadrants"][name] for name in ("layers", "external", "pixels", "biases")})


class Server:
    """A server that can be stopped and restarted on the same port."""

    port = 0

    def __init__(self):
        #: While this is clear, the server accepts requests and does not respond, like a suspended process.
        self.is_responsive = threading.Event()
        self.is_responsive.set()

    def start(self, model):
        app = create_app(model)
        app.before_request(lambda: self.is_responsive.wait(60) and None)
        self._running = make_server("127.0.0.1", self.port, app, threaded=True)
        self.port, self.address = self._running.port, f"http://127.0.0.1:{self._running.port}/"
        self._thread = threading.Thread(target=self._running.serve_forever, args=[0.01])
        self._thread.start()

    def stop(self):
        self.is_responsive.set()
        self._running.shutdown()
        self._thread.join()


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.slow)])
def browser(request):
    if not getattr(browsing, request.param.upper()):
        pytest.skip(f"needs {request.param} on PATH")
    with getattr(browsing, f"launch_{request.param}")() as launched:
        try:
            launched.new_context().close()
        except playwright.Error as error:
            if "unknown command" not in error.message:
                raise
            pytest.skip(f"this Playwright cannot drive this browser (see docs/draw.md): {error.message}")
        yield launched


def is_chromium(page):
    return page.context.browser.browser_type.name == "chromium"


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def open_page(browser, server):
    """Opens a model's page, or another tab. Any script error, dialog or request for another address fails the test."""
    errors = []

    def open_tab(model=None, screen=LAPTOP):
        if model:
            server.start(model)
            stack.callback(server.stop)
        page = stack.enter_context(browser.new_context(reduced_motion="reduce", **screen)).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: errors.append(dialog))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: server.address in request.url or errors.append(request.url))
        page.goto(server.address)
        expect(page.locator("#prediction")).to_have_text("Nothing to read yet.")
        return page

    with ExitStack() as stack:
        yield open_tab
    assert not errors


def create_untrained_model(topology, classes=None, transform=MNIST_STYLE):
    return Model(Network(topology, seed=0).eval(), tuple(classes or map(str, range(topology.layers[-1]))), transform)


def to_page_coordinates(page, points):
    box = page.locator("#pad").bounding_box()
    return [(box["x"] + x * box["width"] / 280, box["y"] + y * box["height"] / 280) for x, y in points]


def draw_stroke(page, points):
    first, *rest = to_page_coordinates(page, points)
    page.mouse.move(*first)
    page.mouse.down()
    for point in rest:
        page.mouse.move(*point)
    page.mouse.up()


def choose_label(page, label):
    page.get_by_role("radio").nth(label).check()
    expect(page.locator("#explanation")).to_contain_text("BP1")


def read_canvas_pixels(canvas):
    """Height x width x (red, green, blue, alpha)."""
    read = "c => [c.width, c.getContext('2d').getImageData(0, 0, c.width, c.height).data.join()]"
    width, levels = canvas.evaluate(read)
    return np.array(levels.split(","), int).reshape(-1, width, 4)


def read_input_tile(page, side=28):
    """The square image in the input's tile, in colour."""
    centres = ((np.arange(side) + 0.5) * 224 / side).astype(int)
    return read_canvas_pixels(page.locator(".forward canvas").first)[8 + centres][:, 48 + centres, :3]


def parse_numbers(locator):
    texts = locator.all_text_contents()
    return [float(text.split("= ")[1].replace("−", "-")) for text in texts if "= " in text]


def assert_tooltip_is_at_marker(page):
    tooltip, marker = page.locator("#tooltip"), page.locator("#unit-marker")
    expect(tooltip).to_be_in_viewport(ratio=0.99)
    box, unit = tooltip.bounding_box(), marker.bounding_box()
    assert box["x"] < unit["x"] + unit["width"] / 2 < box["x"] + box["width"]
    assert min(abs(box["y"] + box["height"] - unit["y"]), abs(unit["y"] + unit["height"] - box["y"])) < 12


def test_a_drawn_digit_is_classified_and_its_error_is_backpropagated(open_page):
    model = get_digit_model()
    page = open_page(model)
    draw_stroke(page, [(15, 3), (265, 3), (110, 272)])  # its bar lies along the pad's edge
    expect(page.locator("#prediction b")).to_have_text("7")
    expect(page.locator("#next")).to_be_disabled()
    choose_label(page, 2)

    # What the input tile shows, through plain NumPy, must give the numbers on the page.
    x = read_input_tile(page)[..., 0].ravel() / 255
    w1, w2, b1, b2 = (parameter.detach().numpy() for parameter in (*model.network.weights, *model.network.biases))
    z1 = w1 @ x + b1
    exponentials = np.exp(w2 @ z1.clip(0) + b2)
    delta2 = exponentials / exponentials.sum() - np.eye(10)[2]
    delta1 = w2.T @ delta2 * (z1 > 0)
    norms = parse_numbers(page.locator(".backward figcaption"))
    assert norms == pytest.approx([np.linalg.norm(delta1), np.linalg.norm(delta2)], rel=6e-3)
    expect(page.locator(".probability").nth(7)).to_have_text(f"{exponentials[7] / exponentials.sum():.1%}")

    for pending_count, heading in [(3, "BP2: back to layer 1"), (2, "Which pixels mattered"), (0, "BP3 and BP4")]:
        page.click("#next")
        expect(page.locator("#explanation")).to_contain_text(heading)
        expect(page.locator("figure.pending")).to_have_count(pending_count)
    page.locator(".backward canvas").nth(1).hover(position={"x": 70, "y": 50})
    assert_tooltip_is_at_marker(page)
    unit = int(page.inner_text("#tooltip b").removeprefix("Layer 1, unit "))
    assert parse_numbers(page.locator("#tooltip p")) == pytest.approx(
        [z1[unit], max(z1[unit], 0), delta1[unit]], rel=6e-3
    )
    expect(page.locator(".gradient figcaption").last).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") == 0


def test_a_step_lowers_the_cost_changes_the_prediction_and_is_undone(open_page):
    page, other_tab = open_page(get_digit_model()), open_page()
    draw_stroke(page, SEVEN)
    expect(page.locator("#prediction b")).to_have_text("7")
    expect(page.locator("#step")).to_be_disabled()
    choose_label(page, 2)
    predictions = [page.inner_text("#prediction")]
    for count in range(1, 7):  # each removes a third of a cost of about 10
        page.click("#step")
        expect(page.locator("#step-result")).to_contain_text(f"Step {count},")
        predictions.append(page.inner_text("#prediction"))
    costs = [float(cost.replace("−", "-")) for cost in page.inner_text("#step-result p").split("Cost ")[1].split(" → ")]
    assert len(costs) == 4 and all(np.diff(costs) < 0)
    assert predictions[-1].startswith("The copy reads 2")

    draw_stroke(other_tab, SEVEN)
    expect(other_tab.locator("#prediction")).to_have_text(predictions[0])
    page.click("#undo")
    expect(page.locator("#step-result")).to_contain_text("Step 5,")
    expect(page.locator("#prediction")).to_have_text(predictions[5])
    page.click("#undo-all")
    expect(page.locator("#prediction")).to_have_text(predictions[0])
    expect(page.locator("#undo")).to_be_disabled()
    page.fill("#eta", "1e30")
    page.click("#step")
    expect(page.locator("#step-error")).to_contain_text("overflow")
    expect(page.locator("#prediction")).to_have_text(predictions[0])


def test_the_page_reconnects_and_loads_a_new_model(open_page, server):
    page = open_page(create_untrained_model(Topology((784, 5, 5, 3)), "abc"))
    server.stop()
    draw_stroke(page, SEVEN)
    expect(page.locator("#banner")).to_contain_text("does not answer")
    server.start(get_digit_model())
    expect(page.locator("#prediction b")).to_have_text("7")
    expect(page.locator("#banner")).to_be_empty()
    expect(page.locator("#layers h3")).to_have_count(3)

    choose_label(page, 2)
    page.click("#step")
    expect(page.locator("#prediction")).to_contain_text("The copy")
    server.stop()
    server.start(replace(get_digit_model(), classes=tuple("9876543210")))  # and the page is left untouched
    expect(page.locator("#banner")).to_have_text("The server was restarted, which undid the 1 step on the copy.")
    expect(page.locator("#prediction")).to_contain_text("It reads 2")
    assert page.locator(".name").all_text_contents() == list("9876543210")
    expect(page.get_by_role("radio").nth(7)).to_be_checked()


def test_a_response_that_arrives_after_clear_is_discarded(open_page):
    page, pending_routes = open_page(get_digit_model()), []
    page.route("**/image?*", lambda route: pending_routes.append(route))
    with page.expect_request("**/image?*"):
        draw_stroke(page, SEVEN)
    page.click("#clear")
    assert len(pending_routes) == 1  # the rest of the stroke is queued
    page.evaluate("new MutationObserver(() => (window.changed = true)).observe(prediction, { childList: true })")
    with page.expect_request("**/identity?*"):  # which only an idle page requests
        pending_routes[0].continue_()
    assert not page.evaluate("window.changed")


def test_a_tiff_is_shown_and_a_stroke_adds_to_it(open_page, tmp_path):
    page, photo = open_page(get_digit_model()), Image.new("RGB", (700, 700), (220, 215, 205))
    ImageDraw.Draw(photo).line([(470, 150), (320, 570)], (90, 90, 140), 14)
    photo.save(tmp_path / "one.tiff")
    page.set_input_files("#file", tmp_path / "one.tiff")
    expect(page.locator("#prediction b")).to_have_text("1")
    choose_label(page, 4)
    draw_stroke(page, [(80, 62), (186, 62)])  # alone, no 7
    expect(page.locator("#prediction b")).to_have_text("7")
    expect(page.get_by_role("radio").nth(4)).to_be_checked()
    assert read_canvas_pixels(page.locator("#pad"))[20, 20].tolist() == [220, 215, 205, 255]


@pytest.mark.slow
def test_a_bad_file_keeps_the_drawing_and_a_dropped_photo_replaces_it(open_page, tmp_path):
    page = open_page(get_digit_model())
    draw_stroke(page, SEVEN)
    expect(page.locator("#prediction b")).to_have_text("7")
    for size, message in [(10, "not an image"), (MAX_UPLOAD_BYTES + 1, "limit of 64 MB")]:
        with (tmp_path / f"{size}.png").open("wb") as file:
            file.truncate(size)
        page.set_input_files("#file", file.name)
        expect(page.locator("#banner")).to_contain_text(message)
        expect(page.locator("#prediction b")).to_have_text("7")

    photo = Image.new("RGB", (4000, 3000), (220, 215, 205))
    ImageDraw.Draw(photo).ellipse((1500, 700, 2500, 2200), outline=(30, 30, 60), width=70)
    photo.save(tmp_path / "zero.jpg")
    if is_chromium(page):
        devtools = page.context.new_cdp_session(page)
        data = {"items": [], "files": [str(tmp_path / "zero.jpg")], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 150, "y": 200, "data": data})
    else:  # WebDriver BiDi cannot drop a file
        page.set_input_files("#file", tmp_path / "zero.jpg")
    expect(page.locator("#prediction b")).to_have_text("0")
    with page.expect_request(re.compile(r"/pixels\?.*label=6")):
        choose_label(page, 6)
    expect(page.locator("#explanation")).to_contain_text("1 for “6”")


@pytest.mark.parametrize(("background", "level"), [("light", 255), pytest.param("dark", 0, marks=pytest.mark.slow)])
def test_the_models_transform_decides_the_background(open_page, tmp_path, background, level):
    transform = InputTransform(16, 16, scaling=PixelScale(full_range=True, background=background))
    page = open_page(create_untrained_model(Topology((256, 2)), transform=transform))
    expect(page.locator("#colours")).to_be_hidden()
    draw_stroke(page, [(140, 40), (140, 240)])
    choose_label(page, 0)
    image = read_input_tile(page, 16)
    assert image[0, 0, 0] == level and abs(image[8, 8, 0] - level) > 100

    image = Image.new("L", (64, 64), 255 - level)  # the opposite polarity
    ImageDraw.Draw(image).rectangle((8, 24, 56, 40), level)
    image.save(tmp_path / "bar.png")
    page.set_input_files("#file", tmp_path / "bar.png")
    expect(page.locator("#explanation")).to_contain_text("forward sweep")
    image = read_input_tile(page, 16)
    assert (image[0, 0, 0], image[8, 4, 0]) == (level, 255 - level)


def test_touch_input_draws_and_the_current_layer_stays_in_view(open_page):
    page = open_page(get_digit_model(), PHONE)
    if not is_chromium(page):
        pytest.skip("needs Chromium's protocol for touch strokes")
    devtools = page.context.new_cdp_session(page)
    for kind, (x, y) in zip(["touchStart", "touchMove", "touchMove"], to_page_coordinates(page, SEVEN), strict=True):
        devtools.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    devtools.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    expect(page.locator("#prediction b")).to_have_text("7")
    assert page.evaluate("[scrollY, document.documentElement.scrollWidth]") == [0, 360]

    page.emulate_media(reduced_motion="no-preference")
    page.clock.install()
    choose_label(page, 2)
    page.clock.fast_forward(60_000)
    for heading in ("BP1", "BP2", "Which pixels"):
        expect(page.locator("#explanation")).to_contain_text(heading)
        for part in ("#explanation", "#next", "figure.current canvas"):
            expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
        page.locator("figure.current canvas").tap()
        assert_tooltip_is_at_marker(page)
        page.tap("#next")


def test_every_control_works_from_the_keyboard(open_page):
    page = open_page(get_digit_model())

    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    press_keys(*["Tab"] * 3, *["ArrowUp"] * 5, "Space", *["ArrowDown"] * 11, "Space")
    expect(page.locator("#prediction b")).to_have_text("1")
    press_keys("Tab", "ArrowDown", "ArrowDown")
    expect(page.locator("#explanation")).to_contain_text("1 for “2”")
    press_keys("Tab", "Tab", "Enter")
    expect(page.locator("#explanation")).to_contain_text("BP2")
    press_keys(*["Tab"] * 7)  # to the output's activations, and its largest
    expect(page.locator("#tooltip b")).to_have_text("Class “1”")
    press_keys("ArrowDown")
    expect(page.locator("#tooltip")).to_have_text(re.compile("Class “2”z = .*a = .*δ = −"))
    assert_tooltip_is_at_marker(page)
    press_keys("Escape", *["Tab"] * 4, "Enter")
    expect(page.locator("#step-result")).to_contain_text("Step 1,")
    press_keys("Escape")
    expect(page.locator("#prediction")).to_have_text("Nothing to read yet.")


@pytest.mark.parametrize(
    "size",
    [
        (1366, 768),
        *(pytest.param(size, marks=pytest.mark.slow) for size in [(1366, 625), (1024, 600), (1920, 1080), (360, 660)]),
    ],
    ids=str,
)
def test_tab_brings_every_tile_into_view(open_page, size):
    page = open_page(create_untrained_model(QUADRANTS), {"viewport": dict(zip(("width", "height"), size, strict=True))})
    draw_stroke(page, SEVEN)
    choose_label(page, 2)
    page.click("#show-all")
    labels = page.locator("figure canvas").evaluate_all("tiles => tiles.map((tile) => tile.ariaLabel)")
    assert labels[-1] == "Layer 7, the output: gradients"
    get_visible_label = """() => {
        const { left, right, top, bottom } = document.activeElement.getBoundingClientRect();
        const points = [left + 6, right - 6].flatMap((x) => [top + 6, bottom - 6].map((y) => [x, y]));
        const isVisible = points.every((point) => document.elementFromPoint(...point) === document.activeElement);
        return isVisible && !tooltip.hidden && document.activeElement.ariaLabel;
    }"""
    for key, expected_labels in [("Tab", labels), ("Shift+Tab", labels[-2::-1])]:
        for label in expected_labels:
            page.keyboard.press(key)
            assert page.evaluate(get_visible_label) == label


def test_a_gradients_tooltip_has_the_product_of_bp4(open_page):
    page = open_page(create_untrained_model(Topology((784, 150, 10), hidden="sigmoid")))
    draw_stroke(page, SEVEN)
    choose_label(page, 2)
    page.click("#show-all")
    page.locator(".backward canvas").last.press("Tab")
    page.keyboard.press("ArrowLeft")
    unit, source = map(
        int, re.fullmatch(r"Weight to unit (\d+) from input (\d+)", page.inner_text("#tooltip b")).groups()
    )
    network = Network(Topology((784, 150, 10), hidden="sigmoid"), seed=0)
    network.cost(network(torch.tensor(read_input_tile(page)[None, ..., 0] / 255).float()), torch.tensor([2])).backward()
    assert parse_numbers(page.locator("#tooltip p")) == pytest.approx(
        [network.weights[1].grad[unit, source].item()], 6e-3
    )


def test_keys_in_the_rate_box_and_the_result_after_clear(open_page):
    page = open_page(get_digit_model())
    draw_stroke(page, SEVEN)
    choose_label(page, 2)
    page.locator("#eta").press_sequentially("0.001")
    page.press("#eta", "Escape")
    page.press("#eta", "Enter")
    expect(page.locator("#step-result")).to_contain_text("Step 1, η = 0.001. Cost")
    expect(page.locator("#prediction b")).to_have_text("7")
    page.click("#clear")
    expect(page.locator("#step-result")).to_have_text("The copy has taken 1 step.")
    draw_stroke(page, SEVEN[1:])
    choose_label(page, 2)
    expect(page.locator("#step-result")).to_have_text("The copy has taken 1 step.")


def test_saturation_is_shown_and_explained(open_page):
    model = create_untrained_model(Topology((784, 2)))
    model.network.weights[0].data *= 0
    model.network.biases[0].data = torch.tensor([17.5, -25])
    page = open_page(model)
    draw_stroke(page, SEVEN)
    choose_label(page, 1)
    expect(page.locator("#explanation")).to_contain_text(
        "“1” is saturated: it misses by 1.00, yet its δ is only 1.4e−11"
    )
    page.locator(".forward canvas").last.press("Tab")
    expect(page.locator("#tooltip")).to_have_text("Class “0”z = 17.5a = 1 − 2.5e−8δ = 2.5e−8")
    page.fill("#eta", "1")
    page.click("#step")
    expect(page.locator("#step-result")).to_contain_text("Learning has stalled. Output “1” is saturated")


def test_a_suspended_or_stopped_server_is_reported_in_view_on_a_phone(open_page, server):
    page = open_page(get_digit_model(), PHONE)
    draw_stroke(page, SEVEN)
    choose_label(page, 2)
    server.is_responsive.clear()
    page.click("#step")
    expect(page.locator("#banner")).to_contain_text("does not answer: it is busy or suspended")
    expect(page.locator("#pad")).not_to_be_in_viewport()
    expect(page.locator("#banner")).to_be_in_viewport(ratio=0.99)
    server.is_responsive.set()
    expect(page.locator("#step-result")).to_contain_text("Step 1,")
    expect(page.locator("#banner")).to_be_empty()
    server.stop()
    expect(page.locator("#banner")).to_contain_text("when mnist-bp draw runs again")
    expect(page.locator("#banner")).to_be_in_viewport(ratio=0.99)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["module", "ensemble", "one output", "regression", "autoencoder"])
def test_every_kind_of_model_is_shown_and_takes_a_step(open_page, kind):
    regression = replace(MNIST_STYLE, task="regression", target_scaler=TargetScaler((5.0,), (2.0,), ("angle",)))
    model, expected_text = {
        "module": (Model(Residual(), tuple("abc"), InputTransform(6, 6)), "z2 = BatchNorm2d(…)a2 = ReLU(z2)"),
        "ensemble": (Model(Ensemble([get_digit_model().network] * 2), tuple("0123456789"), MNIST_STYLE), "δ2 = δ3/N"),
        "one output": (create_untrained_model(Topology((784, 1)), "ab"), "The target y is 1 for “b”, which"),
        "regression": (Model(Network(Topology((784, 1), output="linear")), (), regression), "y is your value"),
        "autoencoder": (
            Model(Network(Topology((784, 8, 784))), (), replace(MNIST_STYLE, task="autoencoder")),
            "y is the input x",
        ),
    }[kind]
    page = open_page(model)
    draw_stroke(page, SEVEN)
    if model.classes:
        choose_label(page, 1)
    elif kind == "regression":
        page.get_by_label("angle").fill("30")
    expect(page.locator("#explanation")).to_contain_text("BP1")
    expect(page.locator("main")).to_contain_text(expected_text)
    page.click("#step")
    expect(page.locator("#step-result")).to_contain_text("Step 1,")
    expect(page.locator("#prediction")).to_contain_text("The copy")
    for _ in range(page.locator("#layers h3").count()):
        page.click("#next")
        expect(page.locator("body")).not_to_contain_text(re.compile("NaN|undefined|false|null"))


LETTERS = ["MW", *string.ascii_uppercase[1:]]
LONG_NAMES = ["triangle rectangle", "triangle équilatéral", *(f"quadrilatère convexe numéro {k}" for k in range(24))]


@pytest.mark.parametrize(
    ("classes", "screen"),
    [
        pytest.param(LONG_NAMES, LAPTOP, id="long names"),
        pytest.param(LONG_NAMES, PHONE, id="long names on a phone", marks=pytest.mark.slow),
        pytest.param(LETTERS, LAPTOP, id="letters", marks=pytest.mark.slow),
    ],
)
def test_class_names_are_not_truncated_and_the_prediction_is_in_view(open_page, classes, screen):
    model = create_untrained_model(Topology((784, 26), output="softmax"), classes)
    model.network.biases[0].data[-1] = 9
    page = open_page(model, screen)
    page.evaluate("""() => {
        window.drawnTexts = new Set();
        CanvasRenderingContext2D.prototype.fillText = (text) => drawnTexts.add(text);
    }""")
    draw_stroke(page, SEVEN)
    expect(page.locator("#prediction b")).to_have_text(classes[-1])
    expect(page.locator("#prediction")).to_be_in_viewport(ratio=0.99)
    if screen is PHONE:  # where the pad and the prediction fill the first screen
        page.evaluate("scrollBy(0, 300)")
    expect(page.locator(".predicted .name")).to_have_text(classes[-1])
    expect(page.locator(".predicted .name")).to_be_in_viewport(ratio=0.99)
    assert page.locator(".name").evaluate_all("names => names.every((name) => name.scrollWidth <= name.clientWidth)")
    # In a tile a class is its whole name, or else the number beside its name in the list.
    tags = classes if classes is LETTERS else page.locator(".tag").all_text_contents()
    assert page.evaluate("[...drawnTexts]") == tags and len(set(tags)) == 26


def test_a_vanishing_error_shows_in_the_chart_and_in_the_tiles(open_page):
    page = open_page(create_untrained_model(Topology((784, *[12] * 6, 10), hidden="sigmoid")))
    draw_stroke(page, SEVEN)
    choose_label(page, 2)
    norms = np.array(parse_numbers(page.locator(".backward figcaption")))
    ratio_text = re.match(r"([\d,]+) times smaller in layer 1", page.inner_text("#norm-ratio"))[1].replace(",", "")
    assert int(ratio_text) == pytest.approx(norms[-1] / norms[0], rel=0.1) and int(ratio_text) > 1000
    heights = np.array(page.locator("#bars i").evaluate_all("bars => bars.map((bar) => bar.offsetHeight)"))
    assert np.corrcoef(heights, np.log(norms))[0, 1] > 0.99
    first, last = (read_canvas_pixels(page.locator(".backward canvas").nth(k))[..., :3].max() for k in (1, 6))
    assert first < 0.7 * last
    page.locator("#bars li").nth(1).click()
    expect(page.locator("#explanation")).to_contain_text("back to layer 2")


def test_each_quadrant_is_shown_at_the_layer_that_it_feeds(open_page):
    page = open_page(create_untrained_model(QUADRANTS))
    expect(page.locator("#layers")).to_contain_text("z4 = W4[x4; a3]")
    corners = {"top-left": (60, 100), "bottom-left": (180, 100), "bottom-right": (180, 220), "top-right": (60, 220)}
    expect(page.locator(".external")).to_have_count(4)
    for k, name in enumerate(corners, 1):
        heading = page.locator("#layers h3").nth(k)
        expect(heading).to_contain_text(f"x{k}: {name} quadrant")
        alpha = read_canvas_pixels(heading.locator("canvas"))[..., 3]
        assert [corner for corner, position in corners.items() if alpha[position] == 255] == [name]


def test_a_convolutional_colour_model_shows_its_maps(open_page, gain):
    topology = Topology((768, "conv8x5", "pool2", "norm", "conv16x3", "pool2", "gain", 32, 10), hidden="silu")
    model = create_untrained_model(topology, transform=InputTransform(16, 16, channels=3))
    page = open_page(model)
    page.fill("#foreground", "#ff0000")
    page.fill("#background", "#000080")
    draw_stroke(page, [(131, 40), (131, 240)])
    choose_label(page, 2)
    image = read_input_tile(page, 16)
    assert image[0, 0].tolist() == [0, 0, 128] and image[8, 7, 0] > 200
    for text in [
        "8 maps of 12 × 12",
        "δ1 = unpool(δ2)",
        "a3 = silu(z3)",
        "δ2 = γδ3/σ",
        "δ5 = backward(δ6)",
        "∂C/∂gain",
    ]:
        expect(page.locator("#layers")).to_contain_text(text)
    expect(page.locator(".gradient figcaption", has_text="‖")).to_have_count(6)

    page.locator(".forward canvas").nth(1).hover(position={"x": 70, "y": 50})
    position = re.fullmatch(r"Map (\d), row (\d+), column (\d+)", page.inner_text("#tooltip b")).groups()
    number, row, column = map(int, position)
    z = model.network.weights[0][number].detach().numpy() @ image[row : row + 5, column : column + 5].ravel() / 255
    assert number > 0 and parse_numbers(page.locator("#tooltip p"))[0] == pytest.approx(z, rel=6e-3)
    for text in ("along the weights", "along the weights", "written for that layer", "largest value", "the filters"):
        page.click("#next")
        expect(page.locator("#explanation")).to_contain_text(text)


class Quartic(Quadratic):
    def terms(self, f, z, y):
        return (f(z) - y) ** 4 / 4

    def gradient(self, a, y):
        return torch.pow(a - y, 3)


def test_bp1_formula_follows_the_model(open_page, server, monkeypatch):
    monkeypatch.setitem(COSTS, "quartic", Quartic())
    page = open_page(create_untrained_model(Topology((784, 2))))
    draw_stroke(page, SEVEN)
    choose_label(page, 1)
    for output, cost, formula, text in [
        ("sigmoid", "quartic", "∇ₐC ⊙ f′(z1)", "the cost’s own gradient"),
        ("softmax", "quadratic", "JT(a1 − y)", "softmax’s Jacobian"),
        ("linear", "quadratic", "a1 − y", "A linear output’s slope is 1"),
        ("sigmoid", "cross-entropy", "a1 − y", "cancels"),
    ]:
        server.stop()
        server.start(create_untrained_model(Topology((784, 2), output=output, cost=cost)))
        draw_stroke(page, [(90, 90)])
        expect(page.locator("#explanation")).to_contain_text(text)
        expect(page.locator(".backward .equations").last).to_have_text(f"BP1δ1 = {formula}")


def test_a_residual_block_shows_both_paths_of_the_error(open_page):
    topology = Topology((81, "conv4x3", "res4x3", "globalavgpool", 3))
    page = open_page(create_untrained_model(topology, tuple("abc"), InputTransform(9, 9)))
    draw_stroke(page, SEVEN)
    choose_label(page, 1)
    page.click("#show-all")
    equations = page.locator(".equations")
    expect(equations.filter(has_text="z6 = z5 + the input of layer 2")).to_have_count(1)
    expect(equations.filter(has_text="δ1 = (Σ (W2)Tδ2 + δ6) ⊙ f′(z1)")).to_have_count(1)
    expect(equations.filter(has_text="z7 = map mean(a6)")).to_have_count(1)


@pytest.mark.parametrize(
    ("topology", "size"),
    [
        pytest.param(Topology((48, 2), cost="cross-entropy"), (6, 8), id="no hidden layer"),
        pytest.param(Topology((4096, 2048, 100), output="softmax"), (64, 64), id="wide", marks=pytest.mark.slow),
        pytest.param(QUADRANTS, (28, 28), id="quadrants", marks=pytest.mark.slow),
        pytest.param(
            Topology((81, "avgpool2s1", "conv40x3s2p1", "layernorm", "conv3x4", 4, "norm", 3), hidden="leaky-relu"),
            (9, 9),
            id="odd stack",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_any_network_is_shown_and_class_names_stay_text(open_page, topology, size):
    classes = tuple(f"<img src=x onerror=alert({k})>^{{2}}" for k in range(topology.layers[-1]))
    page = open_page(create_untrained_model(topology, classes, InputTransform(*size)))
    draw_stroke(page, SEVEN)
    choose_label(page, len(classes) - 1)
    expect(page.locator("#explanation")).to_contain_text(classes[-1])
    assert page.locator(".name").all_text_contents() == list(classes)
    assert page.locator("#prediction b").text_content() in classes
    page.click("#step")
    expect(page.locator("#step-result")).to_contain_text("<img")
    expect(page.locator("img")).to_have_count(0)
    for _ in topology.layers:
        page.click("#next")
        expect(page.locator("main")).not_to_contain_text(re.compile("NaN|undefined|false|null"))
    expect(page.locator(".backward figcaption", has_text="‖")).to_have_count(len(topology.layers) - 1)
