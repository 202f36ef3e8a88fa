"""Each kind of column is read as what it holds, or refused with its name."""

import datetime
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from common import regression, squared
from numpy.testing import assert_array_equal

import jaxboost as jb
from jaxboost.data.schema import Schema
from jaxboost.data.tables import as_table

NAN = np.nan
DAY = 86_400e6
NUMBERS = np.random.default_rng(0).uniform(1, 900, 300)


def objects(values):
    return pd.DataFrame({"x": pd.Series(list(values), dtype=object)})


def learnt(X, categorical=()):
    table = as_table(X)
    return Schema.of(table, categorical).learn_levels(table)


def encoded(schema, X):
    """The first column, which must be the same for one row, a few and many."""
    table = as_table(X)
    few = schema.encode(table)[:, 0]
    many = schema.encode(table[np.tile(np.arange(len(table)), 300)])[:, 0]
    assert_array_equal(many, np.tile(few, 300))
    assert_array_equal([schema.encode(table[i : i + 1])[0, 0] for i in range(len(table))], few)
    return few


def frames(values):
    return [pd.DataFrame({"x": values}), pl.DataFrame({"x": values}), pa.table({"x": values})]


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([Decimal("1.50"), None, Decimal("-2.25")], "number", [1.5, NAN, -2.25]),
        ([1.5, None, 2.0], "number", [1.5, NAN, 2]),
        ([3, None, 2], "number", [3, NAN, 2]),
        ([True, None, False], "number", [1, NAN, 0]),
        ([datetime.date(1970, 1, 3), None], "time", [2 * DAY, NAN]),
        ([datetime.datetime(1969, 12, 31, 12), None], "time", [-DAY / 2, NAN]),
        ([datetime.datetime.fromisoformat("1970-01-02T06:00+06:00"), None], "time", [DAY, NAN]),
        (["1970-01-03", None, "1970-01-01 12:00:00"], "time", [2 * DAY, NAN, DAY / 2]),
        ([datetime.timedelta(days=2), None], "duration", [2 * DAY, NAN]),
        ([datetime.time(6), None], "duration", [DAY / 4, NAN]),
    ],
)
def test_objects_are_read_as_typed_columns_are(values, kind, expected):
    for X in (objects(values), objects(values).to_numpy(), *frames(values)):
        schema = learnt(X)
        assert schema.kinds == (kind,)
        assert_array_equal(encoded(schema, X), expected)


def test_pandas_own_types_and_gaps():
    for column, expected in (
        (pd.period_range("1970-01", periods=2, freq="M"), [0, 31 * DAY]),
        (pd.arrays.SparseArray([0.0, 2.0], fill_value=0), [0, 2]),
        (pd.array([Decimal("0.5"), None], pd.ArrowDtype(pa.decimal128(5, 2))), [0.5, NAN]),
        (pd.Series([Decimal(2), pd.NA, NAN, Decimal("NaN")], dtype=object), [2, NAN, NAN, NAN]),
        (pd.Series([pd.Timestamp("1970-01-02"), pd.NaT], dtype=object), [DAY, NAN]),
    ):
        X = pd.DataFrame({"x": column})
        assert_array_equal(encoded(learnt(X), X), expected)


def test_a_parquet_file_trains_the_same_through_pandas_and_polars(tmp_path):
    X, y = regression()
    columns = {
        "price": [Decimal(f"{x:.2f}") for x in X[:, 0]],
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(int(100 * x)) for x in X[:, 1]],
        "size": X[:, 2],
    }
    pl.DataFrame(columns).write_parquet(tmp_path / "table")
    tables = [read(tmp_path / "table") for read in (pd.read_parquet, pl.read_parquet)]
    one, other = (jb.fit(squared, table, y, n_estimators=5) for table in tables)
    assert one.schema.kinds == ("number", "time", "number")
    assert_array_equal(one.predict(tables[1]), other.predict(tables[0]))


@pytest.mark.parametrize(
    ("spell", "last", "cell"),
    [
        ("{:.2f}".format, "unknown", "'unknown'"),
        ("{:.0f}".format, "?", r"'\?'"),
        ("{:.0f}".format, "", "''"),
        (" {:.1f}".format, "<0.5", "'<0.5'"),
        ("{:.0f}".format, "1,200", "'1,200'"),
        ("{:.2f}".format, None, r"'\d+\.\d\d'"),
        ("${:.0f}".format, None, r"'\$\d+'"),
        ("{:.0f}%".format, None, r"'\d+%'"),
        ("{:.0f} kg".format, None, r"'\d+ kg'"),
        (lambda x: f"{x:.2f}".replace(".", ","), None, r"'\d+,\d\d'"),
        (lambda x: str(np.datetime64(int(x), "D")), "never", "dates.*'never'"),
        (lambda x: f"{int(x) % 28 + 1:02}/03/2024", None, "dates.*/03/2024'"),
    ],
)
def test_measurements_as_text_are_refused_unless_declared(spell, last, cell):
    values = [*map(spell, np.tile(NUMBERS, 30)), last]
    for X in frames(values):
        with pytest.raises(ValueError, match=f"'x'.*{cell}.*categorical_features"):
            learnt(X)
    assert learnt(objects(values), ["x"]).kinds == ("category",)
    assert learnt(objects(values).astype("category")).kinds == ("category",)


def test_a_word_among_floats_is_named():
    with pytest.raises(ValueError, match=r"'x'.*'n/a'"):
        learnt(objects([*NUMBERS, "n/a"]))


