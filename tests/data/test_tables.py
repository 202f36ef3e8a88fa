"""Data as users hold it gives the same result as clean data."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from common import STUMP, regression, squared, table
from numpy.testing import assert_allclose, assert_array_equal

import jaxboost as jb
from jaxboost.data.binning import find_edges
from jaxboost.data.counting import count_values, merge_counts
from jaxboost.data.schema import Schema
from jaxboost.data.tables import as_table


def encoded(X):
    X = as_table(X)
    return Schema.of(X).learn_levels(X).encode(X)[:, 0]


@pytest.fixture(scope="module")
def town():
    rng = np.random.default_rng(0)
    names = np.array(["ash", "birch", "cedar", "elm", None], object)
    code, size = rng.integers(0, 5, 300), rng.normal(size=300)
    frame = pd.DataFrame({"street": names[code], "size": size, "sold": rng.random(300) < 0.5})
    model = jb.fit(squared, frame, size + np.array([0, 4, 1, 7, 3])[code], n_estimators=30)
    return frame, model, model.predict(frame)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda frame: frame[["sold", "size", "street"]].assign(extra="x"),
        lambda frame: frame.astype(
            {"street": pd.CategoricalDtype(["elm", "oak", "cedar", "birch", "ash"])}
        ),
        lambda frame: frame.astype({"street": object, "size": object}),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.set_index(np.arange(300)[::-1] // 2),
        lambda frame: frame.to_numpy(),
        lambda frame: pl.from_pandas(frame),
        lambda frame: pl.from_pandas(frame).cast({"street": pl.Categorical}),
        lambda frame: pl.from_pandas(frame).cast(
            {"street": pl.Enum(["elm", "ash", "cedar", "birch"])}
        ),
    ],
)
def test_the_same_table_in_another_form_predicts_the_same(town, rewrite):
    frame, model, expected = town
    assert_array_equal(model.predict(rewrite(frame)), expected)


def test_an_unseen_category_goes_where_missing_does(town):
    frame, model, _ = town
    for missing in (None, np.nan):
        assert_array_equal(
            model.predict(frame.assign(street="oak")), model.predict(frame.assign(street=missing))
        )


def test_a_missing_or_unreadable_column_is_named(town):
    frame, model, _ = town
    for bad in (
        frame.drop(columns="size"),
        frame.assign(size="large"),
        frame.assign(size=pd.Timestamp(0)),
    ):
        with pytest.raises(ValueError, match="'size'"):
            model.predict(bad)
    with pytest.raises(ValueError, match="2 columns"):
        model.predict(np.zeros((1, 2)))


def test_no_rows_predict_nothing(town):
    frame, model, _ = town
    assert model.predict(frame[:0]).shape == (0,)


def test_integer_labels_match_as_floats_and_as_text():
    schema = Schema.of(
        trained := as_table(pd.DataFrame({"zip": [10, 2, 7]})), ["zip"]
    ).learn_levels(trained)
    for column in ([2.0, np.nan, 10.0], ["2", None, "10"], pd.array([2, None, 10], "Int64")):
        assert_array_equal(
            schema.encode(as_table(pd.DataFrame({"zip": column})))[:, 0], [1, np.nan, 0]
        )


def test_times_are_the_same_in_every_unit_zone_and_library():
    times = pd.Series(pd.to_datetime(["2024-03-01", None, "1960-01-01"]))
    expected = [1709251200e6, np.nan, -315619200e6]
    zoned = times.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")
    for column in (
        times.astype("M8[s]"),
        times.astype("M8[ns]"),
        zoned,
        times.astype("timestamp[ms][pyarrow]"),
    ):
        assert_array_equal(encoded(column.to_frame("t")), expected)
        assert_array_equal(encoded(pl.from_pandas(column.to_frame("t"))), expected)
    dates = [datetime.date(2024, 3, 1), None, datetime.date(1960, 1, 1)]
    assert_array_equal(encoded(pl.DataFrame({"t": dates})), expected)
    assert_array_equal(encoded(pd.DataFrame({"t": pd.array(dates, "date32[pyarrow]")})), expected)
    assert_array_equal(encoded((times - pd.Timestamp(0)).to_frame("t")), expected)


def test_nullable_decimal_and_masked_numbers():
    for X in (
        pd.DataFrame({"x": pd.array([True, None, False], "boolean")}),
        pd.DataFrame({"x": pd.array([1, None, 0], "UInt8")}),
        pl.DataFrame({"x": [1, None, 0]}).cast(pl.Decimal(5, 2)),
        pl.DataFrame({"x": [1, np.nan, 0.0]}, {"x": pl.Float32}),
        np.ma.masked_equal([[1], [-9], [0]], -9),
        [[1], [None], [0]],
    ):
        assert_array_equal(encoded(X), [1, np.nan, 0])


def test_infinity_is_the_largest_value_and_nan_is_missing():
    x, y = np.array([-np.inf, 0, 1, np.inf, np.nan]), np.array([9, 0, 1, 5, 3.0])
    model = jb.fit(squared, table(x), y, **STUMP | {"max_depth": 4})
    for dtype in ("f4", "f8"):
        assert_allclose(model.predict(table(x).astype(dtype)), y, atol=1e-12)


@pytest.mark.parametrize(
    ("low", "dtype"), [(1_700_000_000, "i8"), (1_700_000_000, "f8"), (2**23, "f4"), (2**52, "f8")]
)
def test_neighbouring_values_split_exactly(low, dtype):
    X = table([low, low + 1] * 2).astype(dtype)
    assert_allclose(jb.fit(squared, X, [0, 1.0] * 2, **STUMP).predict(X), [0, 1] * 2)


def test_the_threshold_itself_goes_left():
    model = jb.fit(squared, table([1, 2]), [0, 1.0], **STUMP)
    assert_allclose(model.predict(table([1.5, np.nextafter(1.5, 2)])), [0, 1])


def test_a_value_too_rare_for_the_sample_still_gets_its_bin():
    x = np.zeros((2_000_000, 1), np.float32)
    x[:9, 0] = np.arange(1, 10)
    assert_array_equal(find_edges(x, Schema.of(x), 255).values, np.arange(9) + 0.5)


def test_one_common_value_does_not_use_up_the_bins():
    x = np.append(np.zeros(9000), np.arange(1, 1001))[:, None]
    counts = np.bincount(np.searchsorted(find_edges(x, Schema.of(x), 101).values, x[:, 0]))
    assert counts.tolist() == [9000] + [10] * 100


def test_any_memory_layout_trains_the_same():
    X, y = regression()
    frozen = X.copy()
    frozen.flags.writeable = False
    expected = jb.fit(squared, X, y, n_estimators=5).predict(X)
    for other in (
        np.repeat(X, 2, axis=1)[:, ::2],
        np.asfortranarray(X),
        frozen,
        X.astype(">f8"),
        X.tolist(),
    ):
        assert_array_equal(jb.fit(squared, other, y, n_estimators=5).predict(other), expected)
    for target in (
        y[:, None],
        pd.Series(y, dtype="Float64"),
        pl.Series(y),
        pd.DataFrame({"y": y}),
        list(y),
    ):
        assert_array_equal(jb.fit(squared, X, target, n_estimators=5).predict(X), expected)


def test_one_row_and_columns_with_nothing_in_them_train():
    assert jb.fit(squared, table([1]), [4.0]).predict(table([2])) == pytest.approx(4)
    X = pd.DataFrame(
        {"x": [0, 1.0], "gone": np.nan, "blank": pd.Series([None, None], dtype=object)}
    )
    assert_allclose(
        jb.fit(squared, X, [0, 1.0], **STUMP).predict(X.assign(gone=1, blank="a")), [0, 1]
    )


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.zeros(2), "2-D"),
        (np.zeros((2, 0)), "no columns"),
        (np.array([[1j], [2]]), "complex"),
        (np.array([["a"], ["b"]]), "categorical_features"),
        (pd.DataFrame([[1, 2], [3, 4]], columns=["a", "a"]), "'a'"),
        (pl.DataFrame({"tags": [[1], [2, 3]]}), "'tags'"),
    ],
)
def test_tables_that_cannot_be_used_are_refused(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jb.fit(squared, X, [0, 1.0])


def test_lazy_frames_and_series_are_told_what_to_do():
    frame = pl.DataFrame({"x": [0.0, 1.0]})
    for call in (
        lambda: jb.Dataset(frame.lazy()),
        lambda: jb.Dataset(frame, frame.lazy()),
        lambda: jb.JaxBoostRegressor().fit(frame.lazy(), [0, 1]),
        lambda: jb.fit_cart(frame, frame.lazy(), task="classification"),
    ):
        with pytest.raises(TypeError, match=r"\.collect\(\)"):
            call()
    with pytest.raises(ValueError, match="to_frame"):
        jb.Dataset(frame["x"])


def test_categorical_features_may_be_a_mask():
    X = pd.DataFrame({"a": [1, 2], "b": [3.0, 4], "c": [5, 6]})
    for mask in ([True, False, True], np.array([True, False, True]), X.dtypes == "int64"):
        schema = jb.Dataset(X, categorical_features=mask).schema
        assert schema.kinds == ("category", "number", "category")
    for mask, message in (([True, False], "2 entries, but X has 3"), ([1, 0, 1], "False and True")):
        with pytest.raises(ValueError, match=message):
            jb.Dataset(X, categorical_features=mask)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda X: X,
        lambda X: pd.DataFrame(X, copy=False),
        lambda X: pl.DataFrame({str(j): X[:, j] for j in range(3)}),
    ],
)
def test_a_dataset_keeps_its_rows_as_they_were(wrap):
    X, y = regression()
    X, weight, margin = np.asfortranarray(X), np.linspace(1, 2, len(y)), y / 2
    data = jb.Dataset(wrap(X), y, sample_weight=weight, base_margin=margin)
    before = jb.fit(squared, data, eval_set=data, n_estimators=3).history
    for array in (X, y, weight, margin):
        array[:] = array[::-1] * 2
    after = jb.fit(squared, data, eval_set=data, n_estimators=3).history
    assert_array_equal(after["valid_loss"], before["valid_loss"])
    assert_allclose(after["valid_loss"], after["train_loss"])


def test_fit_does_not_copy_its_table(monkeypatch):
    monkeypatch.setattr("jaxboost.data.rows._copy", lambda table: pytest.fail("X was copied"))
    X, y = regression()
    assert jb.fit(squared, X, y, eval_set=(X, y), n_estimators=1).n_estimators == 1
    assert jb.Dataset(X, y, copy=False).rows.table is X


def test_too_many_levels_are_refused():
    with pytest.raises(ValueError, match=r"'id'.*65,535"):
        jb.Dataset(pd.DataFrame({"id": np.arange(65_536).astype(str)}))


def test_counts_of_parts_merge_into_those_of_the_whole():
    x = np.random.default_rng(0).integers(0, 9, (40, 3)) * [1, np.nan, 0.5]
    columns = np.arange(3)
    parts = [count_values(part, columns) for part in (x[:5], x[5:])]
    lists = [np.stack([part.spread(part.columns), part.values, part.frequency]) for part in parts]
    for found, expected in zip(
        merge_counts(*np.hstack(lists)), count_values(x, columns), strict=True
    ):
        assert_array_equal(found, expected)
