import numpy as np
import pandas as pd
import pytest
from scipy import stats

import workbench as wb
from benchmarks.intervals import simulate
from workbench.sweep.scores.uncertainty import estimate, holm

SCORES = np.random.default_rng(0).normal([[0], [0.3], [0.6]], 1, (3, 20))


def cells_of(scores, **more):
    return [
        {"row": row, "budget": budget, "scores": {"gain": value}, **more}
        for budget, values in enumerate(scores, 1)
        for row, value in enumerate(values)
    ]


@pytest.mark.parametrize("design", [(200, 1, 0.5, True), (30, 10, 0.7, True), (60, 10, 0.7, False)])
def test_intervals_cover_the_truth_and_the_test_keeps_its_size(design):
    covered, rejected = simulate(*design, trials=1500)
    assert 0.93 <= covered <= 0.97 and 0.035 <= rejected <= 0.065


def test_intervals_of_f1_cover_the_truth():
    rng, covered, clusters = np.random.default_rng(0), 0, np.repeat(np.arange(60), 6)
    for _ in range(1500):
        truth = rng.random(360) < 0.5
        said = truth == (rng.random(360) < rng.beta(3.2, 0.8, 60)[clusters])  # so the true F1 is 0.8
        _, low, high = estimate(np.stack([2.0 * said * truth, 1.0 * said + truth], axis=1), clusters)
        covered += low <= 0.8 <= high
    assert 0.93 <= covered / 1500 <= 0.97


def test_independent_rows_give_students_interval_and_paired_test(made_up):
    cells = cells_of(SCORES)
    cells[20] = {"row": 0, "budget": 2, "error": "It broke."}
    run = made_up(cells)
    first = run.summary().iloc[0]
    assert (first.gain_low, first.gain_high) == pytest.approx(
        stats.ttest_1samp(SCORES[0], 0).confidence_interval()
    )
    tests = [stats.ttest_rel(SCORES[1, 1:], SCORES[0, 1:]), stats.ttest_rel(SCORES[2], SCORES[0])]
    found = run.compare("max_pixels")
    assert found[["max_pixels", "baseline", "pairs", "dropped"]].to_numpy().tolist() == [
        [2, 1, 19, 1],
        [3, 1, 20, 0],
    ]
    for row, test in zip(found.itertuples(), tests):
        assert (row.low, row.high, row.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
    assert found["p_holm"].min() == pytest.approx(2 * found["p"].min())
    assert holm([0.04, np.nan, 0.01, 0.03]) == pytest.approx([0.06, np.nan, 0.03, 0.06], nan_ok=True)


def test_asking_a_picture_again_narrows_nothing(made_up):
    once = cells_of(SCORES)
    thrice = [c | {"row": c["row"] + 20 * n, "picture": c["row"]} for c in once for n in range(3)]
    for table, columns in (
        (lambda run: run.summary(), ["gain_low", "gain_high"]),
        (lambda run: run.compare("max_pixels"), ["low", "high", "p"]),
    ):
        pd.testing.assert_frame_equal(table(made_up(once))[columns], table(made_up(thrice))[columns])


def test_answers_that_all_agree_prove_little(made_up):
    run = made_up(cells_of([[0] * 4, [1] * 4, [0] * 4]))
    assert 0.2 < run.summary()["gain_low"][1] < 0.6 and run.summary()["gain_high"][1] == 1
    assert list(run.compare("max_pixels")["p"]) == [stats.binomtest(4, 4).pvalue, 1]
    alone = made_up(cells_of([[0], [1]]))
    assert alone.summary()["gain_low"].isna().all() and alone.compare("max_pixels")["p"].isna().all()


def test_joined_runs_are_paired_only_where_they_ask_the_same(made_up):
    first, second = made_up(cells_of(SCORES[:1])), made_up(cells_of(SCORES[1:2], budget=9))
    for axis in "model", "max_pixels":
        assert first.join(second).compare(axis)["p"][0] == pytest.approx(stats.ttest_rel(*SCORES[:2]).pvalue)
    with pytest.raises(wb.InputError, match="same row, pictures"):
        first.join(made_up(cells_of(SCORES[:1], picture="other"))).compare("model")


def test_masks_and_worst_give_sweeps(made_up):
    run = made_up([*cells_of(SCORES), {"row": 20, "error": "It broke."}])
    low = run[run.df.sort_values("gain")["gain"] < 0]
    assert list(low.df["gain"]) == list(SCORES[SCORES < 0]) and "picked from 61" in low.notes[0]
    assert [cell.scores["gain"] for cell in low.worst(5)] == sorted(SCORES.flat)[:5]
    assert len(run.worst(99)) == 60 and len(low.join(run.worst(2))) == len(low) + 2
    doubled = low.evaluate({"twice": lambda cell: 2 * cell.scores["gain"]})
    assert list(doubled.df["twice"]) == list(2 * low.df["gain"]) and "twice" not in low[0].scores
    none = run[run.df["gain"] > 99]
    assert len(none) == len(none.worst()) == len(none.summary()) == 0 and "0 cells" in none._repr_html_()
    for mask in [True], low.df["gain"] < 0, run.df["gain"], list(range(61)):
        with pytest.raises(wb.InputError, match="True or False for each of these 61"):
            run[mask]
