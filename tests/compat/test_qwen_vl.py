"""Against the real transformers package, with random weights."""

import copy

import pytest
import torch
from helpers import assert_near

from raygrid.compat import patch_qwen2_5_vl, qwen_vl

GRIDS = torch.tensor([[1, 8, 10], [2, 12, 6], [1, 12, 6], [1, 2, 2]])


@pytest.fixture
def tower(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(qwen_vl, "_TOKENS_WORTH_PADDING", 200)
    qwen = pytest.importorskip("transformers.models.qwen2_5_vl.modeling_qwen2_5_vl")
    sizes = {"hidden_size": 160, "num_heads": 2, "intermediate_size": 60, "out_hidden_size": 32}
    config = qwen.Qwen2_5_VLVisionConfig(
        depth=3, fullatt_block_indexes=[1], patch_size=2, window_size=16, **sizes
    )
    model = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).to(device)
    for block in model.blocks:
        # As first drawn, attention is nearly uniform, and a wrong rotation would hardly show.
        block.attn.qkv.weight.data *= 5
        for layer in block.mlp.children():
            for parameter in layer.parameters():
                parameter.data.normal_(0, 0.1)
        block.norm1.weight.data.uniform_(0.5, 1.5)
    return model


def outputs(model, patches):
    return model(patches.to(model.dtype), grid_thw=GRIDS.to(patches.device)).pooler_output


def patches_for(device):
    return torch.randn(int(GRIDS.prod(1).sum()), 24, device=device)


def test_the_same_outputs_and_gradients(device, tower):
    stock, patches = copy.deepcopy(tower), patches_for(device)
    assert patch_qwen2_5_vl(patch_qwen2_5_vl(torch.nn.ModuleList([tower])))[0] is tower
    assert tower.state_dict().keys() == stock.state_dict().keys()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        found, expected = outputs(tower, patches), outputs(stock, patches)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert (calls["raygrid::window_index"], calls["raygrid::window_attention"]) == (1, 2)
    assert calls["aten::rms_norm"] == 7
    assert calls["aten::constant_pad_nd"] >= 15
    assert_near(found, expected)
    for output in (found, expected):
        output.square().sum().backward()
    for ours, theirs in zip(
        tower.blocks[0].parameters(), stock.blocks[0].parameters(), strict=True
    ):
        assert_near(ours.grad, theirs.grad, 1e-4)
    assert_near(outputs(copy.deepcopy(tower), patches), expected)


@pytest.mark.parametrize("change", ["hook", "pre-hook", "wrapper", "method"])
def test_a_layer_that_is_changed_later_is_still_called(device, tower, change):
    stock, patches = copy.deepcopy(tower), patches_for(device)
    before = outputs(patch_qwen2_5_vl(tower), patches)
    for mlp in (tower.blocks[0].mlp, stock.blocks[0].mlp):
        if change == "hook":
            mlp.gate_proj.register_forward_hook(lambda _, given, result: -result)
        elif change == "pre-hook":
            mlp.down_proj.register_forward_pre_hook(lambda _, given: -given[0])
        elif change == "wrapper":
            mlp.up_proj = torch.nn.Sequential(mlp.up_proj, torch.nn.ReLU())
        else:
            mlp.up_proj.forward = mlp.gate_proj.forward
    after = outputs(tower, patches)
    assert_near(after, outputs(stock, patches))
    assert (after - before).norm() > 0.01 * before.norm()


@torch.inference_mode()
def test_bfloat16_is_no_further_from_float32_than_the_stock_tower(device, tower):
    patches = patches_for(device)
    truth = outputs(tower, patches)
    stock_error = (outputs(tower.bfloat16(), patches) - truth).norm()
    assert (outputs(patch_qwen2_5_vl(tower), patches) - truth).norm() < 1.2 * stock_error


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_the_stock_towers_dtypes(device, tower, weights):
    stock, patches = copy.deepcopy(tower.to(weights)), patches_for(device)
    patch_qwen2_5_vl(tower)
    hidden = torch.randn(5, 160, device=device, dtype=torch.bfloat16)
    with torch.autocast(device, torch.bfloat16):
        found, expected = (model.blocks[0].norm1(hidden) for model in (tower, stock))
        assert_near(outputs(tower, patches), outputs(stock, patches), 3e-2)
    assert found.dtype == expected.dtype
    assert_near(found, expected)


def test_a_wrong_grid_names_both_counts(device, tower):
    with pytest.raises(ValueError, match="grid_thw implies 300 patches, but there are 150"):
        outputs(patch_qwen2_5_vl(tower), patches_for(device)[:150])


def test_a_model_without_a_tower():
    with pytest.raises(ValueError, match="Linear holds no Qwen2_5_VisionTransformer"):
        patch_qwen2_5_vl(torch.nn.Linear(1, 1))
