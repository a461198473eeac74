"""What torch saves and import refuses: the cause is named, and the remedy works."""

import re
import runpy
import shlex
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint

from tests.formats.samples import (
    KEYED,
    NUMBERED,
)
from tests.formats.writers import (
    TENSOR,
    saved,
)


def test_a_state_dict_from_an_npu(importer, monkeypatch):
    """torch_npu pickles a tensor as a call of its own function, for which a stand-in serves."""
    module = types.ModuleType("torch_npu")
    module.rebuild = lambda: None
    module.rebuild.__module__, module.rebuild.__qualname__ = "torch_npu", "rebuild"

    class OnNpu:
        def __reduce__(self):
            return module.rebuild, ()

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", module)
        torch.save({"weight": OnNpu()}, "t.pt")
    assert re.search(r"saved on an NPU.*tensor\.cpu\(\)", importer.refusal("t.pt"))
    importer.gives(NUMBERED, *saved({"weight": TENSOR.cpu()})())


@pytest.mark.filterwarnings("ignore")
def test_the_command_that_converts_a_distributed_checkpoint(importer, monkeypatch):
    torch.distributed.checkpoint.save({"weight": TENSOR}, checkpoint_id="step 5")
    _, _, module, *arguments = shlex.split(importer.refusal("step 5").split("`")[1])
    monkeypatch.setattr(sys, "argv", [module, *arguments])
    runpy.run_module(module, run_name="__main__")
    importer.gives(NUMBERED, "model.pt")


def test_an_unsafe_torch_loads_only_a_trusted_file(importer, monkeypatch):
    torch.save(TENSOR, "t.pt")
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: pytest.fail("it was loaded"))
        assert re.search("CVE-2026-24747.*--trust-file", importer.refusal("t.pt"))
    importer.gives(NUMBERED, "t.pt", "--trust-file")
    monkeypatch.setattr(torch, "__version__", "2.10.0")
    importer.gives(NUMBERED, "t.pt")


def test_packed_rows_are_known_by_their_scales(importer):
    packed = torch.ops.quantized.embedding_bag_byte_prepack(TENSOR)
    assert "from before quantization" in importer.refusal(*saved(packed)())
    importer.gives(NUMBERED, *saved(TENSOR)())


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_tensor(importer):
    quantized = torch.quantize_per_tensor(TENSOR, 0.25, 0, torch.qint8)
    assert "save its .dequantize()" in importer.refusal(*saved(quantized)())
    importer.gives(NUMBERED, *saved(quantized.dequantize())())


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bytes_without_scales_are_numbers(importer, dtype):
    codes = torch.arange(32, dtype=dtype).view(2, 16)
    importer.gives(([0, 1], codes.tolist()), *saved({"codes": codes})())


def test_managed_collisions_need_the_whole_unsharded_model(importer):
    ids, slots = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
    whole = {ids: torch.tensor([9, 31, 70]), slots: torch.tensor([1, 2, 0]), "weight": TENSOR}
    assert "unsharded" in importer.refusal(*saved(whole | {slots: whole[slots] + 3})())
    assert "the whole state dict" in importer.refusal(*saved({ids: whole[ids], "w": TENSOR})())
    assert "give no --keys" in importer.refusal(*saved(whole)(), "--keys", slots)
    importer.gives(KEYED, "t.pt")


ROW_TO_ID = {0: 2, 1: 0, 2: 1}
ID_TO_ROW = {id_: row for row, id_ in ROW_TO_ID.items()}
PERMUTED = list(ID_TO_ROW), KEYED[1]


@pytest.mark.parametrize(("way", "ids"), [("row_to_id", ROW_TO_ID), ("id_to_row", ID_TO_ROW)])
def test_a_dict_that_may_map_either_way_needs_a_name_or_a_flag_that_tells(importer, way, ids):
    for name in ("ids", "item_ids", "mapping"):
        words = saved({name: ids, "emb": TENSOR})()
        assert f"'id_to_row.{name}'" in importer.refusal(*words)
        importer.gives(PERMUTED, *words, "--keys", f"{way}.{name}")
    name = way.replace("row", "idx")
    importer.gives(PERMUTED, *saved({name: ids, "emb": TENSOR})(), "--keys", name)


def test_ids_in_the_containers_that_a_loop_leaves(importer):
    ids = torch.tensor(KEYED[0])
    for container in (list(ids), list(ids.split(2)), ids.float().tolist()):
        importer.gives(KEYED, *saved({"ids": container, "emb": TENSOR})())
    importer.gives(KEYED, *saved({"ids": [ids + 1, ids], "emb": TENSOR})(), "--keys", "ids.1")
    assert "save a list" in importer.refusal(*saved({"ids": set(KEYED[0]), "emb": TENSOR})())
    assert "None" in importer.refusal(*saved({"ids": [None, 9, 31], "emb": TENSOR})())
