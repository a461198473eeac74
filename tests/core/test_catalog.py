"""Definitions, and the catalog's ids and versions."""

import numpy as np
import pytest
import torch

from embedserve.core.catalog import Catalog
from embedserve.core.definition import TableRef, define_table
from embedserve.core.errors import (
    AlreadyExists,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    StaleTable,
    Unavailable,
)
from embedserve.core.initializers import Normal, Uniform
from embedserve.core.limits import MAX_PROJECTIONS

ONE = Catalog().create(define_table("items", 4))
(ITEMS,) = ONE.tables


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("f2"), torch.float16])
def test_a_type_may_be_spelled_as_numpy_or_torch_spell_it(dtype):
    assert define_table("t", np.int64(3), dtype) == define_table("t", 3, "float16")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": ""}, "printable text"),
        ({"name": "a\nb"}, "printable text"),
        ({"name": "é" * 128}, "1 to 255 bytes"),
        ({"dim": 0}, "dim must be an integer from 1 to 16384"),
        ({"dim": 16_385}, "dim must be"),
        ({"dim": True}, "dim must be"),
        ({"dtype": "float64"}, "dtype must be one of"),
        ({"key_limit": 0}, "key_limit must be"),
        ({"initializer": "normal"}, "must be Normal, Uniform or None"),
        ({"dtype": "int32", "initializer": Uniform()}, "zeros only"),
        ({"dtype": "float16", "initializer": Normal(std=20_000)}, "too large for float16"),
    ],
)
def test_a_bad_definition_is_refused(settings, message):
    with pytest.raises(InvalidArgument, match=message):
        define_table(**{"name": "t", "dim": 1} | settings)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Normal, {"std": -1}),
        (Normal, {"mean": np.nan}),
        (Uniform, {"low": 2}),
        (Uniform, {"seed": -1}),
    ],
)
def test_a_bad_initializer_is_refused(kind, settings):
    with pytest.raises(InvalidArgument, match=next(iter(settings))):
        kind(**settings)


def test_a_recreated_table_does_not_answer_to_the_old_id():
    with pytest.raises(AlreadyExists):
        ONE.create(define_table("items", 4))
    recreated = ONE.drop(ITEMS).create(define_table("items", 4))
    assert recreated.resolve(TableRef("items")).id == 2
    with pytest.raises(NotFound, match="was dropped"):
        recreated.resolve(TableRef("items", ITEMS.id))


def test_a_request_must_name_the_present_version_or_none():
    altered = ONE.alter(ITEMS, deterministic=True).create(define_table("other", 1))
    assert altered.resolve(TableRef(id=1)) == altered.resolve(TableRef(id=1, version=2))
    with pytest.raises(StaleTable):
        altered.resolve(TableRef(id=1, version=1))
    with pytest.raises(Unavailable):
        altered.resolve(TableRef(id=1, version=3))


def test_a_projection_can_be_replaced_even_at_the_limit():
    catalog = ONE
    for name in [*range(MAX_PROJECTIONS), 0]:
        catalog = catalog.set_projection(catalog.by_id[1], str(name), 2)
    assert catalog.by_id[1].projection("0").version == catalog.version
    with pytest.raises(ResourceExhausted):
        catalog.set_projection(catalog.by_id[1], "one more", 2)


def test_a_restore_keeps_an_id_only_for_the_same_table():
    (kept,) = ONE.alter(ITEMS, deterministic=True).restore([ITEMS]).tables
    assert (kept.id, kept.deterministic, kept.version, kept.restored_version) == (1, False, 3, 3)
    elsewhere = Catalog().create(define_table("items", 9))
    for catalog in (ONE.drop(ITEMS), elsewhere):
        (restored,) = catalog.restore([ITEMS]).tables
        assert (restored.id, restored.dim) == (2, 4)
