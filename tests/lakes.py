"""Tables that the lakes' own libraries write, and one that has every kind of column."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds


def events(rows):
    """y follows the region, whose names a folder has to escape."""
    random = np.random.default_rng(0)
    pick = random.integers(4, size=rows)
    region = pa.array(["north", "south east", "west/50%", None]).take(pick)
    y = (pick % 2) ^ (random.random(rows) < 0.05)
    return pa.table({"id": np.arange(rows), "x": random.normal(size=rows).round(2), "region": region, "y": y})


def write_partitioned(table, folder):
    """With the markers that Spark leaves, and no suffix on the parts."""
    partitioning = {"partitioning": ["region"], "partitioning_flavor": "hive"}
    ds.write_dataset(table, folder, format="parquet", basename_template="part-{i}", **partitioning)
    (folder / "_SUCCESS").touch()
    (folder / "region=north" / ".part-0.crc").write_bytes(b"crc\0")


def iceberg_table(folder, table, warehouse=None):
    """It lies in shop/events of the warehouse, which is the folder unless another is given."""
    from pyiceberg.catalog.sql import SqlCatalog

    settings = {"uri": f"sqlite:///{folder}/catalog.db", "py-io-impl": "pyiceberg.io.fsspec.FsspecFileIO"}
    catalog = SqlCatalog("tests", warehouse=warehouse or f"file://{folder}", **settings)
    catalog.create_namespace("shop")
    lake = catalog.create_table("shop.events", table.schema)
    lake.append(table)
    return lake


def every_kind(rows, seed=0):
    """y follows whether `tags` holds t3, times whether `device.os` is ios, and a word of `note`."""
    random = np.random.default_rng(seed)
    tags = [[f"t{i}" for i in random.permutation(8)[: random.integers(6)]] for _ in range(rows)]
    is_ios, is_angry = random.random((2, rows)) < 0.5
    words = [[*(f"w{i}" for i in random.integers(60, size=4)), "Refund!" if angry else "ok"] for angry in is_angry]
    signal = np.where(np.array(["t3" in each for each in tags]) == is_ios, 3, -3) + 2 * is_angry - 1
    seconds = random.integers(90 * 86_400, size=rows)
    moments = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(seconds=int(each)) for each in seconds]
    columns = {
        "tags": tags,
        "device": [{"os": "ios" if each else "android"} for each in is_ios],
        "note": [" ".join(each) for each in words],
        "vector": random.normal(size=(rows, 2)).round(3).tolist(),
        "ts": 1_700_000_000_000 + 1000 * seconds,
        "seen": pa.array(moments, pa.timestamp("us", "Asia/Kolkata")),
        "price": [f"${price:,.2f}" for price in random.uniform(1, 3000, rows)],
        "y": (signal + random.logistic(size=rows) > 0).astype(int),
    }
    return pa.table(columns)
