import numpy as np

from tests.fitting.reference import fit, frame


def test_it_names_the_covariance_the_dropped_rows_and_each_estimate():
    data = frame(400).assign(firm=np.arange(400) % 40)
    data.loc[0, "x"] = np.nan
    model = fit("y ~ x + g", data, family="poisson", cov="HC1", cluster="firm")
    text = str(model.summary())
    for part in ("HC1, clustered by firm (40 clusters)", "399; 1 dropped", "t value"):
        assert part in text
    assert f"{model.coef['g[T.c]']:.5g}" in text


def test_only_classical_errors_are_told_of_overdispersion():
    data = frame(400).assign(y=lambda d: 5 * d.y)
    assert "Pearson" in fit("y ~ x", data, family="poisson").summary()
    assert "Pearson" not in fit("y ~ x", data, family="poisson", cov="HC0").summary()
    assert "Pearson" not in fit("y ~ x", data, family="quasipoisson").summary()


def test_levels_stay_text_in_a_notebook():
    data = frame(50).replace({"g": {"b": "b<i>"}})
    assert "b&lt;i&gt;" in fit("y ~ g", data).summary()._repr_html_()


def test_a_binomial_model_of_text_names_the_class_that_it_models():
    data = frame(200).assign(kept=lambda d: d.y.gt(1).map({True: "stay", False: "go"}))
    summary = fit("kept ~ x", data, family="binomial").summary()
    assert "the probability of 'stay', against 'go'" in summary