@pytest.mark.parametrize(
    "values",
    [
        [f"{int(x * 100):05}" for x in NUMBERS] + ["unknown"],
        [str(int(x)) for x in NUMBERS],
        [f"{int(x)}" if i % 4 else f"PC {int(x)}" for i, x in enumerate(NUMBERS)],
        ["1", "2", "3", "4+"],
        ["1.6", "2.0", "electric"],
    ],
)
def test_codes_stay_categories(values):
    for X in frames(values):
        assert learnt(X).levels == (tuple(sorted(set(values))),)


@pytest.mark.parametrize(
    ("trained", "given", "expected"),
    [
        (["01", "02"], [2, 1, 3, None], [1, 0, NAN, NAN]),
        ([1, 2], ["02", "1.0", "03", "other"], [1, 0, NAN, NAN]),
        (["1.0", "2.50"], [2.5, 1.0], [1, 0]),
        ([False, True], [1, 0, None], [1, 0, NAN]),
        ([False, True], ["TRUE", "false"], [1, 0]),
        ([0, 1], [True, False], [1, 0]),
        (["false", "true"], [True, False], [1, 0]),
        ([0.1, 0.7], np.array([0.7, 0.1, 0.2], "f4"), [1, 0, NAN]),
        ([Decimal("1.50"), Decimal("2.00")], [2.0, 1.5], [1, 0]),
        ([2**60, 2**60 + 1], [2**60 + 1, 2**60 + 2], [1, NAN]),
        ([datetime.date(2024, 1, 1)], [datetime.datetime(2024, 1, 1)], [0]),
        (["Ayr", "Zürich"], [" Ayr", "Zu\u0308rich", "Cork"], [0, 1, NAN]),
        (["01", "1"], ["1", "01", "001"], [1, 0, NAN]),
        (["1000", "abc"], ["1e3"], [NAN]),
        (["a", "b"], [NAN, NAN], [NAN, NAN]),
    ],
)
def test_levels_match_however_they_are_spelt(trained, given, expected):
    for train in frames(trained):
        schema = learnt(train, ["x"])
        for X in frames(given):
            assert_array_equal(encoded(schema, X), expected)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["01", "1"], [1]),
        ([1.1, 1.2], ["1.10"]),
        (["red", "green"], [0, 1]),
        (["no", "yes"], [True]),
        ([False, True], ["yes"]),
        ([datetime.datetime(2024, 1, 1, tzinfo=datetime.UTC)], [datetime.datetime(2024, 1, 1)]),
    ],
)
def test_levels_that_cannot_be_matched_are_refused(trained, given):
    schema = learnt(objects(trained), ["x"])
    for X in frames(given):
        for read in (schema.encode, schema.learn_levels):
            with pytest.raises(ValueError, match=r"'x'.*in training"):
                read(as_table(X))


def test_one_row_of_a_mixed_frame_keeps_its_types():
    X = pd.DataFrame({"x": [2**60, 2**60 + 1], "size": np.float32(0.1)})
    assert_array_equal(encoded(learnt(X, ["x"]), X), [0, 1])
    times = pd.to_datetime([-1500, 2**60 + 999]).tz_localize("UTC").tz_convert("Asia/Tokyo")
    X = X.assign(x=times, town="Ayr")
    assert_array_equal(encoded(learnt(X), X), [-2, (2**60 + 999) // 1000])


def test_reading_tables_imports_no_large_library():
    script = f"""
import sys, types
sys.modules["jaxboost"] = package = types.ModuleType("jaxboost")
package.__path__ = {list(jb.__path__)!r}
import jaxboost.checks, jaxboost.data.rows
assert not {{"jax", "pandas", "polars", "scipy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_continuing_adds_only_the_levels_that_are_new():
    schema = learnt(objects(["01", "02"])).learn_levels(as_table(pd.DataFrame({"x": [2, 3]})))
    assert schema.levels == (("01", "02", "3"),)
    assert_array_equal(encoded(schema, objects(["03", "01"])), [2, 0])
    assert pickle.loads(pickle.dumps(schema)) == schema


def test_zoned_and_naive_times_do_not_mix(tmp_path):
    naive = pd.DataFrame({"a": 0.0, "b": 0.0, "t": pd.date_range("2024", periods=50, freq="h")})
    zoned = naive.assign(t=naive["t"].dt.tz_localize("Asia/Tokyo"))
    for train, other in ((naive, zoned), (zoned, naive)):
        jb.fit(squared, train, np.arange(50.0), n_estimators=2).save(tmp_path / "model")
        model = jb.load(tmp_path / "model")
        for X in (other, other[:1], pl.from_pandas(other), other.to_numpy(), other.astype(str)):
            with pytest.raises(ValueError, match=r"'t'.*time zone"):
                model.predict(X)
        with pytest.raises(ValueError, match=r"eval_set.*'t'.*time zone"):
            jb.fit(squared, train, np.arange(50.0), eval_set=(other, np.arange(50.0)))
        assert_array_equal(model.predict(train.astype(str)), model.predict(train))
        assert model.predict(train.assign(t=pd.NaT)).shape == (50,)
    with pytest.raises(ValueError, match="some have none"):
        learnt(objects([naive["t"][0], zoned["t"][0]]))


def test_a_schema_that_records_no_zone_accepts_both():
    schema = Schema.from_json({"names": ["x"], "kinds": ["time"], "levels": [[]]})
    for zone in (None, "UTC"):
        assert encoded(schema, objects([pd.Timestamp("1970-01-02", tz=zone)])) == DAY
