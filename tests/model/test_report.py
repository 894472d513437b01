"""The report's text and pictures, and the numbers behind the effect plots."""

import base64
import re
import xml.etree.ElementTree as ET

import numpy as np
import pandas as pd
import pytest

import fastglm

ODD = "<u id=stray>$\\bad{$ & 日本\x01"


@pytest.fixture
def d():
    rng, n = np.random.default_rng(0), 900
    d = pd.DataFrame({"x": rng.uniform(1, 3, n), "g": rng.choice(["a", "b", ODD], n)})
    d["y"], d["k"] = rng.poisson(d.x), rng.integers(3, size=n)
    return d.assign(pure=d.y * (d.g != "a"), twice=2 * d.x)


@pytest.mark.filterwarnings("error", "ignore::fastglm.FitWarning")
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("pure ~ x + twice + g", {"family": "poisson"}),
        ("y ~ bs(x, df=4) + g", {"penalty": fastglm.Lasso(0.01)}),
        ("y ~ x * g | k", {}),
        ("g ~ x + k", {"family": "multinomial"}),
    ],
)
def test_text_stays_text_in_one_file(d, tmp_path, formula, options):
    model = fastglm.fit(formula, d, **options)
    model.report(d, tmp_path / "r.html", by=["g"])
    page = (tmp_path / "r.html").read_text("utf-8")
    assert "&lt;u id=stray&gt;" in page and "<u id" not in page
    assert ("Warning:" in page) == bool(model.warnings)
    sources = re.findall(r'src="([^"]*)"', page)
    assert len(sources) >= 4 and all(s.startswith("data:") for s in sources)
    svg = ET.fromstring(base64.b64decode(sources[-1].split(",")[1]))
    assert ODD[:-1] in "".join(svg.itertext())


def test_a_curve_sums_the_terms_of_its_column(d):
    model = fastglm.fit("y ~ x + log(x) + g", d, family="poisson")
    axis, bars = model.plot_effects(d)["x"].axes
    x, drawn = axis.lines[-1].get_data()
    ratio = model.predict(pd.DataFrame({"x": x, "g": "a"})) / drawn
    np.testing.assert_allclose(ratio, ratio[0])
    assert np.interp(d.x.median(), x, drawn) == pytest.approx(1, abs=0.01)
    assert bars.patches[0].get_data().values.sum() == pytest.approx(len(d), rel=0.01)


def test_without_data_factors_and_splines_are_drawn(d):
    model = fastglm.fit("y ~ bs(x, df=4) + k + g", d, family="poisson")
    figures, truth = model.plot_effects(), model.relativities()
    assert list(figures) == ["x", "g"]
    axis = figures["g"].axes[0]
    np.testing.assert_allclose(axis.lines[-1].get_xdata(), truth.relativity)
    ends = np.array(axis.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(ends, truth[["lower", "upper"]])


def test_an_interaction_is_drawn_with_its_main_effects_and_they_never_alone(d):
    d["z"] = np.random.default_rng(1).normal(size=len(d))
    model = fastglm.fit("y ~ cr(x, df=3) * C(k) + g", d, family="poisson")
    figures = model.plot_effects(d)
    assert list(figures) == ["g", "x:C(k)"]
    ratios = [
        model.predict(pd.DataFrame({"x": line.get_xdata(), "k": k, "g": "a"}))
        / line.get_ydata()
        for k, line in enumerate(figures["x:C(k)"].axes[0].lines[1:])
    ]
    np.testing.assert_allclose(ratios, np.full((3, 161), ratios[0][0]))
    surface = fastglm.fit("y ~ cr(x, df=3) * cr(z, df=3)", d, family="poisson")
    assert list(surface.plot_effects(d)) == list(surface.plot_effects()) == ["x:z"]


def test_the_report_has_its_title_data_and_filter(d, tmp_path):
    d.to_parquet(tmp_path / "rows.parquet")
    data = fastglm.dataset(tmp_path / "rows.parquet", where="x < 2.5")
    model = fastglm.fit("y ~ x + (1 | k)", data, family="poisson")
    model.report(data, tmp_path / "r.html", by=[("k", "g")], title="A <b> test")
    page = (tmp_path / "r.html").read_text("utf-8")
    for text in ("<h1>A &lt;b&gt; test", "rows.parquet", "x &lt; 2.5", "Table by k:g"):
        assert text in page
