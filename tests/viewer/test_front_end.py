"""The front end's own arithmetic, run in the browser."""

import math

import pytest

pytestmark = pytest.mark.one_browser

FOLD = """({ fold }, names, pinned) =>
  fold(names, { toggled: new Map(), pinned: new Set(pinned) }).rows.map((row) => row.label)"""


def test_a_shallow_model_is_not_folded(tab):
    names = ["encoder.0.a", "encoder.0.b", "encoder.0", "encoder.1.a", "head"]
    assert tab.evaluate("folding", FOLD, names, []) == names


def test_keras_style_names_fold_too(tab):
    names = [f"conv{a}_block{b}_{c}" for a in range(5) for b in range(6) for c in ("conv", "bn")]
    expected = [f"conv{a}_block{b}" for a in range(5) for b in range(6)]
    assert tab.evaluate("folding", FOLD, names, []) == expected


def test_a_long_flat_list_folds_into_stretches(tab):
    labels = tab.evaluate("folding", FOLD, [f"dense_{at}" for at in range(1000)], ["dense_30"])
    assert labels[:3] == ["dense_0 … dense_24", "dense_25", "dense_26"]
    assert len(labels) == 39 + 25


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("seed=3", ["seed=3", "data/seed=3", "lr=0.1_seed=3"]),
        ("data_seed=3", ["data_seed=3", "lr=0.1_data_seed=3"]),
        ("*seed=30", ["seed=30", "reseed=30"]),
    ],
)
def test_a_filter_by_a_setting_matches_its_whole_name(tab, text, kept):
    texts = ["seed=3", "data/seed=3", "data_seed=3", "seed=30", "reseed=3", "reseed=30"]
    texts += ["lr=0.1_seed=3", "lr=0.1_data_seed=3"]
    function = "(m, text, texts) => texts.filter((each) => m.matcher(text)(each))"
    assert tab.evaluate("matching", function, text, texts) == kept


def test_merging_keeps_the_order_of_both_models(tab):
    merged = tab.evaluate("folding", "(m, ...lists) => m.merged(lists)", list("acd"), list("zabde"))
    assert "".join(merged) == "zabcde"


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([1, 3, 0.2, math.nan], 3),
        ([1, 3, 1e-9, 2], 1e-9),
        ([1, 1e9, 0, 2], 0),
        ([0, 1e9, 2, math.inf], math.inf),
    ],
)
def test_a_cell_of_many_layers_and_samples_shows_the_most_extreme(tab, values, shown):
    function = """({ Cells }, values) => {
      const map = { layers: ["a", "b"], steps: [0, 100], values };
      return new Cells(map, [map], { kind: "size", typical: 1 }, 0, 1, 1).at(0, 0).value;
    }"""
    assert tab.evaluate("cells", function, values) == shown


def test_steps_between_and_beyond_the_samples_have_a_place(tab):
    function = """({ StepAxis }) => {
      const axis = new StepAxis([10, 20, 100]);
      const places = [0, 15, 40, 150].map((step) => axis.position(step, 0, 200));
      return [places, [-5, 70, 1e9, null].map((step) => axis.nearest(step))];
    }"""
    assert tab.evaluate("steps", function) == [[-0.5, 0.5, 1.25, 2.25], [0, 2, 2, 2]]


@pytest.mark.parametrize(
    "values",
    [[0, 3], [5], [-2, -1, 3], [math.nan, 2], [1, 1 + 1e-15], [1e-300, 2e-300], [1e300]],
)
def test_any_curve_gets_a_scale_that_holds_it(tab, values):
    function = """({ curveScale }, values) => {
      const { low, high, side, layout } = curveScale([values]);
      return [high - low, values.filter(Number.isFinite).map(side), layout.ticktext];
    }"""
    span, sides, ticks = tab.evaluate("scales", function, values)
    assert 0 < span < math.inf
    assert not any(sides)
    assert len(set(ticks)) == len(ticks) >= 2


@pytest.mark.parametrize(("values", "ticks"), [([], []), ([math.nan, math.inf], []), ([0], ["0"])])
def test_a_curve_with_no_size_gets_no_invented_axis(tab, values, ticks):
    function = "(m, v) => [m.curveScale([v]), m.linearScale(v, v, v)].map((s) => s.layout.ticktext)"
    assert tab.evaluate("scales", function, values) == [ticks, ticks]


@pytest.mark.parametrize(
    ("pixels", "labels"),
    [(200, ["-5e-4", "0", "5e-4"]), (50, ["-5e-4", "5e-4"]), (25, ["-5e-4"])],
)
def test_labels_are_left_out_until_they_fit(tab, pixels, labels):
    axis = {"range": [-6, 6], "tickvals": [-5, 0, 5], "ticktext": ["-5e-4", "0", "5e-4"]}
    function = "(m, ...given) => m.fittedAcross(...given, [20, 20], '11px sans-serif').ticktext"
    assert tab.evaluate("ticks", function, axis, pixels) == labels


@pytest.mark.parametrize(
    ("values", "sides"),
    [
        ([2.3, 950, 4e11, 7e30, math.nan], [0, 0, 0, 0]),
        ([2.3, 2.1, 1.9, 1e9, 2e9, 3e9, 4e9], [0] * 7),
        ([2.3, 2.1, 1e9, 1.9, 1.8], [0, 0, 1, 0, 0]),
    ],
)
def test_a_spike_is_left_off_the_chart_but_a_run_that_diverged_is_not(tab, values, sides):
    function = "(m, values) => values.filter(Number.isFinite).map(m.curveScale([values]).side)"
    assert tab.evaluate("scales", function, values) == sides


@pytest.mark.parametrize(
    ("mean", "std", "text"),
    [
        (1.0143, 0.0175, "1.014 ± 0.018"),
        (0.00462, 0.1, "0.0046 ± 0.1"),
        (1.04, 0, "1.04 ± 0"),
        (0, 0, "0 ± 0"),
    ],
)
def test_a_mean_is_given_as_finely_as_its_deviation(tab, mean, std, text):
    assert tab.evaluate("format", "(m, ...numbers) => m.spread(...numbers)", mean, std) == text


def test_long_step_labels_get_more_room(tab):
    function = "({ StepAxis }, steps) => new StepAxis(steps).layout(450).ticktext.length"
    counts = [tab.evaluate("steps", function, [*range(at, at + 10)]) for at in (0, 12_345_671)]
    assert counts[0] == 10
    assert 3 <= counts[1] <= 5
