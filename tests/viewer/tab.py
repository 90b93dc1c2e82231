"""The page, as a user works it: in TensorBoard, in a report or in a notebook."""

import numpy as np
from playwright.sync_api import expect

from tests.viewer.browser import PATIENCE_SECONDS

expect.set_options(timeout=1000 * PATIENCE_SECONDS)
DESKTOP = {"width": 1440, "height": 900}


class Tab:
    def __init__(self, browser, **options):
        self.context = browser.new_context(viewport=DESKTOP, **options)
        self.context.set_default_timeout(1000 * PATIENCE_SECONDS)
        self.page = self.context.new_page()
        self.frame = self.page.main_frame
        self.errors, self.requests = [], []
        self.page.on("pageerror", lambda error: self.errors.append(error.stack))
        self.page.on("console", self._hear)
        self.page.on("dialog", lambda dialog: self.errors.append(dialog.dismiss() or "a dialog"))
        self.page.on("request", lambda request: self.requests.append(request.url))

    @classmethod
    def in_tensorboard(cls, browser, root):
        tab = cls(browser)
        tab.page.goto(f"{root}#layerboard")
        return tab.enter_frame()

    @classmethod
    def offline(cls, browser, path, **options):
        tab = cls(browser, offline=True, **options)
        tab.page.goto(path.as_uri())
        return tab

    def _hear(self, said):
        if said.type == "error":
            self.errors.append(f"{said.text} ({said.location['url'][:200]})")

    def enter_frame(self):
        self.frame = self.page.wait_for_selector("iframe").content_frame()
        return self.settle()

    def close(self):
        self.context.close()

    def check_console(self):
        errors, self.errors[:] = list(self.errors), []
        assert not errors, errors
        assert self.find(".trouble").is_hidden(), self.find(".trouble").inner_text()

    def settle(self):
        self.frame.wait_for_selector('.page[aria-busy="false"]')
        return self

    def reset(self):
        if self.page.viewport_size != DESKTOP:
            self.resize(**DESKTOP)
        return self.go("#layerboard&lb.runs=")

    def go(self, address):
        """Change the part of the address from `#` on, as by pasting a link."""
        self.page.evaluate(
            """(hash) => location.hash === hash || new Promise((resolve) => {
              addEventListener("hashchange", () => resolve(), { once: true });
              location.hash = hash;
            })""",
            address,
        )
        return self.settle()

    def reload(self):
        is_framed = self.frame != self.page.main_frame
        self.page.reload()
        return self.enter_frame() if is_framed else self.settle()

    def resize(self, width, height=900):
        self.page.set_viewport_size({"width": width, "height": height})
        self.frame.wait_for_function("width => innerWidth === width", arg=width)
        for _ in range(2):  # the new size is observed after the first frame
            self.frame.evaluate("new Promise(requestAnimationFrame)")
        return self.settle()

    def find(self, selector, text=None):
        return self.frame.locator(selector, has_text=text)

    def texts(self, selector):
        return self.find(selector).all_text_contents()

    def open(self, run):
        self.frame.get_by_label("Run", exact=True).select_option(run)
        return self.settle()

    def compare(self, run):
        self.frame.get_by_label("Compare with").select_option(run)
        return self.settle()

    def click(self, selector, text=None):
        self.find(selector, text).first.click()
        return self.settle()

    def measure(self, title):
        return self.click(".segments button", title)

    def more(self, title):
        self.frame.get_by_label("More measures").select_option(label=title)
        return self.settle()

    def press(self, key):
        self.page.keyboard.press(key)
        return self.settle()

    def filter(self, text):
        self.frame.get_by_label("Filter layers").fill(text)
        return self.settle()

    def point_at(self, row, column):
        """Move the pointer to the middle of a cell of the first map."""
        rows, columns = self.map().shape
        box = self.find(".cells").first.bounding_box()
        x = box["x"] + box["width"] * (column + 0.5) / columns
        y = box["y"] + box["height"] * (row + 0.5) / rows
        self.page.mouse.move(x, y)
        return x, y

    def click_cell(self, row, column):
        self.page.mouse.click(*self.point_at(row, column))
        return self.settle()

    def scroll_to_tensor(self, number):
        """A tensor is drawn only once it is in view."""
        figure = self.find(".tensor").nth(number)
        figure.scroll_into_view_if_needed()
        self.frame.evaluate("new Promise(requestAnimationFrame)")  # scroll events come before it
        expect(figure.locator(".histogram .point").first).to_be_attached()

    def traces(self, selector, number=0):
        """What a chart was given to draw."""
        return self.find(selector).nth(number).evaluate("chart => chart.data")

    def range(self, selector, axis, number=0):
        chart = self.find(selector).nth(number)
        return chart.evaluate(f"chart => chart.layout.{axis}axis.range")

    def map(self, number=0):
        """The heat map's cells: logarithms for a size, and NaN where there is no colour."""
        return np.array(self.traces(".heat-map", number)[0]["z"], float)

    def evaluate(self, module, function, *arguments):
        """Call `function(module, ...arguments)` on one of the front end's modules."""
        script = f"async (given) => ({function})(await import('./static/{module}.js'), ...given)"
        return self.frame.evaluate(script, list(arguments))

    @property
    def address(self):
        return self.page.evaluate("location.hash")

    @property
    def labels(self):
        return self.texts(".label .name")

    @property
    def choice(self):
        """The measure, layer and step on show."""
        parts = (
            '.segments [aria-pressed="true"], .menu.pressed .name',
            ".details h2",
            ".stepper output",
        )
        return tuple(self.find(part).text_content() for part in parts)
